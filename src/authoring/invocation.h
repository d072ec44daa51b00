// Calls of the user's functions, and keeping them for later.
#ifndef HETRA_AUTHORING_INVOCATION_H
#define HETRA_AUTHORING_INVOCATION_H

#include "hetra/autocast.h"
#include "tensor/tensor.h"

// Copies the caller's struct and checks it, its inputs and that there is room for the outputs.
HETRA_MUST_CHECK hetra_status hetra_invocation_read(const hetra_invocation *theirs,
                                                    hetra_tensor **outputs, hetra_invocation *ours);

// Sets `outputs` only on success.
HETRA_MUST_CHECK hetra_status hetra_invocation_run(const hetra_invocation *invocation,
                                                   hetra_tensor **outputs);

// An invocation that owns its inputs and options, and knows the thread's state when it was kept.
// It points into itself, so it stays where it is.
typedef struct hetra_kept_call {
  hetra_invocation invocation;
  hetra_device device;
  hetra_autocast_state autocast;
  void *options;
  hetra_tensor *tensors[HETRA_MAX_ARGUMENTS];
  const hetra_view *views[HETRA_MAX_ARGUMENTS];
} hetra_kept_call;

// Fills a zeroed `kept`, which must be dropped even if this fails.
HETRA_MUST_CHECK hetra_status hetra_kept_call_init(hetra_kept_call *kept,
                                                   const hetra_invocation *invocation);
void hetra_kept_call_drop(hetra_kept_call *kept);

// Whether `invocation`, made now by this thread, is the same call, writes aside.
bool hetra_kept_call_matches(const hetra_kept_call *kept, const hetra_invocation *invocation);

#endif
