// What the library is made of. The registry calls up to here on first use, rather than a
// constructor calling down, so that static linking and other constructors' order cannot matter.
#include "cpu/backend.h"
#include "runtime/registry.h"

const hetra_backend *hetra_builtin_backend(void) { return &hetra_cpu_backend; }
