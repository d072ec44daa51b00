// Storage: the memory behind tensors, which outlasts the queued work that uses it.
#ifndef HETRA_MEMORY_STORAGE_H
#define HETRA_MEMORY_STORAGE_H

#include "hetra/memory.h"
#include "hetra/view.h"
#include "memory/fence.h"

struct hetra_storage {
  hetra_references references;
  hetra_device device;
  void *data;
  int64_t offset, size;      // of its bytes from `data`; the offset is 0 if the host can use them
  _Atomic uint64_t version;  // counts writes; relaxed, as it orders nothing
  bool read_only;

  // Writers that bypass the version counter: an external owner, for ever, and DLPack consumers
  // while they hold it.
  bool is_shared;
  _Atomic uint64_t exports_begun, exports_ended;

  hetra_allocation allocation;  // for memory from the allocator, which tracks its streams

  // For memory that belongs to someone else: gives it back once no queued work uses it.
  void (*deleter)(void *context);
  void *deleter_context;
  hetra_uses uses;
};

// For work on the device's current stream.
HETRA_MUST_CHECK hetra_status hetra_storage_create(hetra_device device, int64_t size,
                                                   hetra_storage **storage);

// On cpu:0, in memory that is pinned for `device`.
HETRA_MUST_CHECK hetra_status hetra_storage_create_pinned(hetra_device device, int64_t size,
                                                          hetra_storage **storage);

// Storage for someone else's memory. If this fails, `deleter` is not called.
HETRA_MUST_CHECK hetra_status hetra_storage_wrap(hetra_device device, void *data, int64_t size,
                                                 void (*deleter)(void *), void *context,
                                                 hetra_storage **storage);

hetra_storage *hetra_storage_retain(hetra_storage *storage);
void hetra_storage_release(hetra_storage *storage);

// The memory will not be freed until `stream` has passed the point of the last release.
HETRA_MUST_CHECK hetra_status hetra_storage_use(hetra_storage *storage, hetra_stream *stream);

// Calls `visit`, which may block, for the stream that it was allocated for and those that have used
// it, until one call fails.
HETRA_MUST_CHECK hetra_status hetra_storage_visit_streams(
    hetra_storage *storage, hetra_status (*visit)(hetra_stream *, void *), void *context);

#endif
