#include "bench/problem.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/reference.h"

#define EPS 1e-6F

// Rank r's input has the problem's seed plus r; the other data follow.
enum { RESIDUAL_SEED = HETRA_MAX_GROUP_SIZE, GAMMA_SEED, SEEDS_PER_DRAW };
enum { CACHE_LINE = 64, POISON = 0xff };  // all ones is a NaN in each dtype

static collective collective_of(const problem *self) { return self->bench->settings->collective; }

static int64_t count_of(const hetra_view *view) {
  return view->rank == 2 ? view->shape[0] * view->shape[1] : view->shape[0];
}

static size_t bytes_of(const hetra_view *view) {
  return (size_t)(count_of(view) * hetra_dtype_size(view->dtype));
}

// The kernel would promise the memory, and then kill some process to keep its word.
static hetra_status check_fit(size_t bytes, int32_t ranks) {
  double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
  if ((double)bytes * ranks <= installed) return HETRA_OK;
  return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY,
                    "this size needs %.1f GiB on each of %d ranks, and the machine has %.1f GiB",
                    (double)bytes / (1 << 30), ranks, installed / (1 << 30));
}

static hetra_status allocate_views(problem *self) {
  hetra_view *views[] = {
      &self->input, &self->output,   &self->residual_in,      &self->residual_out,
      &self->gamma, &self->expected, &self->expected_residual};
  enum { VIEW_COUNT = sizeof views / sizeof(hetra_view *) };
  size_t starts[VIEW_COUNT], total = 0;
  for (size_t i = 0; i < VIEW_COUNT; i++) {
    starts[i] = total;
    total += (bytes_of(views[i]) / CACHE_LINE + 1) * CACHE_LINE;
  }
  HETRA_TRY(check_fit(total, self->bench->size));
  self->memory = aligned_alloc(CACHE_LINE, total);
  if (!self->memory) {
    return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "cannot allocate %zu bytes", total);
  }
  for (size_t i = 0; i < VIEW_COUNT; i++) views[i]->data = (char *)self->memory + starts[i];
  return HETRA_OK;
}

// The rows of `whole` that come from `rank` in an all-gather.
static hetra_view part_of(const problem *self, const hetra_view *whole, int32_t rank) {
  hetra_view part = self->input;
  part.data = (char *)whole->data + (size_t)rank * bytes_of(&part);
  return part;
}

hetra_status problem_create(const bench *owner, hetra_dtype dtype, int64_t tokens, int64_t hidden,
                            problem *self) {
  *self = (problem){.bench = owner, .dtype = dtype, .tokens = tokens, .hidden = hidden};
  bool fused = collective_of(self) == FUSED, gathers = collective_of(self) == ALL_GATHER;
  self->input = hetra_view_2d(NULL, dtype, tokens, hidden);
  self->output = self->expected =
      hetra_view_2d(NULL, dtype, gathers ? tokens * owner->size : tokens, hidden);
  self->residual_in = self->residual_out = self->expected_residual =
      hetra_view_2d(NULL, dtype, fused ? tokens : 0, hidden);
  self->gamma = hetra_view_1d(NULL, dtype, fused ? hidden : 0);
  HETRA_TRY(allocate_views(self));
  if (gathers) self->own_part = part_of(self, &self->output, owner->rank);
  return HETRA_OK;
}

void problem_destroy(problem *self) { free(self->memory); }

static void fill(const problem *self, const hetra_view *view, int32_t which) {
  reference_random(self->dtype, self->seed + (uint64_t)which, count_of(view), view->data);
}

void problem_draw(problem *self) {
  int32_t ranks = self->bench->size;
  int64_t count = count_of(&self->input);
  self->seed += SEEDS_PER_DRAW;
  switch (collective_of(self)) {
    case ALL_REDUCE:
      reference_sum(self->dtype, self->seed, ranks, count, self->expected.data);
      break;
    case FUSED:
      fill(self, &self->residual_in, RESIDUAL_SEED);
      fill(self, &self->gamma, GAMMA_SEED);
      reference_sum(self->dtype, self->seed, ranks, count, self->expected_residual.data);
      reference_add_norm(self->dtype, self->tokens, self->hidden, self->residual_in.data,
                         self->gamma.data, EPS, self->expected_residual.data, self->expected.data);
      break;
    case BROADCAST: fill(self, &self->expected, self->bench->settings->root); break;
    case ALL_GATHER:
      for (int32_t rank = 0; rank < ranks; rank++) {
        hetra_view part = part_of(self, &self->expected, rank);
        fill(self, &part, rank);
      }
      break;
  }
}

// In place, the inputs lie where the outputs go.
static const hetra_view *input_of(const problem *self, variant how) {
  if (how != IN_PLACE) return &self->input;
  return collective_of(self) == ALL_GATHER ? &self->own_part : &self->output;
}

static const hetra_view *residual_of(const problem *self, variant how) {
  return how == IN_PLACE ? &self->residual_out : &self->residual_in;
}

void problem_reset(const problem *self, variant how) {
  memset(self->output.data, POISON, bytes_of(&self->output));
  memset(self->residual_out.data, POISON, bytes_of(&self->residual_out));
  fill(self, input_of(self, how), self->bench->rank);
  fill(self, residual_of(self, how), RESIDUAL_SEED);
  fill(self, &self->gamma, GAMMA_SEED);
}

static hetra_status reduce(const problem *self, variant how) {
  hetra_workspace *workspace = self->bench->workspace;
  hetra_norm norm = {
      .struct_size = sizeof norm,
      .residual_in = residual_of(self, how),
      .gamma = &self->gamma,
      .residual_out = &self->residual_out,
      .norm_out = &self->output,
      .eps = EPS,
  };
  hetra_fusion fusion = {
      .struct_size = sizeof fusion,
      .input = input_of(self, how),
      .output = &self->output,
      .norm = &norm,
      .algorithm = self->bench->settings->algorithm,
  };
  if (collective_of(self) == FUSED && how != UNFUSED) {
    return hetra_all_reduce_pattern(workspace, HETRA_PATTERN_RESIDUAL_RMS_NORM, &fusion, NULL);
  }
  HETRA_TRY(hetra_all_reduce_pattern(workspace, HETRA_PATTERN_ALL_REDUCE, &fusion, NULL));
  // The norm replaces the sum, so that two calls touch no more memory than one.
  return how == UNFUSED ? hetra_add_rms_norm(&self->output, &norm, NULL) : HETRA_OK;
}

hetra_status problem_call(const problem *self, variant how) {
  hetra_group *group = self->bench->group;
  switch (collective_of(self)) {
    case BROADCAST: return hetra_broadcast(group, &self->output, self->bench->settings->root, NULL);
    case ALL_GATHER: return hetra_all_gather(group, input_of(self, how), &self->output, NULL);
    default: return reduce(self, how);
  }
}

static int64_t count_differences(const hetra_view *actual, const hetra_view *expected) {
  const char *a = actual->data, *b = expected->data;
  size_t bytes = bytes_of(actual), step = (size_t)hetra_dtype_size(actual->dtype);
  if (memcmp(a, b, bytes) == 0) return 0;
  int64_t count = 0;
  for (size_t at = 0; at < bytes; at += step) count += memcmp(a + at, b + at, step) != 0;
  return count;
}

int64_t problem_count_wrong(const problem *self) {
  return count_differences(&self->output, &self->expected) +
         count_differences(&self->residual_out, &self->expected_residual);
}
