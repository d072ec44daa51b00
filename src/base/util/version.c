#include "hetra/version.h"

#include "base/common.h"

const char *hetra_version(void) { return HETRA_VERSION_STRING; }

hetra_status hetra_version_check(int32_t major, int32_t minor) {
  if (major == HETRA_VERSION_MAJOR && minor <= HETRA_VERSION_MINOR) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                    "the program needs Hetra %d.%d or a later %d.x, but the loaded library is %s",
                    major, minor, major, HETRA_VERSION_STRING);
}
