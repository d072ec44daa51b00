// That a sweep catches bugs planted on the path of a failure. The real scenarios are in scenarios/.
#include "faults/sweep.h"

#include <unistd.h>

static hetra_status leak_memory(void) { return allocate(1, 1) ? HETRA_OK : HETRA_ERROR_SYSTEM; }
static hetra_status leak_mapping(void) {
  return shared_zeroed(65536) ? HETRA_OK : HETRA_ERROR_SYSTEM;
}
static hetra_status leak_descriptor(void) { return dup(2) >= 0 ? HETRA_OK : HETRA_ERROR_SYSTEM; }

static void *end_at_once(void *argument) { return argument; }

static hetra_status leak_thread(void) {
  start_thread(end_at_once, NULL);
  return HETRA_OK;
}

static hetra_status mumble(void) { return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "oops"); }
static hetra_status mislabel(void) { return hetra_fail(HETRA_ERROR_BUSY, "no memory"); }

static hetra_status hang(void) {
  ualarm(1000, 0);  // brings the deadline forward
  return pause() ? HETRA_ERROR_INTERRUPTED : HETRA_OK;
}

static bool is_broken;

static hetra_status stay_broken(void) {
  is_broken = true;
  return HETRA_OK;
}

static const struct bug {
  hetra_status (*commit)(void);
  const char *verdict;
} bugs[] = {{leak_memory, "leaked 1 blocks"},
            {leak_mapping, "0 blocks, 65536 mapped bytes"},
            {leak_descriptor, "0 mapped bytes and 1 descriptors"},
            {leak_thread, "leaked 1 threads"},
            {mumble, "an unclear \"out of memory\""},
            {mislabel, "an unclear \"busy\""},
            {hang, "planted hung with call 1"},
            {stay_broken, "for no reason"}},
  *planted;

static hetra_status play_planted(member *self) {
  (void)self;
  OWNED(hetra_event, event);
  if (is_broken) TRY(hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory"));
  if (hetra_event_create(0, &event) != HETRA_OK) TRY(planted->commit());
  return HETRA_OK;
}

static void sweep_planted(void *unused) {
  (void)unused;
  sweep(&(scenario){"planted", play_planted});
}

TEST(a_sweep_catches_each_kind_of_planted_bug) {
  for (planted = bugs; planted < bugs + COUNT_OF(bugs); planted++) {
    assert_check_fails(sweep_planted, NULL, planted->verdict);
  }
}
