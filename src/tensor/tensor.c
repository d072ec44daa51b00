#include "hetra/tensor.h"

#include "base/os/heap.h"
#include "memory/storage.h"
#include "tensor/view.h"

struct hetra_tensor {
  hetra_references references;
  hetra_view view;  // owns a reference to its storage
};

// Takes over the caller's reference to the view's storage, even if it fails.
static hetra_status adopt(const hetra_view *view, hetra_tensor **tensor) {
  hetra_tensor *created = HETRA_NEW(hetra_tensor);
  if (!created) {
    hetra_storage_release(view->storage);
    return HETRA_ERROR_OUT_OF_MEMORY;
  }
  *created = (hetra_tensor){1, *view};
  *tensor = created;
  return HETRA_OK;
}

static hetra_status create(hetra_status (*create_storage)(hetra_device, int64_t, hetra_storage **),
                           hetra_device device, hetra_view view, hetra_tensor **tensor) {
  int64_t count;
  HETRA_TRY(hetra_view_check_shape("the tensor", &view, &count));
  HETRA_TRY(create_storage(device, count * hetra_dtype_size(view.dtype), &view.storage));
  view.data = view.storage->data;
  view.offset = view.storage->offset;
  view.device = view.storage->device;
  return adopt(&view, tensor);
}

hetra_status hetra_tensor_create(hetra_device device, hetra_dtype dtype, int32_t rank,
                                 const int64_t *shape, hetra_tensor **tensor) {
  HETRA_REQUIRE(tensor);
  return create(hetra_storage_create, device, hetra_view_dense(NULL, dtype, rank, shape), tensor);
}

hetra_status hetra_tensor_create_pinned(hetra_device device, hetra_dtype dtype, int32_t rank,
                                        const int64_t *shape, hetra_tensor **tensor) {
  HETRA_REQUIRE(tensor);
  return create(hetra_storage_create_pinned, device, hetra_view_dense(NULL, dtype, rank, shape),
                tensor);
}

hetra_status hetra_tensor_from_view(const hetra_view *view, hetra_tensor **tensor) {
  HETRA_REQUIRE(tensor);
  hetra_extent extent;
  HETRA_TRY(hetra_view_check("view", view, &extent));
  if (!view->storage) {
    return HETRA_INVALID("view is of the caller's own memory, which a tensor cannot keep alive");
  }
  hetra_storage_retain(view->storage);
  return adopt(view, tensor);
}

hetra_tensor *hetra_tensor_retain(hetra_tensor *tensor) {
  if (tensor) hetra_reference_add(&tensor->references);
  return tensor;
}

void hetra_tensor_release(hetra_tensor *tensor) {
  if (!tensor || !hetra_reference_drop(&tensor->references)) return;
  hetra_storage_release(tensor->view.storage);
  hetra_heap_free(tensor);
}

const hetra_view *hetra_tensor_view(const hetra_tensor *tensor) {
  return tensor ? &tensor->view : NULL;
}

hetra_status hetra_view_record_stream(const hetra_view *view, hetra_stream *stream) {
  HETRA_REQUIRE(view);
  if (!view->storage) return HETRA_OK;
  if (!stream) HETRA_TRY(hetra_current_stream(view->storage->device, &stream));
  return hetra_storage_use(view->storage, stream);
}

static hetra_status query_stream(hetra_stream *stream, void *all_idle) {
  bool idle = true;
  HETRA_TRY(hetra_stream_query(stream, &idle));
  *(bool *)all_idle &= idle;
  return HETRA_OK;
}

hetra_status hetra_view_query(const hetra_view *view, bool *idle) {
  HETRA_REQUIRE(view);
  HETRA_REQUIRE(idle);
  bool all_idle = true;
  if (view->storage) HETRA_TRY(hetra_storage_visit_streams(view->storage, query_stream, &all_idle));
  *idle = all_idle;
  return HETRA_OK;
}

static hetra_status synchronize_stream(hetra_stream *stream, void *unused) {
  (void)unused;
  return hetra_stream_synchronize(stream);
}

hetra_status hetra_view_synchronize(const hetra_view *view) {
  HETRA_REQUIRE(view);
  if (!view->storage) return HETRA_OK;
  return hetra_storage_visit_streams(view->storage, synchronize_stream, NULL);
}
