#include "support/problem.h"

#include <math.h>

#include "support/reference.h"
#include "support/test.h"

const hetra_dtype arithmetic_dtypes[3] = {HETRA_F32, HETRA_F16, HETRA_BF16};
const hetra_algorithm forced_algorithms[2] = {HETRA_ALGORITHM_ONE_SHOT, HETRA_ALGORITHM_TWO_SHOT};

static float special_value(const recipe *from, generator *random) {
  uint32_t infinity = reference_encode(from->dtype, INFINITY);
  const float values[] = {INFINITY, NAN, reference_decode(from->dtype, infinity - 1), 0};
  return values[random_between(random, 0, COUNT_OF(values) - 1)];
}

static float draw(const recipe *from, int64_t index, generator *random) {
  float ordinary = random_float(random);
  switch (from->filling) {
    case SPECIAL:
      if (index / from->hidden % 2 || random_between(random, 0, from->hidden) > 1) break;
      return copysignf(special_value(from, random), ordinary);
    case TINY:
      return copysignf(reference_decode(from->dtype, (uint32_t)random_between(random, 0, 40)),
                       ordinary);
    case MINUS_ZEROS: return -0.0F;
    case EVERY_VALUE:
    case ORDINARY: break;
  }
  return reference_round(from->dtype, ordinary);
}

static float *floats(int64_t count) { return allocate((size_t)count, sizeof(float)); }

static void draw_values(problem *self, int32_t size, generator *random) {
  const recipe *from = &self->recipe;
  int64_t count = from->tokens * from->hidden;
  self->inputs = floats(size * count);
  self->residual = floats(count);
  self->gammas = floats(from->hidden);
  for (int64_t i = 0; i < count; i++) {
    for (int32_t rank = 0; rank < size; rank++) {
      self->inputs[rank * count + i] = draw(from, i, random);
    }
    if (from->filling == EVERY_VALUE) {
      self->inputs[i] = reference_decode(from->dtype, (uint16_t)i);
    }
    self->residual[i] = draw(from, i, random);
  }
  for (int64_t i = 0; i < from->hidden; i++) {
    self->gammas[i] = reference_round(self->gamma.view.dtype, random_float(random));
  }
}

static void solve(problem *self, int32_t size) {
  const recipe *from = &self->recipe;
  int64_t count = from->tokens * from->hidden;
  self->expected_sum = floats(count);
  self->expected_residual = floats(count);
  self->expected_norm = floats(count);
  reference_all_reduce(from->dtype, self->inputs, size, count, self->expected_sum);
  for (int64_t row = 0; row < count; row += from->hidden) {
    reference_add_rms_norm(from->dtype, from->hidden, self->expected_sum + row,
                           from->no_residual_in ? NULL : self->residual + row, self->gammas,
                           self->norm.eps, from->weight_bias, self->expected_residual + row,
                           self->expected_norm + row);
  }
}

static buffer matrix(const recipe *from, hetra_dtype dtype, int64_t rows, generator *random) {
  layout drawn = (layout)random_between(random, 0, LAYOUT_COUNT - 1);
  return buffer_create(dtype, rows, from->hidden,
                       from->layout == LAYOUT_COUNT ? drawn : from->layout);
}

static void create_buffers(problem *self, generator *random) {
  const recipe *from = &self->recipe;
  self->input = matrix(from, from->dtype, from->tokens, random);
  self->residual_in = matrix(from, from->dtype, from->tokens, random);
  self->gamma = matrix(from, from->f32_gamma ? HETRA_F32 : from->dtype, 1, random);
  FOR_EACH (spare, self->spare) *spare = matrix(from, from->dtype, from->tokens, random);
  buffer *outputs[][3] = {[SEPARATE] = {&self->spare[0], &self->spare[1], &self->spare[2]},
                          [IN_PLACE] = {&self->input, &self->residual_in, &self->input},
                          [CROSSED] = {&self->input, &self->input, &self->residual_in}};
  self->output = outputs[from->aliasing][0];
  self->residual_out = from->no_residual_out ? NULL : outputs[from->aliasing][1];
  self->norm_out = outputs[from->aliasing][2];
}

problem *problem_create(recipe from, int32_t rank, int32_t size) {
  trying("%s[%" PRId64 ", %" PRId64
         "] on rank %d of %d: algorithm %d, layout %d, filling %d, aliasing %d, variant %" PRIu64,
         hetra_dtype_name(from.dtype), from.tokens, from.hidden, rank, size, from.algorithm,
         from.layout, from.filling, from.aliasing, from.variant);
  problem *self = allocate(1, sizeof *self);
  self->recipe = from;
  generator common = seeded(from.variant), own = seeded(~(from.variant * 64 + (uint64_t)rank));
  create_buffers(self, &own);
  self->norm = (hetra_norm){.struct_size = sizeof self->norm,
                            .residual_in = from.no_residual_in ? NULL : &self->residual_in.view,
                            .gamma = &self->gamma.view,
                            .residual_out = self->residual_out ? &self->residual_out->view : NULL,
                            .norm_out = &self->norm_out->view,
                            .eps = from.zero_eps ? 0 : 1e-5F,
                            .weight_bias = from.weight_bias};
  self->fusion = (hetra_fusion){.struct_size = sizeof self->fusion,
                                .input = &self->input.view,
                                .output = &self->output->view,
                                .norm = &self->norm,
                                .algorithm = from.algorithm};
  draw_values(self, size, &common);
  solve(self, size);
  self->own_input = self->inputs + rank * from.tokens * from.hidden;
  buffer_write(&self->input, self->own_input);
  buffer_write(&self->residual_in, self->residual);
  buffer_write(&self->gamma, self->gammas);
  return self;
}

void problem_destroy(problem *self) {
  buffer_destroy(&self->input);
  buffer_destroy(&self->residual_in);
  buffer_destroy(&self->gamma);
  FOR_EACH (spare, self->spare) buffer_destroy(spare);
  float *arrays[] = {self->inputs,       self->residual,          self->gammas,
                     self->expected_sum, self->expected_residual, self->expected_norm};
  FOR_EACH (array, arrays) free(*array);
  free(self);
}

// `first` and `second` are the buffers that the call wrote, or NULL.
static void check_rest(const problem *self, const buffer *first, const buffer *second) {
  const buffer *buffers[] = {&self->input,    &self->residual_in, &self->gamma,
                             &self->spare[0], &self->spare[1],    &self->spare[2]};
  const float *before[COUNT_OF(buffers)] = {self->own_input, self->residual, self->gammas};
  for (size_t i = 0; i < COUNT_OF(buffers); i++) {
    if (buffers[i] == first || buffers[i] == second) continue;
    if (before[i]) {
      assert_buffer_holds("an input", buffers[i], before[i]);
    } else {
      assert_buffer_untouched(buffers[i]);
    }
  }
}

void problem_finish(problem *self, hetra_pattern pattern) {
  if (pattern == HETRA_PATTERN_ALL_REDUCE) {
    assert_buffer_holds("output", self->output, self->expected_sum);
    check_rest(self, self->output, NULL);
  } else {
    if (self->residual_out) {
      assert_buffer_holds("residual_out", self->residual_out, self->expected_residual);
    }
    assert_buffer_holds("norm_out", self->norm_out, self->expected_norm);
    check_rest(self, self->residual_out, self->norm_out);
  }
  problem_destroy(self);
}

void problem_abandon(problem *self) {
  check_rest(self, NULL, NULL);
  problem_destroy(self);
}
