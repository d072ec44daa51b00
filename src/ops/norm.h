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

// What a norm's operands must match. The input need not have memory.
typedef struct hetra_norm_rules {
  const hetra_view *input;     // its shape and dtype
  const hetra_view *residual;  // the same of the two residuals: `input`, or a shard of its rows
  bool quantised;              // so norm_out may be absent
} hetra_norm_rules;

// Reads the caller's options into `norm`, and adds their views to `operands`.
HETRA_MUST_CHECK hetra_status hetra_check_norm_of(const hetra_norm_rules *rules,
                                                  const hetra_norm *options,
                                                  hetra_operands *operands, hetra_norm *norm);

#endif
