#include "cpu/marker.h"

#include "base/error.h"
#include "base/heap.h"
#include "base/wait.h"

// A join keeps a flat list of the plain markers that it still depends on, so nothing recurses.
struct hetra_marker {
  hetra_references references;
  atomic_bool finished;  // publishes `time` and `failure`
  hetra_bell bell;
  int64_t time;
  hetra_failure *failure;
  hetra_marker **parts;
  int64_t part_count, part_capacity;
};

hetra_marker *hetra_marker_retain(hetra_marker *marker) {
  if (marker) hetra_reference_add(&marker->references);
  return marker;
}

static void destroy(hetra_marker *marker) {
  hetra_failure_release(marker->failure);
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
    atomic_store(&spare->finished, false);
    return hetra_marker_retain(spare);
  }
  hetra_marker *marker = HETRA_NEW(hetra_marker);
  if (marker) atomic_init(&marker->references, 1);
  return marker;
}

void hetra_marker_finish(hetra_marker *marker, hetra_status outcome) {
  marker->time = hetra_now();
  marker->failure = outcome == HETRA_OK ? NULL : hetra_failure_capture(outcome);
  atomic_store(&marker->finished, true);
  hetra_bell_ring(&marker->bell);
}

static bool is_finished(void *marker) { return atomic_load(&((hetra_marker *)marker)->finished); }

static void add_part(hetra_marker *join, hetra_marker *part) {
  if (is_finished(part) && !part->failure) return;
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
    HETRA_TRY(hetra_failure_raise(marker->parts[i]->failure));
  }
  return hetra_failure_raise(marker->failure);
}

hetra_status hetra_marker_query(hetra_marker *marker, bool *done) {
  bool all = is_finished(marker);
  for (int64_t i = 0; all && i < marker->part_count; i++) all = is_finished(marker->parts[i]);
  if (all) HETRA_TRY(outcome_of(marker));
  *done = all;
  return HETRA_OK;
}

hetra_status hetra_marker_wait(hetra_marker *marker, int64_t spin) {
  hetra_wait(&marker->bell, is_finished, marker, spin, HETRA_FOREVER);
  for (int64_t i = 0; i < marker->part_count; i++) {
    hetra_wait(&marker->parts[i]->bell, is_finished, marker->parts[i], spin, HETRA_FOREVER);
  }
  return outcome_of(marker);
}

int64_t hetra_marker_time(const hetra_marker *marker) {
  int64_t time = marker->time;
  for (int64_t i = 0; i < marker->part_count; i++) time = hetra_max(time, marker->parts[i]->time);
  return time;
}
