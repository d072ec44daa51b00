// The fused pipeline for one row, over the primitives of block.h: sum the sources, add the
// residual, and then normalise while the row is still in the nearest cache.
#ifndef HETRA_CPU_KERNELS_ROW_H
#define HETRA_CPU_KERNELS_ROW_H

#include "base/float_mode.h"
#include "cpu/kernels/place.h"

// The stages that a row has. The commonest are passed as constants, and get loops with no branches.
typedef struct form {
  hetra_dtype dtype;
  int32_t sources;
  bool residual, norm;
} form;

// A row's description, in locals that the stores cannot be thought to change.
typedef struct pipeline {
  hetra_row row;
  hetra_strip first, second;
  uintptr_t claim, upcoming;
} pipeline;

HETRA_INLINE block sum_block(form f, const pipeline *p, place at, block squares) {
  block value = get(f.dtype, p->first, at);
  if (f.sources > 1) {
    value = block_add(value, get(f.dtype, p->second, at));
    for (int32_t i = 2; i < f.sources; i++) {
      value = block_add(value, get(f.dtype, p->row.sources[i], at));
    }
    if (f.residual) value = block_round(f.dtype, value);
  }
  if (f.residual) value = block_add(value, get(f.dtype, p->row.residual, at));
  value = put(f.dtype, p->row.sum, at, value);
  return f.norm ? block_add(squares, block_multiply(value, value)) : squares;
}

HETRA_INLINE block sum_directly(form f, const pipeline *p, int64_t length) {
  block squares = block_splat(0);
  FOR_DIRECT (at, length) {
    FOR_LINES (offset, f.dtype, at) {
      hetra_prefetch_to_write(p->claim + offset + HETRA_CLAIM_DISTANCE);
      // With a norm this is left to the second pass, which would otherwise leave memory idle.
      if (!f.norm) hetra_prefetch(p->upcoming + offset);
    }
    squares = sum_block(f, p, at, squares);
  }
  return squares;
}

HETRA_INLINE block sum_row(form f, const pipeline *p, int64_t direct) {
  block squares;
  if (f.sources == 2 && f.residual && f.norm) {
    squares = sum_directly((form){f.dtype, 2, true, true}, p, direct);
  } else if (f.sources == 1 && f.residual && f.norm) {
    squares = sum_directly((form){f.dtype, 1, true, true}, p, direct);
  } else if (f.sources == 2 && !f.residual && !f.norm) {
    squares = sum_directly((form){f.dtype, 2, false, false}, p, direct);
  } else {
    squares = sum_directly(f, p, direct);
  }
  FOR_TILED (at, direct, p->row.length) squares = sum_block(f, p, at, squares);
  return squares;
}

HETRA_INLINE void scale_block(hetra_dtype dtype, bool wide_gamma, const pipeline *p, place at,
                              block inverse, block bias) {
  tile spare;
  block gamma = wide_gamma
                    ? block_load_f32(dtype, readable(p->row.gamma, sizeof(float), at, &spare))
                    : get(dtype, p->row.gamma, at);
  block value = block_multiply(get(dtype, p->row.sum, at), inverse);
  put(dtype, p->row.norm, at, block_multiply(value, block_add(bias, gamma)));
}

HETRA_INLINE void scale_row(hetra_dtype dtype, bool wide_gamma, const pipeline *p, int64_t direct,
                            block squares) {
  float mean = block_fold(dtype, squares) / (float)p->row.length;
  block inverse = block_splat(1.0F / __builtin_sqrtf(mean + p->row.eps));
  block bias = block_splat(p->row.weight_bias);
  FOR_DIRECT (at, direct) {
    FOR_LINES (offset, dtype, at) hetra_prefetch(p->upcoming + offset);
    scale_block(dtype, wide_gamma, p, at, inverse, bias);
  }
  FOR_TILED (at, direct, p->row.length) scale_block(dtype, wide_gamma, p, at, inverse, bias);
}

// How many of the row's elements can be reached directly.
HETRA_INLINE int64_t direct_length(hetra_dtype dtype, const hetra_row *row) {
  bool packed = is_packed(row->residual, dtype) && is_packed(row->sum, dtype) &&
                is_packed(row->norm, dtype) && is_packed(row->gamma, row->gamma_dtype);
  for (int32_t i = 0; i < row->source_count; i++) packed &= is_packed(row->sources[i], dtype);
  return packed ? row->length / BLOCK * BLOCK : 0;
}

HETRA_INLINE pipeline pipeline_of(const hetra_row *row) {
  // An absent hint points at memory that is wanted anyway, which is cheaper than a branch.
  return (pipeline){*row, row->sources[0], row->sources[row->source_count > 1],
                    (uintptr_t)(row->claim ? row->claim : row->sum.data),
                    (uintptr_t)(row->upcoming ? row->upcoming : row->sum.data)};
}

HETRA_INLINE void run_row_in(hetra_dtype dtype, const hetra_row *row) {
  const pipeline p = pipeline_of(row);
  form f = {dtype, row->source_count, row->residual.data, row->norm.data};
  int64_t direct = direct_length(dtype, row);
  block squares = sum_row(f, &p, direct);
  if (!f.norm) return;
  if (dtype == HETRA_F32 || row->gamma_dtype == dtype) {
    scale_row(dtype, false, &p, direct, squares);
  } else {
    scale_row(dtype, true, &p, direct, squares);
  }
}

static HETRA_NOINLINE void run_row(const hetra_row *row) {
  FOR_DTYPE(dtype, row->dtype, run_row_in(dtype, row));
}

// memcpy, but following the hints. Moving any dtype as f32 leaves its bits alone.
static void copy_row(const hetra_row *row) {
  const pipeline p = pipeline_of(row);
  int64_t bytes = row->length * size_of(row->dtype), whole = bytes / (4 * BLOCK) * (4 * BLOCK);
  sum_directly((form){HETRA_F32, 1, false, false}, &p, whole / 4);
  memcpy(row->sum.data + whole, p.first.data + whole, (size_t)(bytes - whole));
}

static void row_kernel(const hetra_row *row) {
  if (row->source_count > 1 || row->residual.data || row->norm.data) {
    WITH_IEEE_MODE(run_row(row));
  } else if (row->claim && is_packed(row->sum, row->dtype)) {
    copy_row(row);
  } else {
    hetra_strip_copy(row->sum, row->sources[0], row->length, size_of(row->dtype));
  }
}

#endif
