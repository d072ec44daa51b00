// Utilisation: how much of the time some thread is running a CPU device's work.
//
// Reading the clock would cost a small collective a few percent, so a device's work is timed only
// once someone has asked. Until then a thread just notes that it is inside some.
#ifndef HETRA_BASE_TRACE_ACTIVITY_H
#define HETRA_BASE_TRACE_ACTIVITY_H

#include "base/os/error.h"
#include "base/os/thread.h"
#include "hetra/stream.h"

// One thread's work. `untimed` and hetra_timed_devices have a bit for each device. They order
// nothing, so they are relaxed throughout.
typedef struct hetra_thread_activity {
  _Atomic uint64_t untimed;  // the work that this thread began before it was being timed
  bool is_listed;
  struct hetra_thread_activity *next;
  hetra_thread_exit on_exit;
} hetra_thread_activity;

extern HETRA_THREAD_LOCAL hetra_thread_activity hetra_this_activity;
extern __attribute__((visibility("hidden"))) _Atomic uint64_t hetra_timed_devices;

static inline bool hetra_activity_is_timed(int32_t device) {
  return atomic_load_explicit(&hetra_timed_devices, memory_order_relaxed) >> device & 1;
}

hetra_status hetra_activity_run_timed(int32_t device, hetra_host_function function, void *argument);
HETRA_COLD void hetra_activity_list_thread(void);
HETRA_COLD void hetra_activity_credit_untimed(int32_t device);

// The calling thread does work of a device that is not being timed between these two.
// The second takes the first's result.
HETRA_INLINE uint64_t hetra_activity_begin(int32_t device) {
  if (HETRA_UNLIKELY(!hetra_this_activity.is_listed)) hetra_activity_list_thread();
  uint64_t outer = atomic_load_explicit(&hetra_this_activity.untimed, memory_order_relaxed);
  atomic_store_explicit(&hetra_this_activity.untimed, outer | UINT64_C(1) << device,
                        memory_order_relaxed);
  return outer;
}

HETRA_INLINE void hetra_activity_end(int32_t device, uint64_t outer) {
  if (HETRA_UNLIKELY(hetra_activity_is_timed(device))) hetra_activity_credit_untimed(device);
  atomic_store_explicit(&hetra_this_activity.untimed, outer, memory_order_relaxed);
}

// hetra_call_user, counted as work of the device.
HETRA_INLINE hetra_status hetra_activity_run(int32_t device, hetra_host_function function,
                                             void *argument) {
  if (HETRA_UNLIKELY(hetra_activity_is_timed(device))) {
    return hetra_activity_run_timed(device, function, argument);
  }
  uint64_t outer = hetra_activity_begin(device);
  hetra_status status = hetra_call_user(function, argument);
  hetra_activity_end(device, outer);
  return status;
}

// The CPU back end's `device_utilization`.
hetra_status hetra_activity_utilization(int32_t device, int32_t *percent);

#endif
