// The fused all-reduce: sum over the ranks, add the residual, RMSNorm, in one pass.
//
// The sum is taken in f32 in rank order and rounded once to the input's dtype; hetra/norm.h
// describes the rest. A row's bits are the same on every rank, in every run and batch, with either
// algorithm and on every CPU instruction set. The rules of hetra/collectives.h apply.
#ifndef HETRA_FUSION_H
#define HETRA_FUSION_H

#include "hetra/norm.h"
#include "hetra/workspace.h"

HETRA_BEGIN_DECLARATIONS

typedef enum hetra_algorithm {
  HETRA_ALGORITHM_AUTO = 0,
  HETRA_ALGORITHM_ONE_SHOT = 1,  // every rank reads everyone's input
  HETRA_ALGORITHM_TWO_SHOT = 2,  // each rank sums a share, then they exchange the shares
} hetra_algorithm;

// A call is a pipeline, and each stage after the sum is chosen by its options being present.
typedef struct hetra_fusion {
  size_t struct_size;
  const hetra_view *input;   // [..., hidden] in f32, f16 or bf16: this rank's partial sums
  const hetra_view *output;  // gets the sum if there is no norm; otherwise ignored
  const hetra_norm *norm;    // may be NULL
  hetra_algorithm algorithm;
} hetra_fusion;

HETRA_CALL hetra_status hetra_all_reduce_fused(hetra_workspace *workspace,
                                               const hetra_fusion *fusion, hetra_stream *stream);

// Presets, numbered as FlashInfer's AllReduceFusionPattern is.
typedef enum hetra_pattern {
  HETRA_PATTERN_ALL_REDUCE = 0,         // writes output
  HETRA_PATTERN_RESIDUAL_RMS_NORM = 1,  // writes residual_out and norm_out
} hetra_pattern;

// As hetra_all_reduce_fused, with the pattern's stages alone: it ignores the arguments that the
// pattern does not use, and refuses a call that lacks one of its outputs.
HETRA_CALL hetra_status hetra_all_reduce_pattern(hetra_workspace *workspace, hetra_pattern pattern,
                                                 const hetra_fusion *fusion, hetra_stream *stream);

HETRA_END_DECLARATIONS

#endif
