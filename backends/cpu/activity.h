// Utilisation: how much of the time some thread is running a device's work.
//
// Reading the clock would cost a small collective a few percent, so a device's work is timed only
// once someone has asked. Until then a thread just notes that it is inside some.
#ifndef HETRA_CPU_ACTIVITY_H
#define HETRA_CPU_ACTIVITY_H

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

// hetra_call_user, counted as work of the device.
HETRA_INLINE hetra_status hetra_activity_run(int32_t device, hetra_host_function function,
                                             void *argument) {
  if (HETRA_UNLIKELY(hetra_activity_is_timed(device))) {
    return hetra_activity_run_timed(device, function, argument);
  }
  if (HETRA_UNLIKELY(!hetra_this_activity.is_listed)) hetra_activity_list_thread();
  _Atomic uint64_t *untimed = &hetra_this_activity.untimed;
  uint64_t outer = atomic_load_explicit(untimed, memory_order_relaxed);
  atomic_store_explicit(untimed, outer | UINT64_C(1) << device, memory_order_relaxed);
  hetra_status status = hetra_call_user(function, argument);
  if (HETRA_UNLIKELY(hetra_activity_is_timed(device))) hetra_activity_credit_untimed(device);
  atomic_store_explicit(untimed, outer, memory_order_relaxed);
  return status;
}

// The back-end table's slot.
hetra_status hetra_cpu_device_utilization(int32_t device, int32_t *percent);

#endif
