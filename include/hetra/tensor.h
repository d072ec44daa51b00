// Tensors: a view together with a share in the memory behind it.
//
// A tensor's shape never changes, and any thread may use it. It may be released while operations on
// it are still queued: its memory stays until they have run.
#ifndef HETRA_TENSOR_H
#define HETRA_TENSOR_H

#include "hetra/stream.h"
#include "hetra/view.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_tensor hetra_tensor;

// A dense, uninitialised tensor for use on the device's current stream. The caller owns one
// reference.
HETRA_CALL hetra_status hetra_tensor_create(hetra_device device, hetra_dtype dtype, int32_t rank,
                                            const int64_t *shape, hetra_tensor **tensor);

// Creates a tensor on cpu:0, in pinned memory: host memory that `device` can copy to and from
// directly, on any of its streams.
HETRA_CALL hetra_status hetra_tensor_create_pinned(hetra_device device, hetra_dtype dtype,
                                                   int32_t rank, const int64_t *shape,
                                                   hetra_tensor **tensor);

// A tensor that shares another's memory. `view` is a copy of that tensor's view with any dtype,
// shape, strides and offset that stay inside the memory.
HETRA_CALL hetra_status hetra_tensor_from_view(const hetra_view *view, hetra_tensor **tensor);

enum {
  HETRA_TENSOR_READ_ONLY = 1 << 0,  // operations refuse it as an output
  HETRA_TENSOR_SHARED = 1 << 1,  // others write it without bumping its version, so it has no stamp
};

// A tensor around the caller's memory. Once no tensor shares that memory and no queued work uses
// it, `deleter(context)` is called, once, on any thread. It may be NULL, and is not called if this
// fails. The tensor's view has the same elements, perhaps with another `data` and `offset`.
HETRA_CALL hetra_status hetra_tensor_wrap(const hetra_view *view, uint32_t flags,
                                          void (*deleter)(void *context), void *context,
                                          hetra_tensor **tensor);

// Retain and release accept NULL.
HETRA_API hetra_tensor *hetra_tensor_retain(hetra_tensor *tensor);
HETRA_API void hetra_tensor_release(hetra_tensor *tensor);

// Borrowed for the tensor's life. NULL gives NULL.
HETRA_API const hetra_view *hetra_tensor_view(const hetra_tensor *tensor);

// Says that the caller's own work on `stream` uses the view's memory, which must then outlast that
// work. Hetra's operations do this themselves. Does nothing for the caller's own memory.
HETRA_CALL hetra_status hetra_view_record_stream(const hetra_view *view, hetra_stream *stream);

// Whether every asynchronous stream that has used the view's memory is idle, and a wait until they
// are. Both report such a stream's failure. The caller's own memory is always idle.
HETRA_CALL hetra_status hetra_view_query(const hetra_view *view, bool *idle);
HETRA_CALL hetra_status hetra_view_synchronize(const hetra_view *view);

// Tensors that share memory share a version. It rises whenever an operation that writes there is
// queued. The caller's own memory has none, and gives 0.
HETRA_API uint64_t hetra_view_version(const hetra_view *view);

// What caches go by: a number that is the same only while the values are. It is 0 where Hetra
// cannot vouch for them: for the caller's own memory, for memory that is imported or
// HETRA_TENSOR_SHARED, and while a DLPack export of it lives.
HETRA_API uint64_t hetra_view_stamp(const hetra_view *view);

// For a write that Hetra did not make. Does nothing for the caller's own memory.
HETRA_API void hetra_view_bump_version(const hetra_view *view);

HETRA_API bool hetra_view_is_read_only(const hetra_view *view);

HETRA_END_DECLARATIONS

#endif
