#include "bench/reference.h"

#include <math.h>
#include <string.h>

enum { ACCUMULATORS = 32 };

static uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Drops the lowest bits, rounding to nearest even.
static uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// No value here is a NaN, or too large for f16.
static uint16_t narrow(hetra_dtype dtype, float value) {
  if (dtype == HETRA_BF16) return (uint16_t)round_off(bits_of(value), 16);
  float size = fabsf(value);
  uint32_t magnitude = size < 0x1p-14F ? (uint32_t)nearbyintf(size * 0x1p24F)
                                       : round_off(bits_of(size * 0x1p-112F), 13);
  return (uint16_t)((signbit(value) ? 0x8000U : 0) | magnitude);
}

static float widen(hetra_dtype dtype, uint16_t bits) {
  if (dtype == HETRA_BF16) return float_of((uint32_t)bits << 16);
  uint32_t magnitude = bits & 0x7fffU;
  float size =
      magnitude < 0x400 ? (float)magnitude * 0x1p-24F : float_of(magnitude << 13) * 0x1p112F;
  return bits & 0x8000 ? -size : size;
}

static float load(hetra_dtype dtype, const void *values, int64_t i) {
  if (dtype == HETRA_F32) return ((const float *)values)[i];
  return widen(dtype, ((const uint16_t *)values)[i]);
}

static void store(hetra_dtype dtype, void *values, int64_t i, float value) {
  if (dtype == HETRA_F32) {
    ((float *)values)[i] = value;
  } else {
    ((uint16_t *)values)[i] = narrow(dtype, value);
  }
}

// Mixed magnitudes make sums inexact, so that a wrong order or rounding shows.
static float random_value(hetra_dtype dtype, uint64_t seed, int64_t i) {
  uint64_t mixed = (seed * 0x9e3779b97f4a7c15 + (uint64_t)i + 1) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 29) * 0x94d049bb133111eb;
  uint32_t drawn = (uint32_t)(mixed >> 32);
  uint32_t exponent = 120 + (drawn >> 23 & 7);  // from 1/128 up to 2
  float value = float_of((drawn & 0x807fffff) | exponent << 23);
  return dtype == HETRA_F32 ? value : widen(dtype, narrow(dtype, value));
}

void reference_random(hetra_dtype dtype, uint64_t seed, int64_t count, void *values) {
  for (int64_t i = 0; i < count; i++) store(dtype, values, i, random_value(dtype, seed, i));
}

void reference_sum(hetra_dtype dtype, uint64_t first_seed, int32_t ranks, int64_t count,
                   void *sum) {
  for (int64_t i = 0; i < count; i++) {
    float total = random_value(dtype, first_seed, i);
    for (int32_t rank = 1; rank < ranks; rank++) {
      total += random_value(dtype, first_seed + (uint64_t)rank, i);
    }
    store(dtype, sum, i, total);
  }
}

void reference_add_norm(hetra_dtype dtype, int64_t tokens, int64_t hidden, const void *residual,
                        const void *gamma, float eps, void *sum, void *norm) {
  for (int64_t row = 0; row < tokens * hidden; row += hidden) {
    float squares[ACCUMULATORS] = {0};
    for (int64_t i = 0; i < hidden; i++) {
      store(dtype, sum, row + i, load(dtype, sum, row + i) + load(dtype, residual, row + i));
      float h = load(dtype, sum, row + i);
      squares[i % ACCUMULATORS] += h * h;
    }
    for (int half = ACCUMULATORS / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; i++) squares[i] += squares[i + half];
    }
    float inverse = 1.0F / sqrtf(squares[0] / (float)hidden + eps);
    for (int64_t i = 0; i < hidden; i++) {
      store(dtype, norm, row + i, load(dtype, sum, row + i) * inverse * load(dtype, gamma, i));
    }
  }
}
