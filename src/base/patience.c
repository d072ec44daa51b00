#include "base/patience.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/wait.h"
#include "hetra/memory.h"

hetra_patience hetra_patience_for(int64_t duration) {
  return (hetra_patience){hetra_awake_time() + duration, 10 * HETRA_MICROSECOND};
}

hetra_patience hetra_patience_for_streams(void) {
  return hetra_patience_for(hetra_in_user_call() ? HETRA_SECOND : HETRA_FOREVER);
}

typedef struct interrupt_hook {
  bool (*function)(void *context);
  void *context;
} interrupt_hook;

static struct {
  hetra_lock lock;
  interrupt_hook hook;
} interruption;

static void lock_interruption(void) {
  static hetra_fork_hook hook = {.layer = HETRA_FORK_BASE, .lock = &interruption.lock};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&interruption.lock);
}

void hetra_memory_set_interrupt(bool (*interrupt)(void *context), void *context) {
  lock_interruption();
  interruption.hook = (interrupt_hook){interrupt, context};
  hetra_lock_release(&interruption.lock);
}

static bool is_interrupted(void) {
  lock_interruption();
  interrupt_hook hook = interruption.hook;
  hetra_lock_release(&interruption.lock);
  return hook.function && hook.function(hook.context);
}

bool hetra_patience_pause(hetra_patience *left) {
  if (left->pause == HETRA_MILLISECOND && is_interrupted()) left->interrupted = true;
  if (left->interrupted || hetra_awake_time() >= left->deadline) return false;
  hetra_sleep(left->pause);
  left->pause = hetra_min(left->pause + left->pause / 2, HETRA_MILLISECOND);
  return true;
}
