// The primitives of block.h and vector.h for NEON, as ARMv8.0 has it.
//
// Elements lie in the lanes in order. Widening bf16 is a zip with zeros and narrowing it an unzip,
// since every vector pipe of a Neoverse core can shuffle, and only half of them can shift.
#include <arm_neon.h>

#define LANES 4
#include "cpu/kernels/block.h"
#include "cpu/kernels/vector.h"

typedef struct block {
  float32x4_t v[8];
} block;

#define UNROLLED _Pragma("GCC unroll 8")
#define EACH_BELOW(count) UNROLLED for (int64_t i = 0; i < (count); i++)
#define EACH_VECTOR EACH_BELOW(8)
#define EACH_PAIR UNROLLED for (int64_t i = 0; i < 8; i += 2)

HETRA_INLINE words load_vector(const void *from, int64_t index) {
  return load_words((const char *)from + VECTOR_BYTES * index);
}

HETRA_INLINE void store_vector(void *to, int64_t index, words value) {
  store_words((char *)to + VECTOR_BYTES * index, value);
}

HETRA_INLINE uint16x8_t low_halves(const float32x4_t pair[2]) {
  return vuzp1q_u16((uint16x8_t)pair[0], (uint16x8_t)pair[1]);
}

HETRA_INLINE uint16x8_t high_halves(const float32x4_t pair[2]) {
  return vuzp2q_u16((uint16x8_t)pair[0], (uint16x8_t)pair[1]);
}

HETRA_INLINE void widen(hetra_dtype dtype, float32x4_t pair[2], uint16x8_t halves) {
  if (dtype == HETRA_F16) {
    pair[0] = vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
    pair[1] = vcvt_high_f32_f16((float16x8_t)halves);
  } else {
    pair[0] = (float32x4_t)vzip1q_u16(vdupq_n_u16(0), halves);
    pair[1] = (float32x4_t)vzip2q_u16(vdupq_n_u16(0), halves);
  }
}

HETRA_INLINE uint16x8_t narrow(hetra_dtype dtype, const float32x4_t pair[2]) {
  if (dtype == HETRA_F16) return (uint16x8_t)vcvt_high_f16_f32(vcvt_f16_f32(pair[0]), pair[1]);
  // An odd bf16 tips a tie over the half. A comparison that holds gives minus one.
  uint16x8_t kept = high_halves(pair), dropped = low_halves(pair) | (kept & 1);
  return kept - vcgtq_u16(dropped, vdupq_n_u16(0x8000));
}

HETRA_INLINE block block_splat(float value) {
  block out;
  EACH_VECTOR out.v[i] = vdupq_n_f32(value);
  return out;
}

HETRA_INLINE block block_add(block a, block b) {
  EACH_VECTOR a.v[i] += b.v[i];
  return a;
}

HETRA_INLINE block block_multiply(block a, block b) {
  EACH_VECTOR a.v[i] *= b.v[i];
  return a;
}

// Of each word in memory, only the bits in `mask`.
HETRA_INLINE block load_masked(hetra_dtype dtype, const void *from, uint32_t mask) {
  block out;
  if (dtype == HETRA_F32) {
    EACH_VECTOR out.v[i] = (float32x4_t)(load_vector(from, i) & mask);
  } else {
    EACH_PAIR widen(dtype, out.v + i, (uint16x8_t)(load_vector(from, i / 2) & mask));
  }
  return out;
}

HETRA_INLINE block block_load(hetra_dtype dtype, const void *from) {
  return load_masked(dtype, from, UINT32_MAX);
}

HETRA_INLINE block block_load_f32(hetra_dtype dtype, const void *from) {
  block out = block_load(HETRA_F32, from);
  if (dtype == HETRA_BF16) {
    float32x4_t nan = vdupq_n_f32(__builtin_nanf(""));
    EACH_VECTOR out.v[i] = vbslq_f32(vceqq_f32(out.v[i], out.v[i]), out.v[i], nan);
  }
  return out;
}

HETRA_INLINE block block_round(hetra_dtype dtype, block value) {
  if (dtype != HETRA_F32) {
    EACH_PAIR widen(dtype, value.v + i, narrow(dtype, value.v + i));
  }
  return value;
}

HETRA_INLINE block block_store(hetra_dtype dtype, void *to, block value) {
  if (dtype == HETRA_F32) {
    EACH_VECTOR store_vector(to, i, (words)value.v[i]);
  } else {
    EACH_PAIR {
      uint16x8_t halves = narrow(dtype, value.v + i);
      store_vector(to, i / 2, (words)halves);
      widen(dtype, value.v + i, halves);
    }
  }
  return value;
}

// Arm's cores notice a run of whole lines by themselves, and stop fetching them.
HETRA_INLINE void stream_line(void *to, const void *from) { memcpy(to, from, 64); }

HETRA_INLINE float block_fold(hetra_dtype dtype, block value) {
  (void)dtype;
  EACH_BELOW(4) value.v[i] += value.v[i + 4];
  float32x4_t four = (value.v[0] + value.v[2]) + (value.v[1] + value.v[3]);
  return vpadds_f32(vget_low_f32(four) + vget_high_f32(four));
}

HETRA_INLINE words load_bytes(const void *from) {
  uint32_t bytes;
  memcpy(&bytes, from, sizeof bytes);
  return vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(bytes))));
}

HETRA_INLINE words load_halves(const void *from) { return vmovl_u16((uint16x4_t)vld1_u8(from)); }

HETRA_INLINE floats load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }

HETRA_INLINE void store_bytes(void *to, words value) {
  uint32_t bytes = ((words)vqtbl1q_u8((uint8x16_t)value, (uint8x16_t)splat_word(0x0c080400)))[0];
  memcpy(to, &bytes, sizeof bytes);
}

HETRA_INLINE void store_halves(void *to, words value) { vst1_u8(to, (uint8x8_t)vmovn_u32(value)); }

HETRA_INLINE void store_f16(void *to, floats value) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32(value)); }

// NEON's own minimum and maximum treat NaNs and zeros otherwise.
HETRA_INLINE floats minimum(floats a, floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

HETRA_INLINE floats maximum(floats a, floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

HETRA_INLINE floats square_root(floats value) { return vsqrtq_f32(value); }

HETRA_INLINE pairs multiply_low_words(pairs a, pairs b) {
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
}

HETRA_INLINE words even_words(words a, words b) { return vuzp1q_u32(a, b); }

HETRA_INLINE words odd_words(words a, words b) { return vuzp2q_u32(a, b); }

HETRA_INLINE words zip_low(words a, words b) { return vzip1q_u32(a, b); }

HETRA_INLINE words zip_high(words a, words b) { return vzip2q_u32(a, b); }

#include "cpu/kernels/cast.h"

HETRA_INLINE block block_divide(block a, block b) {
  EACH_VECTOR a.v[i] /= b.v[i];
  return a;
}

HETRA_INLINE block block_halves(hetra_dtype dtype, float first, float second) {
  (void)dtype;
  block out;
  EACH_VECTOR out.v[i] = vdupq_n_f32(i < 4 ? first : second);
  return out;
}

HETRA_INLINE uint32_t magnitude_bits(hetra_dtype dtype) {
  return dtype == HETRA_F32 ? ~SIGN_BIT : 0x7fff7fff;
}

HETRA_INLINE block block_load_sizes(hetra_dtype dtype, const void *from) {
  return load_masked(dtype, from, magnitude_bits(dtype));
}

// The codes are not yet saturated.
HETRA_INLINE uint16x8_t eight_codes(eight_bits f, const float32x4_t sizes[2]) {
  float32x4_t sums[2];
  EACH_BELOW(2) {
    words binade = vmaxq_u32((words)sizes[i] & F32_INFINITY, power_of_two(128 - f.bias));
    sums[i] = vfmaq_f32(sizes[i], (floats)binade, (floats)binade_to_anchor(f));
  }
  return low_halves(sums) + (high_halves(sums) >> (uint16_t)(7 - f.mantissa));
}

typedef struct codes {
  uint8x16_t v[2];
} codes;

HETRA_INLINE codes block_encode(hetra_dtype dtype, hetra_dtype code, block sizes) {
  (void)dtype;
  eight_bits f = format_of(code);
  codes out;
  EACH_BELOW(2) {
    uint8x8_t first = vqmovn_u16(eight_codes(f, sizes.v + 4 * i));
    uint8x16_t both = vqmovn_high_u16(first, eight_codes(f, sizes.v + 4 * i + 2));
    out.v[i] = vminq_u8(both, vdupq_n_u8((uint8_t)f.top));
  }
  return out;
}

// The top halves of the `index`th eight elements.
HETRA_INLINE uint8x16_t top_halves(hetra_dtype dtype, const void *from, int64_t index) {
  if (dtype != HETRA_F32) return (uint8x16_t)load_vector(from, index);
  return (uint8x16_t)vuzp2q_u16((uint16x8_t)load_vector(from, 2 * index),
                                (uint16x8_t)load_vector(from, 2 * index + 1));
}

HETRA_INLINE void codes_store(hetra_dtype dtype, hetra_dtype code, void *to, codes value,
                              const void *from) {
  EACH_BELOW(2) {
    uint8x16_t tops = vuzp2q_u8(top_halves(dtype, from, 2 * i), top_halves(dtype, from, 2 * i + 1));
    value.v[i] = code == HETRA_E4M3 ? vbslq_u8(vdupq_n_u8(0x80), tops, value.v[i])
                                    : vbslq_u8(vdupq_n_u8(0x08), tops >> 4, value.v[i]);
  }
  if (code == HETRA_E4M3) {
    EACH_BELOW(2) store_vector(to, i, (words)value.v[i]);
  } else {
    uint8x16_t even = vuzp1q_u8(value.v[0], value.v[1]), odd = vuzp2q_u8(value.v[0], value.v[1]);
    vst1q_u8(to, vsliq_n_u8(even, odd, 4));
  }
}

HETRA_INLINE words larger(hetra_dtype dtype, words a, words b) {
  return dtype == HETRA_F32 ? (words)vmaxq_u32(a, b)
                            : (words)vmaxq_u16((uint16x8_t)a, (uint16x8_t)b);
}

// Of each two neighbours in `a`, and then in `b`.
HETRA_INLINE words larger_neighbours(hetra_dtype dtype, words a, words b) {
  return dtype == HETRA_F32 ? (words)vpmaxq_u32(a, b)
                            : (words)vpmaxq_u16((uint16x8_t)a, (uint16x8_t)b);
}

HETRA_INLINE words larger_of_two_vectors(hetra_dtype dtype, const char *from) {
  uint32_t mask = magnitude_bits(dtype);
  return larger(dtype, load_vector(from, 0) & mask, load_vector(from, 1) & mask);
}

HETRA_INLINE void largest_of_eight(hetra_dtype dtype, const char *from, int64_t size,
                                   uint32_t *largest) {
  const int64_t bytes = size * size_of(dtype), step = 2 * sizeof(words);
  words v[8];
  EACH_VECTOR v[i] = larger_of_two_vectors(dtype, from + i * bytes);
  for (int64_t at = step; at < bytes; at += step) {
    EACH_VECTOR v[i] = larger(dtype, v[i], larger_of_two_vectors(dtype, from + i * bytes + at));
  }
  EACH_BELOW(4) v[i] = larger_neighbours(dtype, v[2 * i], v[2 * i + 1]);
  EACH_BELOW(2) {
    words four = larger_neighbours(dtype, v[2 * i], v[2 * i + 1]);
    store_vector(largest, i, dtype == HETRA_F32 ? four : larger(dtype, four, four << 16) >> 16);
  }
}

#include "cpu/kernels/distributions.h"
#include "cpu/kernels/philox.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/row.h"

const hetra_isa hetra_isa_neon = HETRA_ISA_TABLE("neon");
