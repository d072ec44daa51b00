// The fused pipeline for one row, over the primitives of block.h: sum the sources, add the
// residual, and then normalise and quantise while the row is still in the nearest cache.
#ifndef HETRA_CPU_KERNELS_ROW_H
#define HETRA_CPU_KERNELS_ROW_H

#include "base/util/float_mode.h"
#include "cpu/kernels/mixture.h"
#include "cpu/kernels/place.h"
#include "cpu/kernels/quantize.h"
#include "hetra/group.h"

// The stages that a row has. The commonest are passed as constants, and get loops with no branches.
typedef struct form {
  hetra_dtype dtype;
  int32_t sources;
  bool residual, norm;
  bool total, no_sum;
} form;

// A row's description, copied to locals so that the compiler knows that no store aliases it.
typedef struct pipeline {
  hetra_row row;
  hetra_strip first, second;
  uintptr_t write_prefetch, upcoming[2];
  bool non_temporal;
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
  // The total may take the residual's place, so that is read first.
  block sum = f.residual ? block_add(value, get(f.dtype, p->row.residual, at)) : value;
  if (f.total) put(f.dtype, p->row.total, at, value);
  if (!f.norm) {
    put_last(f.dtype, p->row.sum, at, sum, p->non_temporal);
    return squares;
  }
  value = f.no_sum ? block_round(f.dtype, sum) : put(f.dtype, p->row.sum, at, sum);
  return block_add(squares, block_multiply(value, value));
}

HETRA_INLINE block sum_directly(form f, const pipeline *p, int64_t length) {
  block squares = block_splat(0);
  FOR_DIRECT (at, length) {
    FOR_LINES (offset, f.dtype, at) {
      hetra_prefetch_to_write(p->write_prefetch + offset + HETRA_WRITE_PREFETCH_DISTANCE);
      // With a norm, the second pass prefetches instead, since it would leave memory idle.
      if (!f.norm) hetra_prefetch(p->upcoming[0] + offset);
    }
    squares = sum_block(f, p, at, squares);
    if (p->row.copy_next) {
      int64_t offset = at.first * size_of(f.dtype);
      copy_block(f.dtype, p->row.write_prefetch + offset, p->row.copy_next + offset);
    }
  }
  return squares;
}

// Copies the part of `copy_next` that sum_directly did not reach.
HETRA_INLINE void copy_next_tail(const hetra_row *row, int64_t done, int64_t bytes) {
  if (row->copy_next && done < bytes) {
    memmove(row->write_prefetch + done, row->copy_next + done, (size_t)(bytes - done));
  }
}

HETRA_INLINE block sum_row(form f, const pipeline *p, int64_t direct) {
  block squares;
  bool plain = !f.total && !f.no_sum;
  if (plain && f.sources == 2 && f.residual && f.norm) {
    squares = sum_directly((form){f.dtype, 2, true, true}, p, direct);
  } else if (plain && f.sources == 1 && f.residual && f.norm) {
    squares = sum_directly((form){f.dtype, 1, true, true}, p, direct);
  } else if (plain && f.sources == 2 && !f.residual && !f.norm) {
    squares = sum_directly((form){f.dtype, 2, false, false}, p, direct);
  } else {
    squares = sum_directly(f, p, direct);
  }
  FOR_TILED (at, direct, p->row.length) squares = sum_block(f, p, at, squares);
  copy_next_tail(&p->row, direct * size_of(f.dtype), p->row.length * size_of(f.dtype));
  return squares;
}

HETRA_INLINE void scale_block(hetra_dtype dtype, bool wide_gamma, const pipeline *p, place at,
                              block inverse, block bias) {
  tile spare;
  block gamma = wide_gamma
                    ? block_load_f32(dtype, readable(p->row.gamma, sizeof(float), at, &spare))
                    : get(dtype, p->row.gamma, at);
  block value = block_multiply(get(dtype, p->row.sum, at), inverse);
  value = block_multiply(value, block_add(bias, gamma));
  put_last(dtype, p->row.norm, at, value, p->non_temporal);
  if (p->row.second_output)
    put(dtype, (hetra_strip){p->row.second_output, size_of(dtype)}, at, value);
}

HETRA_INLINE void scale_row(hetra_dtype dtype, bool wide_gamma, const pipeline *p, int64_t direct,
                            float factor) {
  block inverse = block_splat(factor), bias = block_splat(p->row.weight_bias);
  FOR_DIRECT (at, direct) {
    FOR_LINES (offset, dtype, at) {
      hetra_prefetch(p->upcoming[0] + offset);
      hetra_prefetch(p->upcoming[1] + offset);
    }
    scale_block(dtype, wide_gamma, p, at, inverse, bias);
  }
  FOR_TILED (at, direct, p->row.length) scale_block(dtype, wide_gamma, p, at, inverse, bias);
}

// How many of the row's elements can be reached directly.
HETRA_INLINE int64_t direct_length(hetra_dtype dtype, const hetra_row *row) {
  bool packed = is_packed(row->residual, dtype) && is_packed(row->sum, dtype) &&
                is_packed(row->norm, dtype) && is_packed(row->gamma, row->gamma_dtype) &&
                is_packed(row->total, dtype);
  for (int32_t i = 0; i < row->source_count; i++) packed &= is_packed(row->sources[i], dtype);
  return packed ? row->length / BLOCK * BLOCK : 0;
}

// An absent hint points at memory that is wanted anyway, which is cheaper than a branch.
HETRA_INLINE uintptr_t hint_of(const hetra_row *row, const char *hint) {
  return (uintptr_t)(hint ? hint : row->sum.data);
}

HETRA_INLINE pipeline pipeline_of(const hetra_row *row) {
  return (pipeline){*row,
                    row->sources[0],
                    row->sources[row->source_count > 1],
                    hint_of(row, row->write_prefetch),
                    {hint_of(row, row->upcoming[0]), hint_of(row, row->upcoming[1])},
                    row->non_temporal && is_line_aligned(row->norm.data ? row->norm : row->sum)};
}

HETRA_INLINE float sum_pass_in(hetra_dtype dtype, const hetra_row *row) {
  const pipeline p = pipeline_of(row);
  form f = {dtype,           row->source_count, row->residual.data, row->norm.data || row->quant,
            row->total.data, !row->sum.data};
  block squares = sum_row(f, &p, direct_length(dtype, row));
  if (!f.norm) return 0;
  return 1.0F / __builtin_sqrtf(block_fold(dtype, squares) / (float)row->length + row->eps);
}

// Returns the inverse of the root mean square, if there is a norm.
static HETRA_NOINLINE float sum_pass(const hetra_row *row) {
  FOR_DTYPE(dtype, row->dtype, return sum_pass_in(dtype, row));
}

HETRA_INLINE void norm_pass_in(hetra_dtype dtype, const hetra_row *row, float inverse) {
  const pipeline p = pipeline_of(row);
  if (dtype == HETRA_F32 || row->gamma_dtype == dtype) {
    scale_row(dtype, false, &p, direct_length(dtype, row), inverse);
  } else {
    scale_row(dtype, true, &p, direct_length(dtype, row), inverse);
  }
}

static HETRA_NOINLINE void norm_pass(const hetra_row *row, float inverse) {
  FOR_DTYPE(dtype, row->dtype, norm_pass_in(dtype, row, inverse));
}

// A norm with no output buffer, which is made a window at a time as the quantiser asks for it.
typedef struct unwritten_norm {
  window window;
  const hetra_row *row;
  float inverse;
} unwritten_norm;

static void make_norm(window *self) {
  const unwritten_norm *norm = (const unwritten_norm *)self;
  hetra_row part = *norm->row;
  hetra_strip sources[HETRA_MAX_GROUP_SIZE];
  part.length = self->end - self->first;
  part.norm = (hetra_strip){self->bytes, size_of(part.dtype)};
  part.gamma = hetra_strip_from(part.gamma, self->first);
  for (size_t i = 0; i < HETRA_COUNT_OF(part.upcoming); i++) {
    if (part.upcoming[i]) part.upcoming[i] += self->first * size_of(part.dtype);
  }
  if (part.sum.data) {
    part.sum = hetra_strip_from(part.sum, self->first);
  } else {
    for (int32_t i = 0; i < part.source_count; i++) {
      sources[i] = hetra_strip_from(part.sources[i], self->first);
    }
    part.sources = sources;
    part.residual = hetra_strip_from(part.residual, self->first);
    part.sum = part.norm;
    sum_pass(&part);
  }
  norm_pass(&part, norm->inverse);
}

static HETRA_NOINLINE void quantize_unwritten_norm(const hetra_row *given) {
  hetra_row row = *given;
  unwritten_norm norm;
  window_open(&norm.window, row.dtype, row.length, (hetra_strip){0});
  if (!row.sum.data && row.length <= norm.window.capacity) {
    row.sum = (hetra_strip){norm.window.bytes, size_of(row.dtype)};
  }
  // With no sum the sources are read again, so the total, which may replace one, comes last.
  if (!row.sum.data) row.total.data = NULL;
  norm.row = &row;
  norm.inverse = sum_pass(&row);
  norm.window.fill = make_norm;
  quantize(&norm.window, row.quant);
  if (!row.sum.data && given->total.data) {
    sum_pass(&(hetra_row){.dtype = row.dtype,
                          .length = row.length,
                          .sources = row.sources,
                          .source_count = row.source_count,
                          .sum = given->total});
  }
}

static HETRA_NOINLINE void run_row(const hetra_row *row) {
  if (row->mixture) {
    mix(row);
  } else if (row->quant && !row->gamma.data) {
    quantize_strip(row->dtype, row->length, row->sources[0], row->quant);
  } else if (row->quant && !row->norm.data) {
    quantize_unwritten_norm(row);
  } else {
    float inverse = sum_pass(row);
    if (row->norm.data) norm_pass(row, inverse);
    if (row->quant) quantize_strip(row->dtype, row->length, row->norm, row->quant);
  }
}

// memcpy, but following the hints. Moving any dtype as f32 leaves its bits alone.
static void copy_row(const hetra_row *row) {
  const pipeline p = pipeline_of(row);
  int64_t bytes = row->length * size_of(row->dtype), whole = bytes / (4 * BLOCK) * (4 * BLOCK);
  sum_directly((form){HETRA_F32, 1, false, false}, &p, whole / 4);
  memcpy(row->sum.data + whole, p.first.data + whole, (size_t)(bytes - whole));
  copy_next_tail(row, whole, bytes);
}

static void row_kernel(const hetra_row *row) {
  assert(row->mixture || row->source_count > 0);
  assert(!row->copy_next || (row->write_prefetch && row->sum.data));
  assert(!row->second_output || row->norm.data);
  assert(!row->norm.data || (row->sum.data && row->gamma.data));
  if (row->source_count > 1 || row->residual.data || row->norm.data || row->total.data ||
      row->quant || row->mixture) {
    WITH_IEEE_MODE(run_row(row));
  } else if ((row->write_prefetch || row->non_temporal) && direct_length(row->dtype, row)) {
    copy_row(row);
  } else {
    hetra_strip_copy(row->sum, row->sources[0], row->length, size_of(row->dtype));
    copy_next_tail(row, 0, row->length * size_of(row->dtype));
  }
}

#endif
