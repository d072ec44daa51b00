// The memory that an asynchronous stream's queued work keeps alive, apart from the allocator's, and
// holding back a host that adds to it faster than the stream works.
#ifndef HETRA_RUNTIME_BACKLOG_H
#define HETRA_RUNTIME_BACKLOG_H

#include "base/util/throttle.h"
#include "hetra/stream.h"

#define HETRA_BACKLOG_BUFFERS 64

// Positions count the bytes that were ever charged to the stream. All zeros is empty. The figures
// only decide when to wait, so every access is relaxed.
typedef struct hetra_stream_backlog {
  _Atomic int64_t charged;
  _Atomic int64_t marked;   // by the newest checkpoint, which is a task in the stream
  _Atomic int64_t passed;   // by the newest that has run
  _Atomic int64_t largest;  // of the buffers
  hetra_throttle throttle;
  // The buffers charged lately, by a hash of the address, so that one in steady use counts once.
  struct {
    _Atomic uintptr_t address;
    _Atomic int64_t position;
  } buffers[HETRA_BACKLOG_BUFFERS];
} hetra_stream_backlog;

// Call it before queuing a task with an argument of `size` bytes on an asynchronous stream, with no
// lock held. It may block.
HETRA_MUST_CHECK hetra_status hetra_backlog_admit(hetra_stream *stream, size_t size);

#endif
