#include "base/os/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>

#include "base/os/error.h"
#include "base/os/futex.h"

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

static _Atomic int64_t exit_key = -1;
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

// Not under a `once`, which could not try again. Returns an errno.
static int watch_for_exit(hetra_thread_exit *node) {
  if (atomic_load(&exit_key) < 0) {
    pthread_key_t made;
    int error = pthread_key_create(&made, run_exits);
    if (error) return error;
    if (!atomic_compare_exchange_strong(&exit_key, &(int64_t){-1}, made)) pthread_key_delete(made);
  }
  return pthread_setspecific((pthread_key_t)atomic_load(&exit_key), node);
}

hetra_status hetra_thread_on_exit(hetra_thread_exit *node, void (*function)(void)) {
  if (node->function) return HETRA_OK;
  int error = watch_for_exit(node);
  if (error) {
    errno = error;
    return HETRA_FAIL_ERRNO("cannot arrange to clean up after this thread");
  }
  *node = (hetra_thread_exit){function, exits};
  exits = node;
  return HETRA_OK;
}
