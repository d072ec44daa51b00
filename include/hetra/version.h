// The version of these headers and of the library that is loaded.
#ifndef HETRA_VERSION_H
#define HETRA_VERSION_H

#include "hetra/status.h"

HETRA_BEGIN_DECLARATIONS

#define HETRA_VERSION_MAJOR 0
#define HETRA_VERSION_MINOR 2
#define HETRA_VERSION_PATCH 0

#define HETRA_DOTTED_(major, minor, patch) #major "." #minor "." #patch
#define HETRA_DOTTED(major, minor, patch) HETRA_DOTTED_(major, minor, patch)
#define HETRA_VERSION_STRING \
  HETRA_DOTTED(HETRA_VERSION_MAJOR, HETRA_VERSION_MINOR, HETRA_VERSION_PATCH)

// The loaded library's version, as "major.minor.patch". The string is static.
HETRA_API const char *hetra_version(void);

// Fails with HETRA_ERROR_INCOMPATIBLE unless the loaded library can serve a program written for
// that version: it has the same major version, and at least that minor one.
HETRA_CALL hetra_status hetra_version_check(int32_t major, int32_t minor);

// Calls hetra_version_check with the version of the headers that the caller was compiled with.
#define HETRA_VERSION_CHECK() hetra_version_check(HETRA_VERSION_MAJOR, HETRA_VERSION_MINOR)

HETRA_END_DECLARATIONS

#endif
