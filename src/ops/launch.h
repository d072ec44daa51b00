// The last step of every local operation.
#ifndef HETRA_OPS_LAUNCH_H
#define HETRA_OPS_LAUNCH_H

#include "tensor/operands.h"

static inline bool hetra_has_kernel(const hetra_stream *stream, hetra_kernel_kind kind) {
  return stream->table->kernel_launch && (stream->table->kernels >> kind & 1);
}

// Queues the kernel, whose views are `operands`, unless the first of them is empty. One that the
// back end lacks is staged through the host.
HETRA_MUST_CHECK hetra_status hetra_launch(const hetra_kernel *kernel,
                                           const hetra_operands *operands, hetra_stream *stream);

#endif
