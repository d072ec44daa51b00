// The kernels for AVX2 with FMA and F16C.
//
// Decoding reads each weight once per token, so it runs at the speed of memory; a prompt's tokens
// share each load, and run at the speed of the arithmetic.
#include "kernels.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define UNROLLED _Pragma("GCC unroll 8")

#define LANES 8
#define TILE_ROWS 4
#define TILE_VECTORS 2
#define PREFETCH_BYTES 2048  // the processor's own prefetcher stops at each page

AVX2 SPECIALISED __m256 load_lanes(hetra_dtype dtype, const void *data, int64_t index) {
  if (dtype == HETRA_F32) return _mm256_loadu_ps((const float *)data + index);
  __m128i halves = _mm_loadu_si128((const __m128i_u *)((const uint16_t *)data + index));
  if (dtype == HETRA_F16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 SPECIALISED float sum_lanes(__m256 lanes) {
  __m128 four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
  __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

// The products of `rows` rows, from `row` on and `step` apart, with `count` vectors.
AVX2 SPECIALISED void multiply_tile(hetra_dtype dtype, const matrix *m, int64_t row, int64_t step,
                                    int64_t rows, const float *in, int64_t count, float *out) {
  const int64_t columns = m->columns, size = dtype == HETRA_F32 ? 4 : 2, line = 64 / size;
  const char *weights[TILE_ROWS];
  __m256 sums[TILE_ROWS][TILE_VECTORS];
  UNROLLED for (int64_t r = 0; r < rows; r++) {
    weights[r] = (const char *)m->data + (row + r * step) * columns * size;
    UNROLLED for (int64_t v = 0; v < count; v++) sums[r][v] = _mm256_setzero_ps();
  }
  int64_t c = 0;
  for (; c + line <= columns; c += line) {
    UNROLLED for (int64_t r = 0; r < rows; r++) {
      __builtin_prefetch(weights[r] + c * size + PREFETCH_BYTES);
    }
    UNROLLED for (int64_t i = 0; i < line; i += LANES) {
      UNROLLED for (int64_t r = 0; r < rows; r++) {
        __m256 weight = load_lanes(dtype, weights[r], c + i);
        UNROLLED for (int64_t v = 0; v < count; v++) {
          __m256 value = _mm256_loadu_ps(in + v * columns + c + i);
          sums[r][v] = _mm256_fmadd_ps(weight, value, sums[r][v]);
        }
      }
    }
  }
  UNROLLED for (int64_t r = 0; r < rows; r++) {
    UNROLLED for (int64_t v = 0; v < count; v++) {
      float sum = sum_lanes(sums[r][v]);
      for (int64_t i = c; i < columns; i++) {
        sum += load_element(dtype, weights[r], i) * in[v * columns + i];
      }
      out[v * m->rows + row + r * step] = sum;
    }
  }
}

AVX2 SPECIALISED void multiply_rows(hetra_dtype dtype, const matrix *m, int64_t row, int64_t step,
                                    int64_t rows, const float *in, int64_t count, float *out) {
  int64_t v = 0;
  for (; v + TILE_VECTORS <= count; v += TILE_VECTORS) {
    multiply_tile(dtype, m, row, step, rows, in + v * m->columns, TILE_VECTORS, out + v * m->rows);
  }
  for (; v < count; v++) {
    multiply_tile(dtype, m, row, step, rows, in + v * m->columns, 1, out + v * m->rows);
  }
}

AVX2 SPECIALISED void multiply_as(hetra_dtype dtype, const matrix *m, const float *in,
                                  int64_t count, float *out) {
  // A tile takes one row from each quarter of the matrix, so that memory sees four long streams.
  int64_t step = m->rows / TILE_ROWS;
  for (int64_t row = 0; row < step; row++) {
    multiply_rows(dtype, m, row, step, TILE_ROWS, in, count, out);
  }
  for (int64_t row = step * TILE_ROWS; row < m->rows; row++) {
    multiply_rows(dtype, m, row, 0, 1, in, count, out);
  }
}

AVX2 static void multiply(const matrix *m, const float *in, int64_t count, float *out) {
  switch (m->dtype) {
    case HETRA_BF16: multiply_as(HETRA_BF16, m, in, count, out); break;
    case HETRA_F16: multiply_as(HETRA_F16, m, in, count, out); break;
    default: multiply_as(HETRA_F32, m, in, count, out);
  }
}

// `width` registers' worth of columns, from `column` on.
AVX2 SPECIALISED void mix_columns(const matrix *m, int64_t column, int64_t width, const float *in,
                                  float *out) {
  __m256 sums[8];
  UNROLLED for (int64_t i = 0; i < width; i++) sums[i] = _mm256_setzero_ps();
  for (int64_t r = 0; r < m->rows; r++) {
    UNROLLED for (int64_t i = 0; i < width; i++) {
      __m256 values = load_lanes(HETRA_F32, m->data, r * m->columns + column + i * LANES);
      sums[i] = _mm256_fmadd_ps(_mm256_set1_ps(in[r]), values, sums[i]);
    }
  }
  UNROLLED for (int64_t i = 0; i < width; i++) _mm256_storeu_ps(out + column + i * LANES, sums[i]);
}

AVX2 static void mix_rows(const matrix *m, const float *in, float *out) {
  const int64_t wide = 8;
  int64_t c = 0;
  for (; c + wide * LANES <= m->columns; c += wide * LANES) mix_columns(m, c, wide, in, out);
  for (; c + LANES <= m->columns; c += LANES) mix_columns(m, c, 1, in, out);
  for (; c < m->columns; c++) {
    out[c] = 0;
    for (int64_t r = 0; r < m->rows; r++) {
      out[c] += in[r] * load_element(HETRA_F32, m->data, r * m->columns + c);
    }
  }
}

const kernels *kernels_avx2(void) {
  static const kernels table = {"avx2", multiply, mix_rows};
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned eax, ebx, ecx, edx;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &table : NULL;
}

#else

const kernels *kernels_avx2(void) { return NULL; }

#endif
