// Checking one view.
#ifndef HETRA_TENSOR_VIEW_H
#define HETRA_TENSOR_VIEW_H

#include "hetra/view.h"
#include "tensor/dtype.h"

// What checking a view learns.
typedef struct hetra_extent {
  int64_t count;  // of elements
  int64_t element_size;
  int64_t begin, end;  // the bytes that it spans, from `data`
  bool dense;
} hetra_extent;

// Refuses a view, calling it `name`, if any of its fields or any size made from them is out of
// range. A tensor's view must also stay inside its storage.
HETRA_MUST_CHECK hetra_status hetra_view_check(const char *name, const hetra_view *view,
                                               hetra_extent *extent);

// The part of that which needs no memory or device: dtype, rank and shape.
HETRA_MUST_CHECK hetra_status hetra_view_check_shape(const char *name, const hetra_view *view,
                                                     int64_t *count);

static inline bool hetra_view_same_shape(const hetra_view *a, const hetra_view *b) {
  bool same = a->rank == b->rank;
  for (int32_t i = 0; same && i < a->rank; i++) same = a->shape[i] == b->shape[i];
  return same;
}

// The last dimension, along which rows lie.
static inline int64_t hetra_view_row_length(const hetra_view *view) {
  return view->rank ? view->shape[view->rank - 1] : 1;
}

// "bf16[8, 4096]", for messages.
typedef struct hetra_view_text {
  char text[200];
} hetra_view_text;
HETRA_COLD hetra_view_text hetra_view_describe(const hetra_view *view);

#endif
