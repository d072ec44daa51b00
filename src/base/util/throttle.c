#include "base/util/throttle.h"

#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/machine.h"
#include "base/util/backoff.h"

typedef enum outcome { PROCEED, STALLED } outcome;

// Waits until the backlog is within `limit`, or has not fallen for `duration`.
static outcome await_room(const hetra_backlog *backlog, int64_t bytes, int64_t limit,
                          int64_t duration) {
  hetra_backoff left = hetra_backoff_for(duration);
  while (bytes > limit) {
    if (!hetra_backoff_pause(&left)) return left.interrupted ? PROCEED : STALLED;
    int64_t before = bytes;
    bytes = backlog->measure(backlog->context);
    if (bytes < before) left.deadline = hetra_backoff_for(duration).deadline;
  }
  return PROCEED;
}

static hetra_status await_room_or_fail(const hetra_backlog *backlog, int64_t bytes, int64_t limit) {
  int64_t timeout = HETRA_DEFAULT_TIMEOUT;
  HETRA_TRY(hetra_config_duration("HETRA_TIMEOUT", &timeout));
  if (await_room(backlog, bytes, limit, timeout) == PROCEED) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_OUT_OF_MEMORY,
                    "queued work holds %" PRId64
                    " MiB, over half of what the machine has free, and has not advanced for %g s",
                    bytes >> 20, hetra_seconds(timeout));
}

hetra_status hetra_throttle_wait(hetra_throttle *throttle, hetra_backlog backlog) {
  if (hetra_in_user_call()) return HETRA_OK;
  for (;;) {
    int64_t bytes = backlog.measure(backlog.context);
    if (bytes <= backlog.harmless) {
      atomic_store_explicit(&throttle->doublings, 0, memory_order_relaxed);
      return HETRA_OK;
    }
    int32_t doublings = atomic_load_explicit(&throttle->doublings, memory_order_relaxed);
    int64_t most = hetra_max(backlog.harmless, hetra_free_memory() / 2);
    if (backlog.allowance >= most >> doublings) return await_room_or_fail(&backlog, bytes, most);
    if (await_room(&backlog, bytes, backlog.allowance << doublings,
                   (doublings + 1) * HETRA_SECOND) == PROCEED) {
      return HETRA_OK;
    }
    atomic_store_explicit(&throttle->doublings, doublings + 1, memory_order_relaxed);
  }
}
