#include "hetra/version.h"

const char *hetra_version(void) { return HETRA_VERSION_STRING; }
