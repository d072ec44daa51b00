// Copies, casts and fills, for views with any strides. Each runs in stream order.
#ifndef HETRA_COPY_H
#define HETRA_COPY_H

#include "hetra/stream.h"
#include "hetra/view.h"

HETRA_BEGIN_DECLARATIONS

// Copies `input` into `output`, which has the same shape.
//
// If the dtypes differ, both must be among f32, f16, bf16, e4m3 and e5m2, and each value is rounded
// to nearest even. As in PyTorch, overflow gives infinity, except that e4m3 saturates at 448.
//
// One of the two may be on the CPU while the other is on another device; the stream is then that
// device's. They may also be on two devices of one back end; the stream is then either's, and NULL
// means the output's.
HETRA_CALL hetra_status hetra_copy(const hetra_view *input, const hetra_view *output,
                                   hetra_stream *stream);

// Sets every element to `value`, rounded as in a cast. An integer dtype refuses a value that it
// cannot hold exactly.
HETRA_CALL hetra_status hetra_fill(double value, const hetra_view *output, hetra_stream *stream);

HETRA_END_DECLARATIONS

#endif
