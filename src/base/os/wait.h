// The one way to wait: poll briefly, then sleep until a bell rings.
//
// The waker makes the condition true and then rings; the sleeper announces itself on the bell and
// then tests the condition. One of them must see the other, which needs all four accesses in a
// single order: so a condition is written and read with memory_order_seq_cst.
#ifndef HETRA_BASE_OS_WAIT_H
#define HETRA_BASE_OS_WAIT_H

#include "base/os/clock.h"

// Zero to begin with. It may be in shared memory, and survives the death of a sleeper.
typedef struct hetra_eventcount {
  _Atomic uint32_t word;  // twice the number of rings, plus one while someone may be asleep
} hetra_eventcount;

void hetra_eventcount_wake(hetra_eventcount *bell);

static inline bool hetra_eventcount_has_sleepers(hetra_eventcount *bell) {
  return atomic_load(&bell->word) & 1;
}

// One load when nobody sleeps.
static inline void hetra_eventcount_notify(hetra_eventcount *bell) {
  if (hetra_eventcount_has_sleepers(bell)) hetra_eventcount_wake(bell);
}

// Whoever waits on another process looks this often at whether it is still worth waiting.
#define HETRA_WAIT_SLICE (50 * HETRA_MILLISECOND)

// The clock for deadlines. It stands still while the thread is suspended, as by Ctrl-Z or a frozen
// cgroup, since the peers of a suspended job are not late. It tells that from a gap of several
// slices between two readings, so a waiter reads it every slice. Each thread has its own.
int64_t hetra_awake_time(void);

// Such a clock for deadlines that threads watch in turn. All zeros to begin with.
typedef struct hetra_awake_clock {
  int64_t last_reading, suspended;
} hetra_awake_clock;

int64_t hetra_awake_clock_read(hetra_awake_clock *clock);

typedef bool (*hetra_condition)(void *context);

// Polls for `spin`, then sleeps for at most `limit` of awake time. Returns the condition's last
// value.
bool hetra_wait(hetra_eventcount *bell, hetra_condition condition, void *context, int64_t spin,
                int64_t limit);

// Polling only pays while every busy thread has a CPU, so the library's own threads are counted
// from hetra_worker_begin to hetra_worker_end, except while they sleep in hetra_wait.
void hetra_worker_begin(void);
void hetra_worker_end(void);
int32_t hetra_other_busy_workers(void);

// How long to poll for another thread of this process.
int64_t hetra_local_spin(void);

#endif
