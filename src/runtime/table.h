// What makes a back end's table acceptable.
#ifndef HETRA_RUNTIME_TABLE_H
#define HETRA_RUNTIME_TABLE_H

#include "hetra/backend.h"

// Checks a table from any release of the headers, and copies it into one of ours.
HETRA_MUST_CHECK hetra_status hetra_table_read(const hetra_backend *backend, hetra_backend *table,
                                               bool *has_host_streams);

#endif
