// What the registry asks of modules.
#ifndef HETRA_RUNTIME_MODULE_H
#define HETRA_RUNTIME_MODULE_H

#include "base/common.h"

// Tries the modules in the usual places, unless that has been done.
void hetra_modules_discover(void);

// Adds a line to `text` for each that was refused, beginning with those whose file has `name` in
// its own.
void hetra_modules_explain(const char *name, char *text, size_t capacity);

#endif
