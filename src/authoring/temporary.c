#include "authoring/temporary.h"

#include "hetra/copy.h"
#include "hetra/guard.h"

hetra_status hetra_temporary_stream(const hetra_view *view, hetra_stream *stream,
                                    hetra_stream **own) {
  bool accompanies =
      stream && view->device.type == HETRA_DEVICE_CPU && stream->device.type != HETRA_DEVICE_CPU;
  *own = accompanies ? NULL : stream;
  return hetra_stream_resolve_on(view->device, own);
}

hetra_status hetra_temporary_copy(const hetra_view *input, const hetra_view *output,
                                  hetra_stream *stream) {
  hetra_stream *own;
  HETRA_TRY(hetra_temporary_stream(input, stream, &own));
  if (!stream || own == stream) return hetra_copy(input, output, own);
  // Events do not cross back ends, so the host keeps the order.
  HETRA_TRY(hetra_stream_synchronize(stream));
  HETRA_TRY(hetra_copy(input, output, own));
  return hetra_stream_synchronize(own);
}

// The allocator hands out blocks that only the current stream may use without waiting.
static hetra_status allocate_for(hetra_stream *stream, const hetra_view *like, hetra_dtype dtype,
                                 hetra_tensor **tensor) {
  hetra_stream *current;
  HETRA_TRY(hetra_current_stream(like->device, &current));
  HETRA_SCOPED_STREAM_GUARD(guard);
  if (stream != current) HETRA_TRY(hetra_stream_guard_enter(&guard, stream));
  return hetra_tensor_create(like->device, dtype, like->rank, like->shape, tensor);
}

hetra_status hetra_temporary_create(const hetra_view *view, hetra_dtype dtype, hetra_stream *stream,
                                    hetra_tensor **copy) {
  hetra_stream *own;
  hetra_tensor *created;
  HETRA_TRY(hetra_temporary_stream(view, stream, &own));
  HETRA_TRY(allocate_for(own, view, dtype, &created));
  hetra_status status = hetra_temporary_copy(view, hetra_tensor_view(created), stream);
  if (status == HETRA_OK) {
    *copy = created;
  } else {
    hetra_tensor_release(created);
  }
  return status;
}
