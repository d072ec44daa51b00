// The sub-allocator of workspace buffers.
#include "base/os/suballocator.h"

#include "support/random.h"
#include "support/test.h"

#define CAPACITY 1000

// Where the first run of `size` free bytes begins, or -1.
static int64_t first_fit(const bool *taken, int64_t size) {
  for (int64_t byte = 0, run = 0; byte < CAPACITY; byte++) {
    run = taken[byte] ? 0 : run + 1;
    if (run == size) return byte + 1 - size;
  }
  return -1;
}

TEST(a_range_gets_the_first_gap_that_is_large_enough) {
  generator random = seeded(0);
  hetra_suballocator ranges = {0};
  hetra_suballocation all[128] = {0};
  bool taken[CAPACITY] = {0};
  for (int64_t round = 0, held = 0, used; round < 5000; round++) {
    hetra_suballocation *range = &all[random_between(&random, 0, COUNT_OF(all) - 1)];
    if (range->size) {
      hetra_suballocation_free(&ranges, range);
      memset(&taken[range->offset], false, (size_t)range->size);
      held -= range->size;
      range->size = 0;
      continue;
    }
    range->size = random_between(&random, 1, 30);
    bool fits = hetra_suballocate(&ranges, CAPACITY, range, &used);
    assert_int_equal(fits ? range->offset : -1, first_fit(taken, range->size));
    assert_int_equal(used, held);
    if (fits) memset(&taken[range->offset], true, (size_t)range->size);
    if (!fits) range->size = 0;
    held += range->size;
  }
}

TEST(no_range_of_many_is_more_than_a_few_steps_away) {
  enum { LOG_COUNT = 13, COUNT = 1 << LOG_COUNT };
  static hetra_suballocation all[COUNT];
  static const int64_t sizes[] = {1, 256, 3 << 16, 1 << 20};
  FOR_EACH (size, sizes) {
    hetra_suballocator ranges = {0};
    FOR_EACH (range, all) {
      range->size = *size;
      assert_true(hetra_suballocate(&ranges, INT64_MAX, range, &(int64_t){0}));
    }
    FOR_EACH (range, all) {
      int steps = 0;
      for (const hetra_suballocation *at = ranges.root; at != range; steps++) {
        at = range->offset < at->offset ? at->left : at->right;
      }
      assert_that(steps < 4 * LOG_COUNT, "it takes %d steps", steps);
    }
  }
}
