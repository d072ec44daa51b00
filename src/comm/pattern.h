// FlashInfer's patterns, as choices of a fused call's stages and outputs.
#ifndef HETRA_COMM_PATTERN_H
#define HETRA_COMM_PATTERN_H

#include "base/common.h"
#include "hetra/fusion.h"

// A copy of a call's arguments as a pattern leaves them. `fusion` points at the other members.
typedef struct hetra_preset {
  hetra_fusion fusion;
  hetra_norm norm;
  hetra_moe moe;
  hetra_quant quant;
} hetra_preset;

// Copies what the pattern uses of `given`, and refuses it if it lacks something.
HETRA_MUST_CHECK hetra_status hetra_pattern_apply(hetra_pattern pattern, const hetra_fusion *given,
                                                  hetra_preset *preset);

// The pattern that a call with a norm is most like. `moe` may be NULL and `format` 0.
hetra_pattern hetra_pattern_nearest(const hetra_moe *moe, hetra_quant_format format, bool norm_out);

#endif
