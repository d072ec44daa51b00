// The CPU's asynchronous streams and its events, for back ends that have none of their own.
#ifndef HETRA_RUNTIME_HOST_STREAMS_H
#define HETRA_RUNTIME_HOST_STREAMS_H

#include "hetra/backend.h"

// Fills the table's stream and event slots if all of them are empty. Returns whether the table
// now has the host streams, as one that began as a copy of hetra_host_streams() also does.
bool hetra_host_streams_install(hetra_backend *table);

#endif
