// Checkpoints: keep what a function needs instead of what it made, and make that again later.
#ifndef HETRA_CHECKPOINT_H
#define HETRA_CHECKPOINT_H

#include "hetra/function.h"
#include "hetra/random.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_checkpoint hetra_checkpoint;

// Calls the function and gives a reference to each output. The checkpoint, of which the caller owns
// one reference, keeps the inputs, which must be views of tensors, but not the outputs. It also
// keeps the current device, the autocast state, and the state of these generators: the default ones
// of cpu:0, the current device and the inputs' devices, and any in `generators`.
//
// No other thread may use those generators during this call or a recomputation.
HETRA_CALL hetra_status hetra_checkpoint_create(const hetra_invocation *invocation,
                                                int32_t generator_count,
                                                hetra_generator *const *generators,
                                                hetra_tensor **outputs,
                                                hetra_checkpoint **checkpoint);

// Calls the function again in the kept state, so that it gives the same bits, and then restores the
// present state, even if it fails. It may be repeated, on any thread, and uses that thread's
// current streams. Fails with HETRA_ERROR_INVALID_STATE if an input has a new version.
HETRA_CALL hetra_status hetra_checkpoint_recompute(const hetra_checkpoint *checkpoint,
                                                   hetra_tensor **outputs);

// Retain and release accept NULL.
HETRA_API hetra_checkpoint *hetra_checkpoint_retain(hetra_checkpoint *checkpoint);
HETRA_API void hetra_checkpoint_release(hetra_checkpoint *checkpoint);

HETRA_END_DECLARATIONS

#endif
