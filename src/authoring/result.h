// A tensor that a cache keeps, with what it takes to hand it out again on any stream.
#ifndef HETRA_AUTHORING_RESULT_H
#define HETRA_AUTHORING_RESULT_H

#include "hetra/event.h"
#include "tensor/tensor.h"

// All zeros is an absent tensor, which is always good.
typedef struct hetra_result {
  hetra_tensor *tensor;
  uint64_t stamp;
  hetra_event *computed;  // NULL if the work had finished
} hetra_result;

// Keeps a tensor that the work queued so far on `stream` computes. Either may be NULL.
HETRA_MUST_CHECK hetra_status hetra_result_keep(hetra_tensor *tensor, hetra_stream *stream,
                                                hetra_result *result);
void hetra_result_drop(hetra_result *result);

// False once it may have been written again, or the stream that was to compute it has failed.
bool hetra_result_is_good(const hetra_result *result);

// Orders `stream` after the computation, and keeps the memory for it.
HETRA_MUST_CHECK hetra_status hetra_result_use(const hetra_result *result, hetra_stream *stream);

#endif
