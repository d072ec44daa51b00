// The version of these headers and of the library that is loaded.
#ifndef HETRA_VERSION_H
#define HETRA_VERSION_H

#include "hetra/macros.h"

HETRA_BEGIN_DECLARATIONS

#define HETRA_VERSION_MAJOR 0
#define HETRA_VERSION_MINOR 1
#define HETRA_VERSION_PATCH 0

#define HETRA_DOTTED_(major, minor, patch) #major "." #minor "." #patch
#define HETRA_DOTTED(major, minor, patch) HETRA_DOTTED_(major, minor, patch)
#define HETRA_VERSION_STRING \
  HETRA_DOTTED(HETRA_VERSION_MAJOR, HETRA_VERSION_MINOR, HETRA_VERSION_PATCH)

// The loaded library's version, as "major.minor.patch". The string is static.
HETRA_API const char *hetra_version(void);

HETRA_END_DECLARATIONS

#endif
