#include "base/trace/activity.h"

#include "base/os/clock.h"
#include "base/os/fork.h"

#define PERIOD (100 * HETRA_MILLISECOND)

// Time is cut into periods from the first call of hetra_activity_utilization on.
typedef struct meter {
  alignas(HETRA_CACHE_LINE) hetra_lock lock;
  int64_t running;                     // tasks being timed just now
  int64_t origin, period_start, read;  // `read`: when the two below were brought up to date
  int64_t busy, busy_before;           // in this period and the last
} meter;

HETRA_THREAD_LOCAL hetra_thread_activity hetra_this_activity;
_Atomic uint64_t hetra_timed_devices;

static meter meters[HETRA_MAX_DEVICES];
static hetra_lock threads_lock;
static hetra_thread_activity *threads;

// A forked child drops its parent's figures, and times nothing until it is asked.
static void start_afresh(void) {
  atomic_store(&hetra_timed_devices, 0);
  memset(meters, 0, sizeof meters);
  hetra_this_activity.next = NULL;
  threads = hetra_this_activity.is_listed ? &hetra_this_activity : NULL;
}

static hetra_fork_hook fork_hook = {HETRA_FORK_BACKEND, &threads_lock, .in_child = start_afresh};

static void lock_threads(void) {
  hetra_fork_register(&fork_hook);
  hetra_lock_acquire(&threads_lock);
}

static void unlist_thread(void) {
  lock_threads();
  hetra_thread_activity **link = &threads;
  while (*link != &hetra_this_activity) link = &(*link)->next;
  *link = hetra_this_activity.next;
  hetra_this_activity.is_listed = false;
  hetra_lock_release(&threads_lock);
}

void hetra_activity_list_thread(void) {
  // A thread that could not be unlisted would leave a dangling entry.
  if (hetra_thread_on_exit(&hetra_this_activity.on_exit, unlist_thread) != HETRA_OK) return;
  lock_threads();
  hetra_this_activity.next = threads;
  hetra_this_activity.is_listed = true;
  threads = &hetra_this_activity;
  hetra_lock_release(&threads_lock);
}

static bool has_untimed_work(int32_t device) {
  uint64_t untimed = 0;
  lock_threads();
  for (hetra_thread_activity *thread = threads; thread; thread = thread->next) {
    untimed |= atomic_load_explicit(&thread->untimed, memory_order_relaxed);
  }
  hetra_lock_release(&threads_lock);
  return untimed >> device & 1;
}

// Returns the meter locked and up to date.
static meter *open_meter(int32_t device) {
  meter *m = &meters[device];
  hetra_lock_acquire(&m->lock);
  int64_t now = hetra_now();
  if (!m->origin) m->origin = m->period_start = m->read = now;
  if (now - m->period_start >= PERIOD) {
    int64_t ended = (now - m->period_start) / PERIOD;
    if (m->running) m->busy += m->period_start + PERIOD - m->read;
    m->busy_before = ended == 1 ? m->busy : m->running ? PERIOD : 0;
    m->read = m->period_start += ended * PERIOD;
    m->busy = 0;
  }
  if (m->running) m->busy += now - m->read;
  m->read = now;
  return m;
}

static void count_running(int32_t device, int64_t change) {
  meter *m = open_meter(device);
  m->running += change;
  assert(m->running >= 0);
  hetra_lock_release(&m->lock);
}

hetra_status hetra_activity_run_timed(int32_t device, hetra_host_function function,
                                      void *argument) {
  uint32_t generation = hetra_fork_generation();
  count_running(device, 1);
  hetra_status status = hetra_call_user(function, argument);
  if (generation == hetra_fork_generation()) count_running(device, -1);
  return status;
}

// Untimed work began before the first period did, so it has filled every period since.
void hetra_activity_credit_untimed(int32_t device) {
  meter *m = open_meter(device);
  m->busy = m->read - m->period_start;
  m->busy_before = PERIOD;
  hetra_lock_release(&m->lock);
}

hetra_status hetra_activity_utilization(int32_t device, int32_t *percent) {
  hetra_fork_register(&fork_hook);
  if (!hetra_activity_is_timed(device))
    atomic_fetch_or(&hetra_timed_devices, UINT64_C(1) << device);
  for (;;) {
    if (has_untimed_work(device)) hetra_activity_credit_untimed(device);
    meter *m = open_meter(device);
    int64_t busy = m->busy_before, until_first = m->origin + PERIOD - m->read;
    hetra_lock_release(&m->lock);
    if (until_first <= 0) {
      *percent = (int32_t)((100 * busy + PERIOD / 2) / PERIOD);
      return HETRA_OK;
    }
    hetra_sleep(until_first);
  }
}
