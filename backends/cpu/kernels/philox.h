// Philox4x32-10 (Salmon et al., 2011), over the primitives of vector.h.
//
// Each of a counter's four words has a 64-bit lane to itself, whose upper half is ignored. A
// product is then already its own low word, and a round needs no shuffle.
#ifndef HETRA_CPU_KERNELS_PHILOX_H
#define HETRA_CPU_KERNELS_PHILOX_H

#define PHILOX_ROUNDS 10
#define COUNTERS (LANES / 2)  // in a vector
// Vectors in flight, to cover the multiplier's latency, as far as the registers allow.
#define TOGETHER (LANES == 16 ? 4 : 2)

#define EACH_TOGETHER _Pragma("GCC unroll 4") for (int64_t j = 0; j < TOGETHER; j++)

static_assert(HETRA_DRAW_GRAIN % (4 * COUNTERS * TOGETHER) == 0, "a grain is whole steps");

typedef struct counters {
  pairs word[4];
} counters;

HETRA_INLINE pairs splat_pair(uint64_t value) { return (pairs){0} + value; }

HETRA_INLINE counters philox_round(counters in, const pairs key[2]) {
  pairs first = multiply_low_words(in.word[0], splat_pair(0xd2511f53));
  pairs second = multiply_low_words(in.word[2], splat_pair(0xcd9e8d57));
  return (counters){{(second >> 32) ^ (in.word[1] ^ key[0]), second,
                     (first >> 32) ^ (in.word[3] ^ key[1]), first}};
}

// The even lanes' counters go to the first vector, and the odd lanes' to the second.
HETRA_INLINE void store_counters(char *to, counters in) {
  words front = even_words((words)in.word[0], (words)in.word[1]);
  words back = even_words((words)in.word[2], (words)in.word[3]);
  store_words(to, even_words(front, back));
  store_words(to + VECTOR_BYTES, odd_words(front, back));
}

// Unless the counter's first word `carries` into its second, much of the first three rounds is the
// same for every counter, and the compiler takes it out of the loop.
HETRA_INLINE void run_philox(bool carries, uint64_t key, uint64_t low, uint64_t high, char *to,
                             int64_t count) {
  pairs keys[PHILOX_ROUNDS][2], next = {0};
  for (uint64_t round = 0; round < PHILOX_ROUNDS; round++) {
    keys[round][0] = splat_pair(key + round * 0x9e3779b9);
    keys[round][1] = splat_pair((key >> 32) + round * 0xbb67ae85);
  }
  // In the order that store_counters undoes.
  for (uint64_t lane = 0; lane < COUNTERS; lane++)
    next[lane] = lane / 2 + lane % 2 * (COUNTERS / 2);
  next += low;
  for (char *end = to + 4 * count; to < end; to += 2 * VECTOR_BYTES * TOGETHER) {
    counters state[TOGETHER];
    EACH_TOGETHER {
      pairs second = carries ? next >> 32 : splat_pair(low >> 32);
      state[j] = (counters){{next, second, splat_pair(high), splat_pair(high >> 32)}};
      next += COUNTERS;
    }
#pragma GCC unroll 10
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
      EACH_TOGETHER state[j] = philox_round(state[j], keys[round]);
    }
    EACH_TOGETHER store_counters(to + 2 * VECTOR_BYTES * j, state[j]);
  }
}

static void philox(uint64_t key, uint64_t low, uint64_t high, char *to, int64_t count) {
  if ((low & UINT32_MAX) + (uint64_t)count / 4 > UINT32_MAX) {
    run_philox(true, key, low, high, to, count);
  } else {
    run_philox(false, key, low, high, to, count);
  }
}

#endif
