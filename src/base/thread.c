#include "base/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>

#include "base/error.h"
#include "base/futex.h"

void hetra_lock_acquire_contended(hetra_lock *lock) {
  // The holder is usually a few instructions from releasing. Relaxed: the exchange below acquires.
  for (int i = 0; i < 64 && atomic_load_explicit(&lock->state, memory_order_relaxed); i++) {
    hetra_pause();
  }
  while (atomic_exchange_explicit(&lock->state, 2, memory_order_acquire) != 0) {
    hetra_futex_wait(&lock->state, 2, HETRA_FOREVER);
  }
}

void hetra_lock_wake(hetra_lock *lock) { hetra_futex_wake(&lock->state, 1); }

void hetra_run_once(hetra_once *once, void (*function)(void)) { pthread_once(once, function); }

hetra_status hetra_thread_start(const char *name, void *(*function)(void *), void *argument,
                                hetra_thread *thread) {
  sigset_t blocked, previous;
  sigfillset(&blocked);
  // A blocked fault would kill the process without running the program's crash handler.
  static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
  for (size_t i = 0; i < HETRA_COUNT_OF(faults); i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  int error = pthread_create(&thread->handle, NULL, function, argument);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (error) {
    errno = error;
    return HETRA_FAIL_ERRNO("cannot start the thread %s", name);
  }
  pthread_setname_np(thread->handle, name);
  return HETRA_OK;
}

void hetra_thread_join(hetra_thread thread) { pthread_join(thread.handle, NULL); }
void hetra_thread_detach(hetra_thread thread) { pthread_detach(thread.handle); }

#define SHORTEST_SLICE (100 * HETRA_MICROSECOND)
#define NICE_STEP 5
#define RESET_ON_FORK 1

void hetra_thread_hasten(void) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  // The kernel's sched_attr, whose header clashes with the C library's.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } settings = {0};
  if (syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) == 0) {
    if (settings.policy != SCHED_OTHER && settings.policy != SCHED_BATCH) return;
    settings.flags = RESET_ON_FORK;
    settings.runtime = SHORTEST_SLICE;
    for (int32_t usual = settings.nice, step = NICE_STEP; step >= 0; step--) {
      settings.nice = usual - step;
      if (syscall(SYS_sched_setattr, 0, &settings, 0) == 0) return;
    }
  }
  hetra_warn_once(&warned, "cannot raise a stream's priority (%m); it runs as any other");
}

static pthread_key_t exit_key;
static bool have_exit_key;
static HETRA_THREAD_LOCAL hetra_thread_exit *exits;

static void run_exits(void *unused) {
  (void)unused;
  while (exits) {
    hetra_thread_exit node = *exits;
    exits->function = NULL;
    exits = node.next;
    node.function();
  }
}

static void create_exit_key(void) { have_exit_key = pthread_key_create(&exit_key, run_exits) == 0; }

bool hetra_thread_on_exit(hetra_thread_exit *node, void (*function)(void)) {
  static hetra_once once = HETRA_ONCE_INIT;
  if (node->function) return true;
  hetra_run_once(&once, create_exit_key);
  if (!have_exit_key || pthread_setspecific(exit_key, node) != 0) return false;
  *node = (hetra_thread_exit){function, exits};
  exits = node;
  return true;
}
