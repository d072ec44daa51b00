// The calling thread's casts of tensors, for autocast.
#ifndef HETRA_AUTHORING_CAST_CACHE_H
#define HETRA_AUTHORING_CAST_CACHE_H

#include "tensor/tensor.h"

// A reference to a cast of a tensor's checked view, found or made, and ready for `stream`.
HETRA_MUST_CHECK hetra_status hetra_cast_cache_get(const hetra_view *view, hetra_dtype dtype,
                                                   hetra_stream *stream, hetra_tensor **cast);

void hetra_cast_cache_clear(void);

#endif
