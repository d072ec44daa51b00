#include "fuzz/stage.h"

#include "base/os/socket.h"
#include "base/os/wait.h"
#include "support/test.h"

static struct stage {
  bool (*move)(void *context);
  void *context;
  int64_t now;
} stage;

void stage_begin(bool (*move)(void *context), void *context) {
  stage = (struct stage){move, context};
}
void stage_end(void) { stage.move = NULL; }

static bool peers_move_within(int64_t limit) {
  if (stage.move(stage.context)) return true;
  stage.now += hetra_max(limit, HETRA_WAIT_SLICE);
  assert_that(stage.now < 60 * HETRA_SECOND, "the library waits past its timeout");
  return false;
}

// The linker sends the library's calls here.
__typeof__(hetra_now) __real_hetra_now, __wrap_hetra_now;
__typeof__(hetra_sleep) __real_hetra_sleep, __wrap_hetra_sleep;
__typeof__(hetra_poll) __real_hetra_poll, __wrap_hetra_poll;
__typeof__(hetra_wait) __real_hetra_wait, __wrap_hetra_wait;

int64_t __wrap_hetra_now(void) { return stage.move ? ++stage.now : __real_hetra_now(); }

void __wrap_hetra_sleep(int64_t duration) {
  if (stage.move) {
    peers_move_within(duration);
  } else {
    __real_hetra_sleep(duration);
  }
}

int32_t __wrap_hetra_poll(const int *descriptors, int32_t count, int64_t limit) {
  if (!stage.move || limit == 0) return __real_hetra_poll(descriptors, count, limit);
  for (;;) {
    int32_t ready = __real_hetra_poll(descriptors, count, 0);
    if (ready >= 0 || !peers_move_within(limit)) return ready;
  }
}

bool __wrap_hetra_wait(hetra_eventcount *count, hetra_condition condition, void *context,
                       int64_t spin, int64_t limit) {
  if (!stage.move) return __real_hetra_wait(count, condition, context, spin, limit);
  while (!condition(context)) {
    if (!peers_move_within(limit)) return false;
  }
  return true;
}
