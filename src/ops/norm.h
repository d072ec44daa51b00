// The argument checks that the local norm and the fused all-reduce share.
#ifndef HETRA_OPS_NORM_H
#define HETRA_OPS_NORM_H

#include "hetra/norm.h"
#include "tensor/operands.h"

// The rules that need no memory, which graphs apply when compiling.
HETRA_MUST_CHECK hetra_status hetra_check_arithmetic(const hetra_view *input);
HETRA_MUST_CHECK hetra_status hetra_check_norm_shapes(const hetra_view *input,
                                                      const hetra_view *gamma, float eps,
                                                      float weight_bias);

// Begins `operands` with an input that arithmetic can be done on.
HETRA_MUST_CHECK hetra_status hetra_check_input(const hetra_view *input, hetra_operands *operands);

// Reads the caller's options into `norm`, and adds their views to that input.
HETRA_MUST_CHECK hetra_status hetra_check_norm(const hetra_norm *options, hetra_operands *operands,
                                               hetra_norm *norm);

#endif
