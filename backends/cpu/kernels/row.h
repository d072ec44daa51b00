// The fused pipeline for one row, over the primitives of block.h: sum the sources, add the
// residual, and then normalise while the row is still in the nearest cache.
#ifndef HETRA_CPU_KERNELS_ROW_H
#define HETRA_CPU_KERNELS_ROW_H

#include "base/rows.h"
#include "cpu/kernels/float_mode.h"

// A place in a row. Where it is not `direct`, at a row's end or in a strided one, elements go
// through a tile padded with zeros, so that there is no second copy of the arithmetic.
typedef struct place {
  int64_t first, count;
  bool direct;
} place;

typedef struct tile {
  alignas(64) char bytes[BLOCK * sizeof(float)];
} tile;

HETRA_INLINE const void *readable(hetra_strip from, int64_t size, place at, tile *spare) {
  if (at.direct) return from.data + at.first * size;
  *spare = (tile){0};
  from.data += at.first * from.step;
  hetra_strip_copy((hetra_strip){spare->bytes, size}, from, at.count, size);
  return spare;
}

HETRA_INLINE block get(hetra_dtype dtype, hetra_strip from, place at) {
  tile spare;
  return block_load(dtype, readable(from, size_of(dtype), at, &spare));
}

HETRA_INLINE block put(hetra_dtype dtype, hetra_strip to, place at, block value) {
  int64_t size = size_of(dtype);
  if (at.direct) return block_store(dtype, to.data + at.first * size, value);
  tile spare;
  value = block_store(dtype, spare.bytes, value);
  to.data += at.first * to.step;
  hetra_strip_copy(to, (hetra_strip){spare.bytes, size}, at.count, size);
  return value;
}

// The row's description, in locals that the stores cannot be thought to change.
typedef struct pipeline {
  hetra_row row;
  hetra_strip first, second;
} pipeline;

HETRA_INLINE block sum_block(hetra_dtype dtype, const pipeline *p, place at) {
  block value = get(dtype, p->first, at);
  if (p->row.source_count > 1) {
    value = block_add(value, get(dtype, p->second, at));
    for (int32_t i = 2; i < p->row.source_count; i++) {
      value = block_add(value, get(dtype, p->row.sources[i], at));
    }
    if (p->row.residual.data) value = block_round(dtype, value);
  }
  if (p->row.residual.data) value = block_add(value, get(dtype, p->row.residual, at));
  return put(dtype, p->row.sum, at, value);
}

HETRA_INLINE block add_squares(block squares, block value) {
  return block_add(squares, block_multiply(value, value));
}

HETRA_INLINE void scale_block(hetra_dtype dtype, const pipeline *p, place at, block inverse,
                              block bias) {
  tile spare;
  block gamma = dtype == HETRA_F32 || p->row.gamma_dtype == dtype
                    ? get(dtype, p->row.gamma, at)
                    : block_load_f32(dtype, readable(p->row.gamma, sizeof(float), at, &spare));
  block value = block_multiply(get(dtype, p->row.sum, at), inverse);
  put(dtype, p->row.norm, at, block_multiply(value, block_add(bias, gamma)));
}

HETRA_INLINE bool is_packed(hetra_strip strip, hetra_dtype dtype) {
  return !strip.data || strip.step == size_of(dtype);
}

// How many of the row's elements can be reached directly.
HETRA_INLINE int64_t direct_length(hetra_dtype dtype, const hetra_row *row) {
  bool packed = is_packed(row->residual, dtype) && is_packed(row->sum, dtype) &&
                is_packed(row->norm, dtype) && is_packed(row->gamma, row->gamma_dtype);
  for (int32_t i = 0; i < row->source_count; i++) packed &= is_packed(row->sources[i], dtype);
  return packed ? row->length / BLOCK * BLOCK : 0;
}

#define FOR_DIRECT(at, end) for (place at = {0, BLOCK, true}; at.first < (end); at.first += BLOCK)
#define FOR_TILED(at, begin, end)                                                       \
  for (place at = {begin, 0, false}; (at.count = hetra_min(BLOCK, (end)-at.first)) > 0; \
       at.first += BLOCK)

HETRA_INLINE void run_row_in(hetra_dtype dtype, const hetra_row *row) {
  const pipeline p = {*row, row->sources[0], row->sources[row->source_count > 1]};
  int64_t length = row->length, direct = direct_length(dtype, row);
  if (!p.row.norm.data) {
    FOR_DIRECT(at, direct) sum_block(dtype, &p, at);
    FOR_TILED(at, direct, length) sum_block(dtype, &p, at);
    return;
  }
  block squares = block_splat(0);
  FOR_DIRECT(at, direct) squares = add_squares(squares, sum_block(dtype, &p, at));
  FOR_TILED(at, direct, length) squares = add_squares(squares, sum_block(dtype, &p, at));

  float mean = block_fold(dtype, squares) / (float)length;
  block inverse = block_splat(1.0F / __builtin_sqrtf(mean + p.row.eps));
  block bias = block_splat(p.row.weight_bias);
  FOR_DIRECT(at, direct) scale_block(dtype, &p, at, inverse, bias);
  FOR_TILED(at, direct, length) scale_block(dtype, &p, at, inverse, bias);
}

static __attribute__((noinline)) void run_row(const hetra_row *row) {
  switch (row->dtype) {
    case HETRA_F16: run_row_in(HETRA_F16, row); break;
    case HETRA_BF16: run_row_in(HETRA_BF16, row); break;
    default: run_row_in(HETRA_F32, row); break;
  }
}

static void row_kernel(const hetra_row *row) {
  if (row->source_count == 1 && !row->residual.data && !row->norm.data) {
    hetra_strip_copy(row->sum, row->sources[0], row->length, size_of(row->dtype));
  } else {
    WITH_IEEE_MODE(run_row(row));
  }
}

#endif
