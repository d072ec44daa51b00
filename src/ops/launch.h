// The last step of every local operation.
#ifndef HETRA_OPS_LAUNCH_H
#define HETRA_OPS_LAUNCH_H

#include "tensor/operands.h"

#include "base/trace/trace.h"

static inline bool hetra_has_kernel(const hetra_stream *stream, hetra_kernel_kind kind) {
  return stream->table->kernel_launch && (stream->table->kernels >> kind & 1);
}

HETRA_COLD HETRA_MUST_CHECK hetra_status hetra_traced_kernel(hetra_stream *stream,
                                                             const hetra_kernel *kernel);

// Calls the back end's kernel_launch, for a kernel that it has.
static inline HETRA_MUST_CHECK hetra_status hetra_queue_kernel(hetra_stream *stream,
                                                               const hetra_kernel *kernel) {
  if (hetra_tracing()) return hetra_traced_kernel(stream, kernel);
  return stream->table->kernel_launch(stream->native, kernel);
}

// Queues the kernel, whose views are `operands`, unless the first of them is empty. One that the
// back end lacks is staged through the host.
HETRA_MUST_CHECK hetra_status hetra_launch(const hetra_kernel *kernel,
                                           const hetra_operands *operands, hetra_stream *stream);

#endif
