// As in UMAC's NH hash, each 64-bit word is mixed with a key for its place, and the products of the
// words' halves are added up. No word waits for another, so it runs at the vector units' full rate.
#include "kernel/checksum.h"

#define WORD_BYTES INT64_C(8)
#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

static uint64_t key_of(int64_t place) { return (uint64_t)(place + 1) * GOLDEN_RATIO; }

static uint64_t term_of(uint64_t word, int64_t place) {
  uint64_t keyed = word ^ key_of(place);
  return (keyed & UINT32_MAX) * (keyed >> 32);
}

#if defined(__x86_64__)
#include <immintrin.h>

typedef uint64_t four_words __attribute__((vector_size(32)));

// The terms of the first `count` words, which is a multiple of 8.
__attribute__((target("avx2"))) static uint64_t add_with_avx2(const char *words, int64_t count) {
  four_words keys[2] = {{key_of(0), key_of(1), key_of(2), key_of(3)},
                        {key_of(4), key_of(5), key_of(6), key_of(7)}};
  four_words sums[2] = {{0}};
  for (const char *end = words + count * WORD_BYTES; words < end;) {
#pragma GCC unroll 2
    for (int i = 0; i < 2; i++, words += sizeof(four_words)) {
      four_words keyed = (four_words)_mm256_loadu_si256((const __m256i_u *)words) ^ keys[i];
      sums[i] += (four_words)_mm256_mul_epu32((__m256i)keyed, (__m256i)(keyed >> 32));
      keys[i] += 8 * GOLDEN_RATIO;
    }
  }
  sums[0] += sums[1];
  return sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3];
}
#endif

uint32_t hetra_checksum(uint64_t seed, hetra_strip elements, int64_t count, int64_t element_size) {
  int64_t bytes = count * element_size, place = 0;
  int64_t dense_words = elements.step == element_size ? bytes / WORD_BYTES : 0;
  uint64_t sum = seed;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    place = dense_words / 8 * 8;
    sum += add_with_avx2(elements.data, place);
  }
#endif
  for (uint64_t word; place < dense_words; place++) {
    memcpy(&word, elements.data + place * WORD_BYTES, sizeof word);
    sum += term_of(word, place);
  }
  for (; place * WORD_BYTES < bytes; place++) {
    uint64_t word = 0;
    int64_t first = place * WORD_BYTES / element_size;
    hetra_strip_copy((hetra_strip){(char *)&word, element_size},
                     (hetra_strip){elements.data + first * elements.step, elements.step},
                     hetra_min(count - first, WORD_BYTES / element_size), element_size);
    sum += term_of(word, place);
  }
  return (uint32_t)((sum ^ sum >> 32) * GOLDEN_RATIO >> 32);
}
