#include "support/test.h"

TEST(the_library_serves_its_own_and_older_minor_versions) {
  assert_ok(HETRA_VERSION_CHECK());
  assert_ok(hetra_version_check(HETRA_VERSION_MAJOR, 0));
}

TEST(a_newer_minor_or_another_major_version_is_refused_with_both) {
  static const int32_t wanted[][2] = {{HETRA_VERSION_MAJOR, HETRA_VERSION_MINOR + 1},
                                      {HETRA_VERSION_MAJOR + 1, 0},
                                      {HETRA_VERSION_MAJOR - 1, 0}};
  FOR_EACH (version, wanted) {
    assert_fails(hetra_version_check((*version)[0], (*version)[1]), HETRA_ERROR_INCOMPATIBLE,
                 FORMATTED("Hetra %d.%d ", (*version)[0], (*version)[1]), hetra_version());
  }
}
