// The decoder's own arithmetic, all of it in f32. Hetra has no matmul: an engine brings its own.
#ifndef LLAMA_KERNELS_H
#define LLAMA_KERNELS_H

#include <hetra/hetra.h>
#include <string.h>

// Dense and row-major, in f32, f16 or bf16. Either size may be zero.
typedef struct matrix {
  void *data;
  hetra_dtype dtype;
  int64_t rows, columns;
} matrix;

typedef struct kernels {
  const char *name;
  // For each of `count` vectors, laid end to end: out[r] = the sum over c of m[r][c] * in[c].
  void (*multiply)(const matrix *m, const float *in, int64_t count, float *out);
  // For an f32 matrix: out[c] = the sum over r of in[r] * m[r][c].
  void (*mix_rows)(const matrix *m, const float *in, float *out);
} kernels;

// The fastest that the processor has, unless HETRA_ISA=scalar.
HETRA_MUST_CHECK hetra_status kernels_choose(const kernels **chosen);

// NULL if the processor lacks AVX2, FMA or F16C.
const kernels *kernels_avx2(void);

// So that a dtype or size that the caller holds constant is compiled into the loops.
#define SPECIALISED static inline __attribute__((always_inline))

SPECIALISED float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

SPECIALISED float load_element(hetra_dtype dtype, const void *data, int64_t index) {
  if (dtype == HETRA_F32) return ((const float *)data)[index];
  uint32_t half = ((const uint16_t *)data)[index];
  if (dtype == HETRA_BF16) return float_from_bits(half << 16);
  // f16's fields are moved into f32's, and a multiplication corrects the exponent's bias.
  uint32_t special = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;  // infinity or NaN
  return float_from_bits((half & 0x8000) << 16 | special | (half & 0x7fff) << 13) * 0x1p112F;
}

#endif
