// Fences: a stream that uses some memory and, once that is freed, the point that it must pass.
#ifndef HETRA_MEMORY_FENCE_H
#define HETRA_MEMORY_FENCE_H

#include "base/os/fork.h"
#include "runtime/stream.h"

// Only the program can end a capture or destroy a graph, so nothing waits for either.
#define HETRA_NOT_AWAITED UINT64_MAX

typedef struct hetra_fence {
  hetra_stream *stream;  // held
  void *event;           // without one, the fence is passed when the stream is seen idle
  uint64_t capture;      // if it is not 0, the fence is passed when that graph is gone instead
  struct hetra_block *block;
  uint64_t number;  // of the free that made it pending, or HETRA_NOT_AWAITED
  struct hetra_fence *next;
  // Only in the oldest pending fence of each stream.
  struct hetra_fence *next_stream, *newest;
} hetra_fence;

// The streams that have used some memory. All zeros is none.
typedef struct hetra_uses {
  hetra_object_lock lock;  // not needed by whoever frees the memory
  hetra_fence *first;
} hetra_uses;

// Does nothing if the stream is there already, with that capture. Forgets those that are spent.
HETRA_MUST_CHECK hetra_status hetra_uses_add(hetra_uses *uses, hetra_stream *stream,
                                             uint64_t capture);

// Places the fence after the work queued so far, and says whether there is any. Cannot fail.
bool hetra_fence_place(hetra_fence *fence);

// A stream that has failed passes its fences as it skips its work. Does not block.
bool hetra_fence_is_passed(const hetra_fence *fence);

// Destroys the fences linked by `next`. That can end a stream and its worker, so hold no lock.
void hetra_fences_destroy(hetra_fence *first);

// Pending fences, in a queue for each stream or graph, so that finding none passed costs a query a
// stream.
typedef struct hetra_pending {
  hetra_fence *streams;
  uint64_t frees;
} hetra_pending;

void hetra_pending_add(hetra_pending *pending, hetra_fence *fence);

// Takes out those that have been passed, linked by `next`.
hetra_fence *hetra_pending_take_passed(hetra_pending *pending);

// Whether any fence is left from the frees numbered up to `last`.
bool hetra_pending_reaches(const hetra_pending *pending, uint64_t last);

#endif
