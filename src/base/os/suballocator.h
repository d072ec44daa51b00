// Plots: the ranges that workspace buffers take of memory that peers can read. Claiming one and
// vacating one take time logarithmic in their number, and any thread may do either.
#ifndef HETRA_BASE_OS_SUBALLOCATOR_H
#define HETRA_BASE_OS_SUBALLOCATOR_H

#include "base/common.h"

typedef struct hetra_suballocation {
  int64_t offset, size;
  // A node of a treap in address order, with its subtree's extent and widest gap between plots.
  struct hetra_suballocation *left, *right;
  int64_t begin, end, widest_gap;
} hetra_suballocation;

// The plots of one stretch of memory. All zeros to begin with.
typedef struct hetra_suballocator {
  hetra_suballocation *root;
  int64_t used;
} hetra_suballocator;

// Gives a plot that has its size the first gap that is large enough in `capacity` bytes, if there
// is one. `used` gets how many of them other plots have.
bool hetra_suballocate(hetra_suballocator *plots, int64_t capacity, hetra_suballocation *plot,
                       int64_t *used);
void hetra_suballocation_free(hetra_suballocator *plots, hetra_suballocation *plot);

#endif
