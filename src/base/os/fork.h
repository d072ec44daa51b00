// Keeping state sound across fork, which copies the memory but only the calling thread.
#ifndef HETRA_BASE_OS_FORK_H
#define HETRA_BASE_OS_FORK_H

#include "base/os/thread.h"

// Written only in a new child, while it has one thread.
extern __attribute__((visibility("hidden"))) uint32_t hetra_forks;

// One more in a child than in its parent. An object that notes it can tell that it was inherited.
static inline uint32_t hetra_fork_generation(void) { return hetra_forks; }

// A fork takes locks in this order, so whoever holds one may only take those of a later layer.
// Within a layer it takes the most recently registered first.
typedef enum hetra_fork_layer {
  HETRA_FORK_OPS,
  HETRA_FORK_MEMORY,
  HETRA_FORK_RUNTIME,
  HETRA_FORK_BACKEND,
  HETRA_FORK_BASE,
  HETRA_FORK_LAYERS,
} hetra_fork_layer;

// Lasts as long as the process. The lock and each function may be NULL.
//
//   static hetra_fork_hook hook = {.layer = HETRA_FORK_MEMORY, .lock = &lock};
//   hetra_fork_register(&hook);
//   hetra_lock_acquire(&lock);
typedef struct hetra_fork_hook {
  hetra_fork_layer layer;
  // Held across fork, so that the child finds it free and what it guards whole. A fork waits for
  // it, so its holder must not wait for a stream or a peer.
  hetra_lock *lock;
  // The callbacks run with the lock held, those after the fork in the reverse order of the layers.
  void (*before)(void);
  void (*in_parent)(void);
  void (*in_child)(void);

  atomic_bool registered;
  struct hetra_fork_hook *next;
} hetra_fork_hook;

HETRA_COLD void hetra_fork_register_slowly(hetra_fork_hook *hook);

// Call it before the lock's first use, with any other locks held. Repeating it costs one load.
static inline void hetra_fork_register(hetra_fork_hook *hook) {
  if (HETRA_UNLIKELY(!atomic_load(&hook->registered))) hetra_fork_register_slowly(hook);
}

// For objects too many to lock at each fork: the child takes over a lock whose holder is gone. All
// zeros is unlocked.
typedef struct hetra_object_lock {
  hetra_lock lock;
  _Atomic uint32_t generation;
} hetra_object_lock;

HETRA_COLD bool hetra_object_lock_inherit(hetra_object_lock *lock);

// Always acquires. False, once, if a fork caught it held: what it guards may be half changed.
static inline bool hetra_object_lock_acquire(hetra_object_lock *lock) {
  if (HETRA_UNLIKELY(atomic_load(&lock->generation) != hetra_forks)) {
    return hetra_object_lock_inherit(lock);
  }
  hetra_lock_acquire(&lock->lock);
  return true;
}

static inline void hetra_object_lock_release(hetra_object_lock *lock) {
  hetra_lock_release(&lock->lock);
}

#endif
