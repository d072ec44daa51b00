#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/measure.h"
#include "commands.h"

// A machine's speed drifts, so the two arms alternate in short rounds. Rounds are set by time, and
// grow fewer when one call outlasts a round, so a slow machine takes little longer than a fast one.
enum { MOST_ROUNDS = 25, FEWEST_ROUNDS = 3, ROUND_MICROSECONDS = 3000, MOST_CALLS = 10000 };

typedef struct shape {
  int64_t tokens, hidden;
} shape;

static const shape default_shapes[] = {{1, 576}, {1, 4096}, {8, 4096}, {64, 4096}, {512, 4096}};

typedef struct outcome {
  double fused, unfused, speedup;  // medians over the rounds
  int64_t wrong;
} outcome;

static int compare_numbers(const void *first, const void *second) {
  double a = *(const double *)first, b = *(const double *)second;
  return (a > b) - (a < b);
}

static double median(double *values, int count) {
  qsort(values, (size_t)count, sizeof *values, compare_numbers);
  return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

// Doubles the calls until they fill a round, which also warms the caches.
static hetra_status calibrate(const problem *work, int64_t *calls, int *rounds) {
  double each = 0;
  for (*calls = 1;; *calls *= 2) {
    HETRA_TRY(measure_time(work, UNFUSED, *calls, &each));
    if (2 * each * (double)*calls > ROUND_MICROSECONDS || *calls > MOST_CALLS) break;
  }
  *rounds = (int)fmin(MOST_ROUNDS, fmax(FEWEST_ROUNDS, MOST_ROUNDS * ROUND_MICROSECONDS / each));
  return HETRA_OK;
}

static hetra_status measure(problem *work, outcome *result) {
  problem_draw(work);
  HETRA_TRY(measure_wrong(work, OUT_OF_PLACE, &result->wrong));
  HETRA_TRY(measure_wrong(work, UNFUSED, &result->wrong));

  int64_t calls = 0;
  int rounds = 0;
  HETRA_TRY(calibrate(work, &calls, &rounds));
  double fused[MOST_ROUNDS], unfused[MOST_ROUNDS], ratios[MOST_ROUNDS];
  for (int round = 0; round < rounds; round++) {
    bool fused_first = round % 2 == 0;
    if (fused_first) HETRA_TRY(measure_time(work, OUT_OF_PLACE, calls, &fused[round]));
    HETRA_TRY(measure_time(work, UNFUSED, calls, &unfused[round]));
    if (!fused_first) HETRA_TRY(measure_time(work, OUT_OF_PLACE, calls, &fused[round]));
    ratios[round] = unfused[round] / fused[round];
  }
  result->fused = median(fused, rounds);
  result->unfused = median(unfused, rounds);
  result->speedup = median(ratios, rounds);
  return HETRA_OK;
}

static hetra_status run_row(bench *self, hetra_dtype dtype, shape size) {
  problem work;
  HETRA_TRY(problem_create(self, dtype, size.tokens, size.hidden, &work));
  outcome result = {0};
  hetra_status status = measure(&work, &result);
  problem_destroy(&work);
  self->wrong += result.wrong;
  if (status == HETRA_OK && self->rank == 0) {
    printf("%5s %7" PRId64 " %7" PRId64 " %11.2f %11.2f %7.2fx  %s\n", hetra_dtype_name(dtype),
           size.tokens, size.hidden, result.fused, result.unfused, result.speedup,
           result.wrong ? "WRONG" : "exact");
  }
  return status;
}

static hetra_status run_dtype(bench *self, hetra_dtype dtype) {
  const bench_settings *settings = self->settings;
  int64_t hidden = settings->hidden ? settings->hidden : DEFAULT_HIDDEN;
  for (int i = 0; i < settings->token_counts; i++) {
    HETRA_TRY(run_row(self, dtype, (shape){settings->tokens[i], hidden}));
  }
  for (size_t i = 0; !settings->token_counts && i < COUNT_OF(default_shapes); i++) {
    shape size = default_shapes[i];
    if (settings->hidden && size.hidden != DEFAULT_HIDDEN) continue;
    if (settings->hidden) size.hidden = settings->hidden;
    HETRA_TRY(run_row(self, dtype, size));
  }
  return HETRA_OK;
}

hetra_status bench_compare(bench *self) {
  if (self->rank == 0) {
    printf("All-reduce + residual + RMSNorm on %d rank%s, instruction set %s\n\n", self->size,
           self->size == 1 ? "" : "s", self->isa);
    puts("dtype  tokens  hidden    fused us  unfused us  speedup  check");
  }
  hetra_dtype chosen = self->settings->dtype;
  HETRA_TRY(run_dtype(self, chosen ? chosen : HETRA_F32));
  if (!chosen) HETRA_TRY(run_dtype(self, HETRA_BF16));
  if (self->rank == 0 && !self->wrong) {
    puts("\nFused and unfused results match the plain reference, bit for bit, on every rank.");
  }
  return HETRA_OK;
}
