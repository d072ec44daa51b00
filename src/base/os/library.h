// Shared objects: where this one is, and how to open others without trusting that they are whole.
#ifndef HETRA_BASE_OS_LIBRARY_H
#define HETRA_BASE_OS_LIBRARY_H

#include "base/common.h"

#define HETRA_PATH_SIZE 4096

// The absolute folder of libhetra's file. False if Hetra is linked into the program itself.
bool hetra_library_folder(char folder[HETRA_PATH_SIZE]);

// Calls `visit` with the path of each NAME.so in `folder`, in the order of their names.
HETRA_MUST_CHECK hetra_status hetra_library_list(const char *folder,
                                                 void (*visit)(const char *path, void *context),
                                                 void *context);

// The absolute path of a file, without links.
HETRA_MUST_CHECK hetra_status hetra_library_resolve(const char *path, char real[HETRA_PATH_SIZE]);

// Loads a shared object for good, and finds a function in it. The message does not name the file.
typedef void (*hetra_entry_point)(void);
HETRA_MUST_CHECK hetra_status hetra_library_open(const char *path, const char *name,
                                                 hetra_entry_point *function);

#endif
