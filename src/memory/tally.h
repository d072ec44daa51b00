// The statistics as they are kept: only what cannot be worked out when someone reads them.
#ifndef HETRA_MEMORY_TALLY_H
#define HETRA_MEMORY_TALLY_H

#include "memory/block.h"

// One family of PyTorch's keys.
typedef struct hetra_tally {
  struct {
    int64_t current, peak, risen;
    int64_t at_reset;  // `current` when `risen` was zero, which gives the sum of the falls
  } pools[HETRA_POOLS];
  int64_t peak;
} hetra_tally;

typedef struct hetra_tallies {
  hetra_tally allocation, allocated_bytes, active, active_bytes, requested_bytes;
  hetra_tally inactive_split, inactive_split_bytes, segment, reserved_bytes;
  hetra_tally oversize_allocations, oversize_segments;
  struct {
    int64_t retries, ooms, rejections, syncs, device_allocations, device_frees;
  } counts;
} hetra_tallies;

HETRA_INLINE int64_t hetra_tally_current(const hetra_tally *tally) {
  return tally->pools[HETRA_SMALL_POOL].current + tally->pools[HETRA_LARGE_POOL].current;
}

HETRA_INLINE void hetra_tally_raise(hetra_tally *tally, hetra_pool_kind kind, int64_t amount) {
  int64_t current = tally->pools[kind].current += amount;
  // Unsigned: a long run of large requests can wrap this sum, and `freed` along with it.
  tally->pools[kind].risen = (int64_t)((uint64_t)tally->pools[kind].risen + (uint64_t)amount);
  if (HETRA_UNLIKELY(current > tally->pools[kind].peak)) tally->pools[kind].peak = current;
  current += tally->pools[!kind].current;
  if (HETRA_UNLIKELY(current > tally->peak)) tally->peak = current;
}

HETRA_INLINE void hetra_tally_lower(hetra_tally *tally, hetra_pool_kind kind, int64_t amount) {
  tally->pools[kind].current -= amount;
}

#endif
