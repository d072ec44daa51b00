// The one way to wait: poll briefly, then sleep on an event count.
//
// The waker makes the condition true and then notifies; the sleeper registers on the event count
// and then tests the condition. One of them must see the other, which needs all four accesses in a
// single order: so a condition is written and read with memory_order_seq_cst.
#ifndef HETRA_BASE_OS_WAIT_H
#define HETRA_BASE_OS_WAIT_H

#include "base/os/clock.h"

// A futex that counts wake-ups, initially zero. It may be in shared memory, and survives the death
// of a sleeper.
typedef struct hetra_eventcount {
  _Atomic uint32_t word;  // twice the number of wake-ups, plus one while someone may be asleep
} hetra_eventcount;

void hetra_eventcount_wake(hetra_eventcount *count);

static inline bool hetra_eventcount_has_sleepers(hetra_eventcount *count) {
  return atomic_load(&count->word) & 1;
}

// One load when nobody sleeps.
static inline void hetra_eventcount_notify(hetra_eventcount *count) {
  if (hetra_eventcount_has_sleepers(count)) hetra_eventcount_wake(count);
}

// A wait on another process wakes this often to check for failures, interrupts and its deadline.
#define HETRA_WAIT_SLICE (50 * HETRA_MILLISECOND)

// The clock for deadlines. It stands still while the thread is suspended, as by Ctrl-Z or a frozen
// cgroup, since the peers of a suspended job are not late. It tells that from a gap of several
// slices between two readings, so a waiter reads it every slice. Each thread has its own.
int64_t hetra_awake_time(void);

// A hetra_awake_time clock for deadlines that several threads watch in turn. Initially all zeros.
typedef struct hetra_awake_clock {
  int64_t last_reading, suspended;
} hetra_awake_clock;

int64_t hetra_awake_clock_read(hetra_awake_clock *clock);

typedef bool (*hetra_condition)(void *context);

// Polls for `spin`, then sleeps for at most `limit` of awake time. Returns the condition's last
// value.
bool hetra_wait(hetra_eventcount *count, hetra_condition condition, void *context, int64_t spin,
                int64_t limit);

// Polling only pays while every busy thread has a CPU, so the library's own threads are counted
// from hetra_worker_begin to hetra_worker_end, except while they sleep in hetra_wait.
void hetra_worker_begin(void);
void hetra_worker_end(void);
int32_t hetra_other_busy_workers(void);

// How long to poll for another thread of this process.
int64_t hetra_local_spin(void);

#endif
