// A first-fit allocator of offsets in a region, such as a shared heap. Allocating and freeing take
// logarithmic time, and any thread may do either.
#ifndef HETRA_BASE_OS_SUBALLOCATOR_H
#define HETRA_BASE_OS_SUBALLOCATOR_H

#include "base/common.h"

typedef struct hetra_suballocation {
  int64_t offset, size;
  // A node of a treap in address order, with its subtree's extent and widest gap between ranges.
  struct hetra_suballocation *left, *right;
  int64_t begin, end, widest_gap;
} hetra_suballocation;

// The allocated ranges of one region. Initially all zeros.
typedef struct hetra_suballocator {
  hetra_suballocation *root;
  int64_t used;
} hetra_suballocator;

// Sets `range->offset` to the first gap of `range->size` bytes below `capacity`, or returns false.
// `used` gets the number of bytes that were already allocated.
bool hetra_suballocate(hetra_suballocator *allocator, int64_t capacity, hetra_suballocation *range,
                       int64_t *used);
void hetra_suballocation_free(hetra_suballocator *allocator, hetra_suballocation *range);

#endif
