// The library's own bookkeeping memory.
#ifndef HETRA_BASE_OS_HEAP_H
#define HETRA_BASE_OS_HEAP_H

#include "base/common.h"

// Zeroed memory. On failure it returns NULL with the message set, for HETRA_ERROR_OUT_OF_MEMORY.
void *hetra_heap_allocate(size_t size, size_t alignment);
#define HETRA_NEW(type) ((type *)hetra_heap_allocate(sizeof(type), alignof(type)))

// `count` may be zero.
#define HETRA_NEW_ARRAY(type, count) \
  ((type *)hetra_heap_allocate(sizeof(type[1]) * (size_t)hetra_max(count, 1), alignof(type)))

void hetra_heap_free(void *memory);

// Makes room for `count` items in the growable array that `items` points to.
HETRA_MUST_CHECK hetra_status hetra_heap_reserve(void *items, int64_t *capacity, int64_t count,
                                                 size_t item_size);

#endif
