// The primitives of block.h in portable C, as loops that a compiler can vectorise.
#include "cpu/kernels/block.h"

typedef struct block {
  float lane[BLOCK];
} block;

#define EACH_LANE for (int i = 0; i < BLOCK; i++)

HETRA_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HETRA_INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HETRA_INLINE float widen(hetra_dtype dtype, uint32_t half) {
  if (dtype == HETRA_BF16) return float_of(half << 16);
  uint32_t magnitude = half & 0x7fff, normal = (magnitude << 13) + ((127 - 15) << 23);
  uint32_t bits = magnitude >= 0x7c00  ? normal | 0x7f800000
                  : magnitude >= 0x400 ? normal
                                       : bits_of((float)(int32_t)magnitude * 0x1p-24F);
  return float_of(bits | (half & 0x8000) << 16);
}

HETRA_INLINE uint16_t narrow(hetra_dtype dtype, float value) {
  uint32_t bits = bits_of(value), magnitude = bits & 0x7fffffff;
  if (dtype == HETRA_BF16) return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  // Below f16's normal range, adding 0.5 makes the hardware round at f16's last place.
  uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  uint32_t half = magnitude > 0x7f800000           ? 0x7e00
                  : magnitude >= bits_of(0x1p16F)  ? 0x7c00
                  : magnitude >= bits_of(0x1p-14F) ? normal
                                                   : subnormal;
  return (uint16_t)(half | (bits >> 16 & 0x8000));
}

HETRA_INLINE block block_splat(float value) {
  block out;
  EACH_LANE out.lane[i] = value;
  return out;
}

HETRA_INLINE block block_add(block a, block b) {
  EACH_LANE a.lane[i] += b.lane[i];
  return a;
}

HETRA_INLINE block block_multiply(block a, block b) {
  EACH_LANE a.lane[i] *= b.lane[i];
  return a;
}

HETRA_INLINE block block_load(hetra_dtype dtype, const void *from) {
  block out;
  if (dtype == HETRA_F32) {
    memcpy(&out, from, sizeof out);
  } else {
    uint16_t halves[BLOCK];
    memcpy(halves, from, sizeof halves);
    EACH_LANE out.lane[i] = widen(dtype, halves[i]);
  }
  return out;
}

HETRA_INLINE block block_load_f32(hetra_dtype dtype, const void *from) {
  block out = block_load(HETRA_F32, from);
  if (dtype == HETRA_BF16) {
    EACH_LANE out.lane[i] = __builtin_isnan(out.lane[i]) ? __builtin_nanf("") : out.lane[i];
  }
  return out;
}

HETRA_INLINE block block_round(hetra_dtype dtype, block value) {
  if (dtype != HETRA_F32) {
    EACH_LANE value.lane[i] = widen(dtype, narrow(dtype, value.lane[i]));
  }
  return value;
}

HETRA_INLINE block block_store(hetra_dtype dtype, void *to, block value) {
  if (dtype == HETRA_F32) {
    memcpy(to, &value, sizeof value);
    return value;
  }
  uint16_t halves[BLOCK];
  EACH_LANE halves[i] = narrow(dtype, value.lane[i]);
  memcpy(to, halves, sizeof halves);
  return block_load(dtype, halves);
}

HETRA_INLINE float block_fold(hetra_dtype dtype, block value) {
  (void)dtype;
  for (int half = BLOCK / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) value.lane[i] += value.lane[i + half];
  }
  return value.lane[0];
}

#include "cpu/kernels/row.h"

const hetra_isa hetra_isa_scalar = {"scalar", row_kernel};
