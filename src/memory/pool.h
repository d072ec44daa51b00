// A pool: inactive blocks in bins by size, under a two-level bitmap that finds the best fit in a
// few instructions. A small pool has a bin for each size. A large one has 128 for each power of
// two, each sorted. Among blocks of one size the newest comes first, as the likeliest in cache.
#ifndef HETRA_MEMORY_POOL_H
#define HETRA_MEMORY_POOL_H

#include "memory/block.h"

#define HETRA_POOL_BINS 4096

// All zeros is empty.
typedef struct hetra_pool {
  uint64_t filled_words, filled_bins[HETRA_POOL_BINS / 64];
  hetra_block *bins[HETRA_POOL_BINS];
} hetra_pool;

HETRA_INLINE uint32_t hetra_highest_bit(uint64_t bits) {
  return 63 - (uint32_t)__builtin_clzll(bits);
}

HETRA_INLINE uint32_t hetra_lowest_bit(uint64_t bits) { return (uint32_t)__builtin_ctzll(bits); }

HETRA_INLINE uint32_t hetra_pool_bin(hetra_pool_kind kind, int64_t size) {
  if (kind == HETRA_SMALL_POOL) return (uint32_t)((uint64_t)size / HETRA_BLOCK_UNIT) - 1;
  uint32_t power = hetra_highest_bit((uint64_t)size);
  uint32_t bin = (power - 20) * 128 + ((uint32_t)(size >> (power - 7)) & 127);
  return bin < HETRA_POOL_BINS ? bin : HETRA_POOL_BINS - 1;
}

HETRA_INLINE void hetra_pool_insert(hetra_pool *pool, hetra_block *block) {
  assert(block->state == HETRA_BLOCK_INACTIVE &&
         block->offset + block->size <= block->segment->size);
  uint32_t bin = block->bin = hetra_pool_bin(block->kind, block->size);
  hetra_block *previous = NULL, *next = pool->bins[bin];
  for (; next && next->size < block->size; next = next->next) previous = next;
  block->previous = previous;
  block->next = next;
  *(previous ? &previous->next : &pool->bins[bin]) = block;
  if (next) next->previous = block;
  pool->filled_bins[bin / 64] |= UINT64_C(1) << (bin % 64);
  pool->filled_words |= UINT64_C(1) << (bin / 64);
}

HETRA_INLINE void hetra_pool_remove(hetra_pool *pool, hetra_block *block) {
  uint32_t bin = block->bin;
  assert((block->previous ? block->previous->next : pool->bins[bin]) == block);
  if (block->next) block->next->previous = block->previous;
  if (block->previous) {
    block->previous->next = block->next;
    return;
  }
  pool->bins[bin] = block->next;
  if (block->next) return;
  pool->filled_bins[bin / 64] &= ~(UINT64_C(1) << (bin % 64));
  if (!pool->filled_bins[bin / 64]) pool->filled_words &= ~(UINT64_C(1) << (bin / 64));
}

// The smallest block of at least `size` bytes, or NULL.
HETRA_INLINE hetra_block *hetra_pool_find(const hetra_pool *pool, hetra_pool_kind kind,
                                          int64_t size) {
  uint32_t bin = hetra_pool_bin(kind, size), word = bin / 64;
  for (hetra_block *block = pool->bins[bin]; block; block = block->next) {
    if (block->size >= size) return block;
  }
  uint64_t bins = pool->filled_bins[word] & (~UINT64_C(1) << (bin % 64));
  if (!bins) {
    uint64_t words = pool->filled_words & (~UINT64_C(1) << word);
    if (!words) return NULL;
    word = hetra_lowest_bit(words);
    bins = pool->filled_bins[word];
  }
  return pool->bins[word * 64 + hetra_lowest_bit(bins)];
}

// The size of the largest block, or 0.
static inline int64_t hetra_pool_largest(const hetra_pool *pool) {
  if (!pool->filled_words) return 0;
  uint32_t word = hetra_highest_bit(pool->filled_words);
  const hetra_block *block = pool->bins[word * 64 + hetra_highest_bit(pool->filled_bins[word])];
  while (block->next) block = block->next;
  return block->size;
}

#endif
