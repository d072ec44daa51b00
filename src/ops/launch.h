// The last step of every local operation.
#ifndef HETRA_OPS_LAUNCH_H
#define HETRA_OPS_LAUNCH_H

#include "tensor/operands.h"

// Queues the kernel, whose views are `operands`, unless the first of them is empty.
HETRA_MUST_CHECK hetra_status hetra_launch(const hetra_kernel *kernel,
                                           const hetra_operands *operands, hetra_stream *stream);

#endif
