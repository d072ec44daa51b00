// Checking one view.
#ifndef HETRA_TENSOR_VIEW_H
#define HETRA_TENSOR_VIEW_H

#include "hetra/view.h"
#include "memory/storage.h"
#include "runtime/registry.h"
#include "tensor/dtype.h"

// What checking a view learns.
typedef struct hetra_extent {
  int64_t count;  // of elements
  int64_t element_size;
  int64_t begin, end;  // the bytes that it spans, from `data`
  bool dense;
} hetra_extent;

// Checks for a view that belongs to a tensor.
static inline bool hetra_view_is_on_storage(const hetra_view *view) {
  return view->data == view->storage->data &&
         hetra_device_equal(view->device, view->storage->device);
}

static inline bool hetra_extent_is_inside(const hetra_extent *extent,
                                          const hetra_storage *storage) {
  return extent->begin >= storage->offset && extent->end <= storage->offset + storage->size;
}

HETRA_MUST_CHECK hetra_status hetra_view_check_any(const char *name, const hetra_view *view,
                                                   hetra_extent *extent);

// Nearly every view is dense and valid, with every size and address far from overflowing. A few
// instructions then settle it. It agrees with hetra_view_check_any, which handles every other view.
HETRA_INLINE bool hetra_view_check_plain(const hetra_view *view, hetra_extent *extent) {
  enum { BITS = 56 };
  int64_t size = hetra_element_size(view->dtype), count = 1;
  if (!size || (uint32_t)view->rank > HETRA_MAX_RANK) return false;
  for (int32_t i = view->rank - 1; i >= 0; i--) {
    if (view->shape[i] <= 0 || view->strides[i] != count ||
        !hetra_multiply(count, view->shape[i], &count))
      return false;
  }
  uint64_t places = (uintptr_t)view->data | (uint64_t)view->offset;
  if (!view->data || (places | (uint64_t)count) >> BITS || places & (uint64_t)(size - 1)) {
    return false;
  }
  *extent = (hetra_extent){count, size, view->offset, view->offset + count * size, true};
  return hetra_device_is_known(view->device) &&
         (!view->storage ||
          (hetra_view_is_on_storage(view) && hetra_extent_is_inside(extent, view->storage)));
}

// Refuses a view, calling it `name`, if any of its fields or any size made from them is out of
// range. A tensor's view must also stay inside its storage.
static inline HETRA_MUST_CHECK hetra_status hetra_view_check(const char *name,
                                                             const hetra_view *view,
                                                             hetra_extent *extent) {
  if (HETRA_LIKELY(view && hetra_view_check_plain(view, extent))) return HETRA_OK;
  return hetra_view_check_any(name, view, extent);
}

// The part of hetra_view_check that needs no memory or device: dtype, rank and shape.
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
