#include "base/os/wait.h"

#include <limits.h>
#include <sched.h>

#include "base/os/fork.h"
#include "base/os/futex.h"
#include "base/os/machine.h"

// After this long the peer may well be waiting for our CPU, so polling starts to yield it.
#define POLL_WITHOUT_YIELDING (20 * HETRA_MICROSECOND)
#define POLLS_PER_CLOCK_READING 32

// A few times the cost of being woken.
#define LOCAL_SPIN (50 * HETRA_MICROSECOND)

// A longer gap between two readings of the awake time counts as one slice.
#define LONGEST_GAP (4 * HETRA_WAIT_SLICE)

int64_t hetra_awake_clock_read(hetra_awake_clock *clock) {
  int64_t now = hetra_now(), gap = now - clock->last_reading;
  if (gap > LONGEST_GAP) clock->suspended += gap - HETRA_WAIT_SLICE;
  clock->last_reading = now;
  return now - clock->suspended;
}

int64_t hetra_awake_time(void) {
  static HETRA_THREAD_LOCAL hetra_awake_clock clock;
  return hetra_awake_clock_read(&clock);
}

// Only a hint, so relaxed throughout.
static _Atomic int32_t busy_workers;
static HETRA_THREAD_LOCAL bool is_worker;

static void count_worker(int32_t change) {
  if (is_worker) atomic_fetch_add_explicit(&busy_workers, change, memory_order_relaxed);
}

static void forget_workers(void) {
  is_worker = false;
  atomic_store_explicit(&busy_workers, 0, memory_order_relaxed);
}

void hetra_worker_begin(void) {
  static hetra_fork_hook hook = {HETRA_FORK_BASE, .in_child = forget_workers};
  hetra_fork_register(&hook);
  assert(!is_worker);
  is_worker = true;
  count_worker(1);
}

void hetra_worker_end(void) {
  count_worker(-1);
  is_worker = false;
}

int32_t hetra_other_busy_workers(void) {
  return atomic_load_explicit(&busy_workers, memory_order_relaxed) - is_worker;
}

int64_t hetra_local_spin(void) {
  // The program's own thread is busy too, and so is at least the one worker that it deals with.
  int64_t busy = 1 + hetra_max(1, atomic_load_explicit(&busy_workers, memory_order_relaxed));
  return busy <= hetra_usable_cpus() ? LOCAL_SPIN : 0;
}

void hetra_eventcount_wake(hetra_eventcount *count) {
  // If the exchange fails, another waker has got there since our condition became true.
  uint32_t word = atomic_load(&count->word);
  if ((word & 1) && atomic_compare_exchange_strong(&count->word, &word, word + 1)) {
    hetra_futex_wake(&count->word, INT_MAX);
  }
}

static bool poll_for(hetra_condition condition, void *context, int64_t spin) {
  for (int64_t start = 0;;) {
    for (int i = 0; i < POLLS_PER_CLOCK_READING; i++) {
      if (condition(context)) return true;
      hetra_pause();
    }
    int64_t now = hetra_now();
    if (!start) start = now;
    if (now - start >= spin) return false;
    if (now - start >= POLL_WITHOUT_YIELDING) sched_yield();
  }
}

bool hetra_wait(hetra_eventcount *count, hetra_condition condition, void *context, int64_t spin,
                int64_t limit) {
  if (spin > 0 ? poll_for(condition, context, spin) : condition(context)) return true;
  int64_t deadline = hetra_awake_time() + limit;
  int64_t slice = limit < HETRA_FOREVER ? HETRA_WAIT_SLICE : HETRA_FOREVER;
  bool ready = false;
  count_worker(-1);
  for (int64_t left = limit; !ready && left > 0;) {
    uint32_t word = atomic_fetch_or(&count->word, 1) | 1;
    if (!condition(context)) hetra_futex_wait(&count->word, word, hetra_min(left, slice));
    ready = condition(context);
    if (!ready && limit < HETRA_FOREVER) left = deadline - hetra_awake_time();
  }
  count_worker(1);
  return ready;
}
