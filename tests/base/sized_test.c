// Structs from a program that was built before their last field was added.
#include "base/util/sized.h"

#include "support/test.h"

typedef struct grown {
  size_t struct_size;
  int64_t first, second;
} grown;

#define OLDEST offsetof(grown, second)

TEST(fields_that_an_older_program_lacks_read_as_zero) {
  grown theirs = {OLDEST, 5, -1}, ours = {0, -2, -2};
  assert_ok(HETRA_SIZED_READ(grown, first, &theirs, &ours));
  assert_true(ours.first == 5 && ours.second == 0);
}

TEST(fields_that_an_older_program_lacks_are_not_written) {
  grown theirs = {OLDEST, -1, -1}, ours = {sizeof ours, 5, 6};
  assert_ok(HETRA_SIZED_WRITE(grown, first, &ours, &theirs));
  assert_true(theirs.struct_size == OLDEST && theirs.first == 5 && theirs.second == -1);
}
