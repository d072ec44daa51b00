#include "cpu/marker.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/heap.h"
#include "base/wait.h"

// A join keeps a flat list of the plain markers that it still depends on, so nothing recurses.
struct hetra_marker {
  hetra_references references;
  atomic_bool finished;  // publishes `time` and `failure`
  uint32_t generation;   // of the process that will finish it
  hetra_bell bell;
  int64_t time;
  hetra_failure *failure;
  hetra_marker **parts;
  int64_t part_count, part_capacity;
  hetra_shared_event *shared;  // if set, its `version` answers for this marker
  uint64_t version;
};

hetra_marker *hetra_marker_retain(hetra_marker *marker) {
  if (marker) hetra_reference_add(&marker->references);
  return marker;
}

static void destroy(hetra_marker *marker) {
  hetra_failure_release(marker->failure);
  hetra_shared_event_release(marker->shared);
  hetra_heap_free(marker->parts);
  hetra_heap_free(marker);
}

static void drop_parts(hetra_marker *marker) {
  while (marker->part_count) {
    hetra_marker *part = marker->parts[--marker->part_count];
    if (hetra_reference_drop(&part->references)) destroy(part);
  }
}

void hetra_marker_release(hetra_marker *marker) {
  if (!marker || !hetra_reference_drop(&marker->references)) return;
  drop_parts(marker);
  destroy(marker);
}

hetra_marker *hetra_marker_create(hetra_marker *spare) {
  if (spare && atomic_load(&spare->references) == 1) {
    drop_parts(spare);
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
  hetra_bell_ring(&marker->bell);
}

// These four look at a marker itself, and not at its parts.
static bool is_finished(void *context) {
  hetra_marker *marker = context;
  if (marker->shared) return hetra_shared_event_is_finished(marker->shared, marker->version);
  return atomic_load(&marker->finished) || marker->generation != hetra_fork_generation();
}

static void await_own(hetra_marker *marker, int64_t spin) {
  if (marker->shared) {
    hetra_shared_event_wait(marker->shared, marker->version, spin);
  } else {
    hetra_wait(&marker->bell, is_finished, marker, spin, HETRA_FOREVER);
  }
}

static hetra_status own_outcome(const hetra_marker *marker) {
  if (marker->shared) return hetra_shared_event_outcome(marker->shared, marker->version);
  if (atomic_load(&marker->finished)) return hetra_failure_raise(marker->failure);
  return HETRA_FAIL(HETRA_ERROR_INVALID_STATE,
                    "the event was recorded before fork, and the work ahead of it finishes only "
                    "in the parent");
}

static int64_t own_time(const hetra_marker *marker) {
  return marker->shared ? hetra_shared_event_time(marker->shared, marker->version) : marker->time;
}

static void add_part(hetra_marker *join, hetra_marker *part) {
  if (is_finished(part) && own_outcome(part) == HETRA_OK) return;
  for (int64_t i = 0; i < join->part_count; i++) {
    if (join->parts[i] == part) return;
  }
  join->parts[join->part_count++] = hetra_marker_retain(part);
}

static int64_t parts_in(const hetra_marker *marker) { return marker ? 1 + marker->part_count : 0; }

static void add_parts(hetra_marker *join, hetra_marker *marker) {
  if (!marker) return;
  add_part(join, marker);
  for (int64_t i = 0; i < marker->part_count; i++) add_part(join, marker->parts[i]);
}

hetra_marker *hetra_marker_join(hetra_marker *first, hetra_marker *second, hetra_marker *spare) {
  int64_t parts = parts_in(first) + parts_in(second);
  // A spare is only taken if nothing can then fail and leave it changed.
  hetra_marker *join = hetra_marker_create(spare && spare->part_capacity >= parts ? spare : NULL);
  if (!join) return NULL;
  if (hetra_heap_reserve(&join->parts, &join->part_capacity, parts, sizeof(hetra_marker *))) {
    hetra_marker_release(join);
    return NULL;
  }
  add_parts(join, first);
  add_parts(join, second);
  hetra_marker_finish(join, HETRA_OK);
  return join;
}

static hetra_status outcome_of(const hetra_marker *marker) {
  for (int64_t i = 0; i < marker->part_count; i++) {
    HETRA_TRY(own_outcome(marker->parts[i]));
  }
  return own_outcome(marker);
}

hetra_status hetra_marker_query(hetra_marker *marker, bool *done) {
  bool all = is_finished(marker);
  for (int64_t i = 0; all && i < marker->part_count; i++) all = is_finished(marker->parts[i]);
  if (all) HETRA_TRY(outcome_of(marker));
  *done = all;
  return HETRA_OK;
}

hetra_status hetra_marker_wait(hetra_marker *marker, int64_t spin) {
  await_own(marker, spin);
  for (int64_t i = 0; i < marker->part_count; i++) await_own(marker->parts[i], spin);
  return outcome_of(marker);
}

int64_t hetra_marker_time(const hetra_marker *marker) {
  int64_t time = own_time(marker);
  for (int64_t i = 0; i < marker->part_count; i++)
    time = hetra_max(time, own_time(marker->parts[i]));
  return time;
}
