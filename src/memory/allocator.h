// The caching allocator inside the core. block.h has the vocabulary.
//
// One lock covers an allocator. It is never held while waiting, calling the driver's allocate or
// free, or letting go of a stream, since each may wait for a host function that allocates.
#ifndef HETRA_MEMORY_ALLOCATOR_H
#define HETRA_MEMORY_ALLOCATOR_H

#include "base/util/throttle.h"
#include "hetra/memory.h"
#include "memory/pool.h"
#include "memory/tally.h"

typedef struct hetra_memory_lane {
  hetra_stream *stream;  // held
  hetra_allocator *allocator;
  struct hetra_memory_lane *next;
  int64_t segment_count;
  hetra_pool pools[HETRA_POOLS];
} hetra_memory_lane;

typedef enum hetra_action {
  HETRA_ACTION_ALLOC,
  HETRA_ACTION_FREE_REQUESTED,
  HETRA_ACTION_FREE_COMPLETED,
  HETRA_ACTION_SEGMENT_ALLOC,
  HETRA_ACTION_SEGMENT_FREE,
  HETRA_ACTION_OOM,
} hetra_action;

typedef struct hetra_memory_history_entry {
  hetra_action action;
  uint64_t address;  // for HETRA_ACTION_OOM, the device's free bytes
  uint64_t stream;
  int64_t size, time;
} hetra_memory_history_entry;

// A ring, which is off while it has no entries.
typedef struct hetra_memory_history {
  hetra_memory_history_entry *entries;
  int64_t capacity, count;
} hetra_memory_history;

struct hetra_allocator {
  alignas(HETRA_CACHE_LINE) hetra_lock lock;
  hetra_memory_lane *lanes;  // the one used last comes first
  hetra_block *spares;
  hetra_pending pending;
  hetra_memory_history history;
  hetra_peak_scope *scopes;
  int64_t max_split_size;  // INT64_MAX for none
  hetra_tallies tallies;

  hetra_memory_segment *newest;
  int64_t limit;
  int64_t promised;   // bytes being asked of the driver, which count against the limit
  int64_t leaving;    // segments being given back
  int64_t most_live;  // as the last miss saw it, since the program may reset the statistics' peak
  hetra_throttle throttle;
  uint64_t next_address;

  // Constant, and on a line of their own since they are read without the lock.
  alignas(HETRA_CACHE_LINE) const hetra_backend *table;
  hetra_device device;  // where the memory is: cpu:0 if it is pinned
  bool pinned;
  bool host_accessible;
  bool poisons;  // for AddressSanitizer
};

// Whether the lane's stream orders the reuse of its blocks, so that its queued work may still be
// using a free one. That is false if the host writes the memory without waiting for the stream.
// Pinned memory has lanes on asynchronous streams only for staging, which the host never touches.
static inline bool hetra_lane_is_ordered(const hetra_memory_lane *lane) {
  return !lane->stream->is_inline && (!lane->allocator->host_accessible || lane->allocator->pinned);
}

typedef struct hetra_request {
  int64_t requested, size;  // before and after rounding
  hetra_pool_kind kind;
  hetra_stream *stream;  // of the lane
} hetra_request;

// ---- directory.c

// NULL if nothing has asked for it yet. The pinned one has the index HETRA_PINNED_INDEX.
#define HETRA_PINNED_INDEX HETRA_MAX_DEVICES
hetra_allocator *hetra_allocator_find(hetra_device_type type, int32_t index);

// "cpu:0" or "pinned memory of cpu".
typedef struct hetra_allocator_label {
  char text[64];
} hetra_allocator_label;
hetra_allocator_label hetra_allocator_name(const hetra_allocator *allocator);

// ---- allocator.c

// Takes the lock and completes the frees whose fences have been passed. Give the result to unlock.
hetra_fence *hetra_allocator_lock(hetra_allocator *allocator);
void hetra_allocator_unlock(hetra_allocator *allocator, hetra_fence *passed);

// Locked. Allocates from the lane's cache; `block` becomes NULL if nothing there fits.
HETRA_MUST_CHECK hetra_status hetra_lane_allocate(hetra_memory_lane *lane,
                                                  const hetra_request *request,
                                                  hetra_block **block);

// ---- segment.c

// For a request that the cache could not serve.
HETRA_MUST_CHECK hetra_status hetra_allocate_slowly(hetra_allocator *allocator,
                                                    const hetra_request *request,
                                                    hetra_block **block);

// ---- statistics.c, locked

void hetra_statistics_read(const hetra_allocator *allocator, hetra_memory_statistics *statistics);

// After allocated or reserved bytes rise.
void hetra_peak_scopes_update(hetra_allocator *allocator);

// Sets the timeline's counters, after either changes.
HETRA_COLD void hetra_allocator_trace(const hetra_allocator *allocator);

// ---- snapshot.c, locked

void hetra_memory_history_add(hetra_memory_history *history, hetra_action action, uint64_t address,
                              int64_t size, const hetra_stream *stream);

#endif
