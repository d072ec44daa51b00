#include "cpu/marker.h"

#include "base/os/error.h"
#include "base/os/fork.h"
#include "base/os/heap.h"
#include "base/os/wait.h"

struct hetra_marker {
  hetra_references references;
  atomic_bool finished;  // publishes `time` and `failure`
  uint32_t generation;   // of the process that will finish it
  hetra_eventcount bell;
  int64_t time;
  hetra_failure *failure;
  hetra_shared_event *shared;  // if set, its `version` answers for this marker
  uint64_t version;
};

hetra_marker *hetra_marker_retain(hetra_marker *marker) {
  if (marker) hetra_reference_add(&marker->references);
  return marker;
}

void hetra_marker_release(hetra_marker *marker) {
  if (!marker || !hetra_reference_drop(&marker->references)) return;
  hetra_failure_release(marker->failure);
  hetra_shared_event_release(marker->shared);
  hetra_heap_free(marker);
}

hetra_marker *hetra_marker_create(hetra_marker *spare) {
  if (spare && atomic_load(&spare->references) == 1) {
    hetra_failure_release(spare->failure);
    spare->failure = NULL;
    spare->generation = hetra_fork_generation();
    atomic_store(&spare->finished, false);
    return hetra_marker_retain(spare);
  }
  hetra_marker *marker = HETRA_NEW(hetra_marker);
  if (marker) *marker = (hetra_marker){.references = 1, .generation = hetra_fork_generation()};
  return marker;
}

hetra_marker *hetra_marker_of_shared(hetra_shared_event *event) {
  hetra_marker *marker = hetra_marker_create(NULL);
  if (!marker) return NULL;
  marker->shared = hetra_shared_event_retain(event);
  marker->version = hetra_shared_event_newest(event);
  return marker;
}

hetra_marker *hetra_marker_lost(void) {
  static hetra_marker lost = {.references = 1, .generation = UINT32_MAX};
  return hetra_marker_retain(&lost);
}

void hetra_marker_finish(hetra_marker *marker, hetra_status outcome) {
  marker->time = hetra_now();
  marker->failure = outcome == HETRA_OK ? NULL : hetra_failure_capture(outcome);
  atomic_store(&marker->finished, true);
  hetra_eventcount_notify(&marker->bell);
}

static bool is_finished(void *context) {
  hetra_marker *marker = context;
  if (marker->shared) return hetra_shared_event_is_finished(marker->shared, marker->version);
  return atomic_load(&marker->finished) || marker->generation != hetra_fork_generation();
}

static hetra_status outcome_of(const hetra_marker *marker) {
  if (marker->shared) return hetra_shared_event_outcome(marker->shared, marker->version);
  if (atomic_load(&marker->finished)) return hetra_failure_raise(marker->failure);
  return HETRA_FAIL(HETRA_ERROR_INVALID_STATE,
                    "the event was recorded before fork, and the work ahead of it finishes only "
                    "in the parent");
}

hetra_status hetra_marker_query(hetra_marker *marker, bool *done) {
  bool finished = is_finished(marker);
  if (finished) HETRA_TRY(outcome_of(marker));
  *done = finished;
  return HETRA_OK;
}

hetra_status hetra_marker_wait(hetra_marker *marker, int64_t spin) {
  if (marker->shared) {
    hetra_shared_event_wait(marker->shared, marker->version, spin);
  } else {
    hetra_wait(&marker->bell, is_finished, marker, spin, HETRA_FOREVER);
  }
  return outcome_of(marker);
}

int64_t hetra_marker_time(const hetra_marker *marker) {
  return marker->shared ? hetra_shared_event_time(marker->shared, marker->version) : marker->time;
}
