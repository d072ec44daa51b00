// The caching allocator behind every tensor, with PyTorch's size classes, statistics and snapshots.
//
// By itself it keeps reserved bytes within three times the peak of live bytes, or 64 MiB.
//
// Each device has one, and each back end has one more for pinned host memory. Any thread may make
// any of these calls, a stream's host functions included.
#ifndef HETRA_MEMORY_H
#define HETRA_MEMORY_H

#include "hetra/report.h"
#include "hetra/stream.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_allocator hetra_allocator;

// Borrowed; it lasts as long as the process. Does not start the device.
HETRA_CALL hetra_status hetra_device_allocator(hetra_device device, hetra_allocator **allocator);

// The allocator of pinned host memory that the devices of this back end can copy directly. Starts
// the device.
HETRA_CALL hetra_status hetra_pinned_allocator(hetra_device device, hetra_allocator **allocator);

// Bytes that the driver could still give. What Hetra has cached does not count as free.
HETRA_CALL hetra_status hetra_device_free_memory(hetra_device device, int64_t *bytes);

// ---- Raw memory

// `data` and `offset` mean what they do in a view. The memory is aligned to 512 bytes.
typedef struct hetra_allocation {
  void *data;      // the address itself if the host can use it, otherwise the device's handle
  int64_t offset;  // from `data`; 0 if the host can use the memory
  int64_t size;    // as requested
  struct hetra_block *block;
} hetra_allocation;

// Uninitialised memory for work on `stream`, which for pinned memory may be on any device. A size
// of 0 gives all zeros. Blocks only to wait for pending frees, when they pile up or memory is
// short. Out of memory, it returns HETRA_ERROR_OUT_OF_MEMORY with an account of where the memory
// is.
HETRA_CALL hetra_status hetra_allocate(hetra_allocator *allocator, int64_t size,
                                       hetra_stream *stream, hetra_allocation *allocation);

// Says that work on a further stream uses the memory.
HETRA_CALL hetra_status hetra_allocation_record_stream(const hetra_allocation *allocation,
                                                       hetra_stream *stream);

// Does not wait: work already queued on the allocation's streams still finds the memory intact.
// Zeroes the struct, and accepts NULL or a zeroed one.
HETRA_API void hetra_free(hetra_allocation *allocation);

// ---- The cache

// Waits for pending frees, then gives every wholly free segment back to the driver. A host function
// waits a second at most, since it may be holding them up itself, and then gets
// HETRA_ERROR_TIMEOUT.
HETRA_CALL hetra_status hetra_memory_empty_cache(hetra_allocator *allocator);

// Sets the process's hook, or with NULL removes it. A thread calls it every millisecond while it
// waits for pending frees, is held back by a stream or is in hetra_drain, and stops waiting if it
// returns true. A call that has begun may outlast the hook's removal.
HETRA_API void hetra_memory_set_interrupt(bool (*interrupt)(void *context), void *context);

#define HETRA_NO_MEMORY_LIMIT INT64_MAX

// The most that the allocator may reserve, in bytes or as a fraction of the device's total memory,
// where 1 is no limit. Lowering it takes nothing away.
HETRA_CALL hetra_status hetra_memory_set_limit(hetra_allocator *allocator, int64_t bytes);
HETRA_CALL hetra_status hetra_memory_set_fraction(hetra_allocator *allocator, double fraction);
HETRA_CALL hetra_status hetra_memory_get_fraction(hetra_allocator *allocator, double *fraction);

// Blocks of at least this size, which must be over 20 MiB, are "oversize": they are never split,
// and serve only requests within 20 MiB of their size. -1, the default, makes none so.
HETRA_CALL hetra_status hetra_memory_set_max_split_size(hetra_allocator *allocator, int64_t bytes);

// ---- Statistics

typedef struct hetra_memory_counter {
  int64_t current, peak;
  int64_t allocated, freed;  // the sums of all rises and of all falls
} hetra_memory_counter;

typedef struct hetra_memory_family {
  hetra_memory_counter all, small_pool, large_pool;
} hetra_memory_family;

// A field's path is its key in PyTorch, such as allocated_bytes.all.peak.
typedef struct hetra_memory_statistics {
  size_t struct_size;
  hetra_memory_family allocation, allocated_bytes;           // blocks not yet freed
  hetra_memory_family active, active_bytes;                  // and those that streams still use
  hetra_memory_family requested_bytes;                       // active_bytes before rounding
  hetra_memory_family segment, reserved_bytes;               // held from the driver
  hetra_memory_family inactive_split, inactive_split_bytes;  // free, in a partly active segment
  hetra_memory_counter oversize_allocations, oversize_segments;
  int64_t num_alloc_retries;     // requests that were refused a segment and tried to make room
  int64_t num_ooms;              // requests that failed
  int64_t num_oom_rejections;    // those of them that the limit refused, rather than the driver
  int64_t num_sync_all_streams;  // waits for pending frees
  int64_t num_device_alloc, num_device_free;
  int64_t max_split_size;

  // Beyond PyTorch's keys.
  int64_t limit;
  int64_t largest_free_block;
} hetra_memory_statistics;

// All of them at one instant.
HETRA_CALL hetra_status hetra_memory_get_statistics(hetra_allocator *allocator,
                                                    hetra_memory_statistics *statistics);

// One of them, by PyTorch's key. Fails with HETRA_ERROR_NOT_FOUND if there is no such key.
HETRA_CALL hetra_status hetra_memory_statistic(hetra_allocator *allocator, const char *key,
                                               int64_t *value);

// Calls `visit` with every key, in alphabetical order, and its value at one instant. The key lasts
// for that call.
HETRA_CALL hetra_status hetra_memory_each_statistic(hetra_allocator *allocator,
                                                    void (*visit)(void *context, const char *key,
                                                                  int64_t value),
                                                    void *context);

// Sets each `peak` to its `current`.
HETRA_CALL hetra_status hetra_memory_reset_peaks(hetra_allocator *allocator);

// Zeroes each `allocated` and `freed`, and the num_ counts.
HETRA_CALL hetra_status hetra_memory_reset_accumulated(hetra_allocator *allocator);

// A measurement of the allocator's peak over a stretch of the program. Scopes may nest or overlap;
// they disturb neither each other nor the statistics, and a reset does not disturb them.
typedef struct hetra_peak_scope hetra_peak_scope;

// How far allocated_bytes and reserved_bytes have risen, at most, above where they began.
typedef struct hetra_memory_peak {
  int64_t allocated_bytes, reserved_bytes;
} hetra_memory_peak;

HETRA_CALL hetra_status hetra_peak_scope_begin(hetra_allocator *allocator,
                                               hetra_peak_scope **scope);

// Destroys the scope. NULL gives zeros.
HETRA_API hetra_memory_peak hetra_peak_scope_end(hetra_peak_scope *scope);

// ---- Reports. The caller frees each with hetra_report_free.

// A table of the statistics for people to read, with a figure for fragmentation.
HETRA_CALL hetra_status hetra_memory_summary(hetra_allocator *allocator, char **text);

// Every segment and block, and any history, as JSON that torch.cuda._memory_viz understands: of all
// of a back end's devices, or of its pinned memory.
HETRA_CALL hetra_status hetra_memory_snapshot(hetra_device_type type, char **json);
HETRA_CALL hetra_status hetra_pinned_snapshot(hetra_device_type type, char **json);

// Forgets the history and keeps the newest `capacity` actions from now on; 0 turns it off.
HETRA_CALL hetra_status hetra_memory_record_history(hetra_allocator *allocator, int64_t capacity);

HETRA_END_DECLARATIONS

#endif
