// What the registry asks of modules.
#ifndef HETRA_RUNTIME_MODULE_H
#define HETRA_RUNTIME_MODULE_H

#include "base/common.h"

// Tries the modules in the usual places, unless that has been done. Fails only if a shortage may
// have hidden one, and the next call then tries again.
HETRA_MUST_CHECK hetra_status hetra_modules_discover(void);

// Adds a line to `text` for each module that was refused, first those whose file name contains
// `name`.
void hetra_modules_explain(const char *name, char *text, size_t capacity);

// Calls `visit` with the path of each transport's module, in the order of the search, and loads
// none. Fails as hetra_modules_discover does.
HETRA_MUST_CHECK hetra_status hetra_modules_list_transports(void (*visit)(const char *path,
                                                                          void *context),
                                                            void *context);

// Fails unless `its_library`, which a module got from hetra_version, is this copy's.
HETRA_MUST_CHECK hetra_status hetra_module_check_binding(const char *its_library);

#endif
