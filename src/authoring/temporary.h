// Copies of an operation's arguments, made in the order of the operation's stream.
#ifndef HETRA_AUTHORING_TEMPORARY_H
#define HETRA_AUTHORING_TEMPORARY_H

#include "tensor/tensor.h"

// The stream on which work for `view` is queued: `stream`, unless that is NULL or the view is a
// host argument of another device's operation, and then the current one of the view's device.
HETRA_MUST_CHECK hetra_status hetra_temporary_stream(const hetra_view *view, hetra_stream *stream,
                                                     hetra_stream **own);

// hetra_copy for two views on one device. It blocks if `stream` is another device's.
HETRA_MUST_CHECK hetra_status hetra_temporary_copy(const hetra_view *input,
                                                   const hetra_view *output, hetra_stream *stream);

// A dense copy of a checked view, in `dtype`.
HETRA_MUST_CHECK hetra_status hetra_temporary_create(const hetra_view *view, hetra_dtype dtype,
                                                     hetra_stream *stream, hetra_tensor **copy);

#endif
