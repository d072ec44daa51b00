// What makes a tensor's view the same as before: its memory, its layout and its version.
#include "tensor/tensor.h"
#include "tensor/view.h"

uint64_t hetra_view_version(const hetra_view *view) {
  if (!view || !view->storage) return 0;
  return atomic_load_explicit(&view->storage->version, memory_order_relaxed);
}

uint64_t hetra_view_stamp(const hetra_view *view) {
  return view && view->storage ? hetra_storage_stamp(view->storage) : 0;
}

void hetra_view_bump_version(const hetra_view *view) {
  if (view && view->storage) hetra_storage_bump_version(view->storage);
}

bool hetra_view_is_identical(const hetra_view *a, const hetra_view *b) {
  bool same = a->storage == b->storage && a->data == b->data && a->offset == b->offset &&
              a->dtype == b->dtype && hetra_view_same_shape(a, b);
  for (int32_t i = 0; same && i < a->rank; i++) {
    same = a->shape[i] == 1 || a->strides[i] == b->strides[i];
  }
  return same;
}
