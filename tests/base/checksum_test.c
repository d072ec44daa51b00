// The checksum by which sharded ranks compare their gammas.
#include "kernel/checksum.h"

#include "support/test.h"

enum { COUNT = 103 };  // whole vectors, whole words and half a word

static uint32_t checksum_of(float *values) {
  return hetra_checksum(0, (hetra_strip){(char *)values, 4}, COUNT, 4);
}

// Of ones, but for `other` in one or two places.
static uint32_t checksum_with(float other, int place, int second_place) {
  float values[COUNT];
  for (int i = 0; i < COUNT; i++) values[i] = i == place || i == second_place ? other : 1;
  return checksum_of(values);
}

// A plain sum would miss each move, and Fletcher's some pairs of signs.
TEST(changing_two_elements_or_moving_one_changes_the_checksum) {
  static const float others[] = {-1, 2, 0x1.000002p0F};
  FOR_EACH (other, others) {
    for (int i = 0; i < COUNT; i++) {
      for (int j = 0; j < i; j++) {
        assert_int_not_equal(checksum_with(*other, i, j), checksum_with(1, i, j));
        assert_int_not_equal(checksum_with(*other, i, i), checksum_with(*other, j, j));
      }
    }
  }
}

TEST(the_step_between_elements_changes_nothing) {
  float dense[COUNT], reversed[COUNT];
  for (int i = 0; i < COUNT; i++) dense[i] = reversed[COUNT - 1 - i] = (float)i;
  hetra_strip backwards = {(char *)&reversed[COUNT - 1], -4};
  assert_int_equal(hetra_checksum(0, backwards, COUNT, 4), checksum_of(dense));
}
