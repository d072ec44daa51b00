// Threads and locks.
#ifndef HETRA_BASE_OS_THREAD_H
#define HETRA_BASE_OS_THREAD_H

#include <pthread.h>

#include "base/common.h"

// For short sections that wait for nothing. All zeros is unlocked, and none needs destroying.
typedef struct hetra_lock {
  _Atomic uint32_t state;  // 0 free, 1 held, 2 held with sleepers
} hetra_lock;

void hetra_lock_acquire_contended(hetra_lock *lock);
void hetra_lock_wake(hetra_lock *lock);

static inline void hetra_lock_acquire(hetra_lock *lock) {
  uint32_t unheld = 0;
  if (HETRA_UNLIKELY(!atomic_compare_exchange_strong_explicit(
          &lock->state, &unheld, 1, memory_order_acquire, memory_order_relaxed))) {
    hetra_lock_acquire_contended(lock);
  }
}

// For assertions. The holder may be any thread.
static inline bool hetra_lock_is_held(const hetra_lock *lock) {
  return atomic_load_explicit(&lock->state, memory_order_relaxed);
}

static inline void hetra_lock_release(hetra_lock *lock) {
  assert(hetra_lock_is_held(lock));
  if (HETRA_UNLIKELY(atomic_exchange_explicit(&lock->state, 0, memory_order_release) == 2)) {
    hetra_lock_wake(lock);
  }
}

// Runs `function` once in the process; later callers wait for it.
typedef pthread_once_t hetra_once;
#define HETRA_ONCE_INIT PTHREAD_ONCE_INIT
void hetra_run_once(hetra_once *once, void (*function)(void));

typedef struct hetra_thread {
  pthread_t handle;
} hetra_thread;

// The thread has every signal blocked, so that the program's handlers run on its own threads.
HETRA_MUST_CHECK hetra_status hetra_thread_start(const char *name, void *(*function)(void *),
                                                 void *argument, hetra_thread *thread);
void hetra_thread_join(hetra_thread thread);
void hetra_thread_detach(hetra_thread thread);

// Asks the scheduler to favour the calling thread, but not the threads that it starts: by a short
// time slice, which needs no privilege, and by a lower nice value if that is permitted.
void hetra_thread_hasten(void);

// Lives in thread-local storage beside the state that it cleans up.
typedef struct hetra_thread_exit {
  void (*function)(void);
  struct hetra_thread_exit *next;
} hetra_thread_exit;

// Runs `function` when this thread ends, unless it ends the process. May be repeated.
HETRA_MUST_CHECK hetra_status hetra_thread_on_exit(hetra_thread_exit *node, void (*function)(void));

#endif
