// Memory that processes share through a descriptor. It has no name, so it goes with its last user.
#ifndef HETRA_BASE_SHARED_MEMORY_H
#define HETRA_BASE_SHARED_MEMORY_H

#include "base/common.h"

// Zeroed, with its size sealed so that no peer can truncate it under a reader.
HETRA_MUST_CHECK hetra_status hetra_shared_memory_create(const char *name, int64_t size,
                                                         int *descriptor);

// The mapping outlives the descriptor. Threads that map the same memory get the same address, which
// saves page tables and lets ThreadSanitizer follow them.
HETRA_MUST_CHECK hetra_status hetra_shared_memory_map(int descriptor, int64_t size, void **memory);

// Accepts NULL.
void hetra_shared_memory_unmap(void *memory);

#endif
