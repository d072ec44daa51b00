#include "base/os/fork.h"

uint32_t hetra_forks;

// The innermost of all locks, held across fork too. The list only grows, and only at its head.
static hetra_lock registry;
static _Atomic(hetra_fork_hook *) hooks;

static void take(hetra_fork_hook *first) {
  for (int layer = 0; layer < HETRA_FORK_LAYERS; layer++) {
    for (hetra_fork_hook *hook = first; hook; hook = hook->next) {
      if ((int)hook->layer != layer) continue;
      if (hook->lock) hetra_lock_acquire(hook->lock);
      if (hook->before) hook->before();
    }
  }
}

static void give_back(hetra_fork_hook *first, bool is_child) {
  hetra_lock_release(&registry);
  for (int layer = HETRA_FORK_LAYERS; layer-- > 0;) {
    for (hetra_fork_hook *hook = first; hook; hook = hook->next) {
      if ((int)hook->layer != layer) continue;
      void (*after)(void) = is_child ? hook->in_child : hook->in_parent;
      if (after) after();
      if (hook->lock) hetra_lock_release(hook->lock);
    }
  }
}

// The holder of one lock may be registering another, so the list is frozen last, and if it has
// grown by then the locks are taken afresh in their proper order.
static void before_fork(void) {
  for (;;) {
    hetra_fork_hook *first = atomic_load(&hooks);
    take(first);
    hetra_lock_acquire(&registry);
    if (atomic_load(&hooks) == first) return;
    give_back(first, false);
  }
}

static void in_parent(void) { give_back(atomic_load(&hooks), false); }

static void in_child(void) {
  hetra_forks++;
  give_back(atomic_load(&hooks), true);
}

// At load time, since a handler installed on first use could miss a fork that is under way; and
// ahead of the program's own constructors, so that its handlers may call the library.
__attribute__((constructor(101))) static void install_handlers(void) {
  pthread_atfork(before_fork, in_parent, in_child);
}

void hetra_fork_register_slowly(hetra_fork_hook *hook) {
  hetra_lock_acquire(&registry);
  if (!atomic_load(&hook->registered)) {
    hook->next = atomic_load(&hooks);
    atomic_store(&hooks, hook);
    atomic_store(&hook->registered, true);
  }
  hetra_lock_release(&registry);
}

bool hetra_object_lock_inherit(hetra_object_lock *lock) {
  hetra_lock_acquire(&registry);
  // No thread of this process touches the lock until the generation is ours.
  bool orphaned = atomic_load(&lock->generation) != hetra_forks && atomic_load(&lock->lock.state);
  atomic_store(&lock->generation, hetra_forks);
  hetra_lock_release(&registry);
  if (!orphaned) hetra_lock_acquire(&lock->lock);
  return !orphaned;
}
