// The argument checks that the local norm and the fused all-reduce share.
#ifndef HETRA_OPS_NORM_H
#define HETRA_OPS_NORM_H

#include "hetra/norm.h"
#include "tensor/operands.h"

// Begins `operands` with an input that arithmetic can be done on.
HETRA_MUST_CHECK hetra_status hetra_check_input(const hetra_view *input, hetra_operands *operands);

// Reads the caller's options into `norm`, and adds their views to that input.
HETRA_MUST_CHECK hetra_status hetra_check_norm(const hetra_norm *options, hetra_operands *operands,
                                               hetra_norm *norm);

#endif
