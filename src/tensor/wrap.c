// Tensors around someone else's memory.
#include "tensor/tensor.h"
#include "tensor/view.h"

hetra_status hetra_tensor_wrap_named(const char *name, const hetra_view *view, uint32_t flags,
                                     void (*deleter)(void *), void *context,
                                     hetra_tensor **tensor) {
  hetra_extent extent;
  HETRA_TRY(hetra_view_check(name, view, &extent));
  if (view->storage) {
    return HETRA_INVALID("%s is of a tensor already; use hetra_tensor_from_view", name);
  }
  hetra_view inside = *view;
  int64_t size = extent.end - extent.begin, start = 0;
  if (extent.count == 0) {
    inside.offset = 0;
  } else if (hetra_device_is_host_accessible(view->device)) {
    // Storage begins at its lowest byte, which a negative stride puts before the first element.
    inside.data = (char *)view->data + extent.begin;
    inside.offset -= extent.begin;
  } else if (extent.begin < 0) {
    return HETRA_INVALID("%s begins at byte %" PRId64 " of its buffer", name, extent.begin);
  } else {
    start = extent.begin;
  }
  HETRA_TRY(hetra_storage_wrap(view->device, inside.data, size, NULL, NULL, &inside.storage));
  inside.storage->offset = start;
  inside.storage->read_only = flags & HETRA_TENSOR_READ_ONLY;
  inside.storage->is_shared = flags & HETRA_TENSOR_SHARED;
  hetra_status status = hetra_tensor_from_view(&inside, tensor);
  // Only now, since a failure must leave the memory with the caller.
  if (status == HETRA_OK) {
    inside.storage->deleter = deleter;
    inside.storage->deleter_context = context;
  }
  hetra_storage_release(inside.storage);
  return status;
}

hetra_status hetra_tensor_wrap(const hetra_view *view, uint32_t flags,
                               void (*deleter)(void *context), void *context,
                               hetra_tensor **tensor) {
  HETRA_REQUIRE(tensor);
  if (flags & ~(uint32_t)(HETRA_TENSOR_READ_ONLY | HETRA_TENSOR_SHARED)) {
    return HETRA_INVALID("hetra_tensor_wrap: flags 0x%x has unknown bits", flags);
  }
  return hetra_tensor_wrap_named("view", view, flags, deleter, context, tensor);
}

bool hetra_view_is_read_only(const hetra_view *view) {
  return view && view->storage && view->storage->read_only;
}
