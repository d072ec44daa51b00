// How much of the wait for a late peer overlap hides.
//
// Both ranks compute for equally long. Rank 1's all-reduce must follow its computation, and rank
// 0's need not: so rank 0 waits that long for its peer, either before computing or while it does.
#include "nodes.h"

#define LENGTH 4096
#define ROUNDS 101
#define TARGET 0.9

// A fixed amount of work rather than of time, so that a thread which takes the core away shows.
static void churn(int64_t turns) {
  uint64_t state = 1;
  for (int64_t i = 0; i < turns; i++) {
    state = state * 6364136223846793005U + 1;
    __asm__ volatile("" : "+r"(state));
  }
}

static hetra_status compute(void *turns, const hetra_view *in, const hetra_view *out,
                            hetra_stream *stream) {
  (void)in, (void)out, (void)stream;
  churn(*(int64_t *)turns);
  return HETRA_OK;
}

static int64_t turns_in(hetra_group *group, double microseconds) {
  enum { TRIALS = 21, TURNS = 100000 };
  double times[TRIALS];
  for (int i = 0; i < TRIALS; i++) {
    double start = now_us();
    churn(TURNS);
    times[i] = now_us() - start;
  }
  int64_t turns = (int64_t)(TURNS * microseconds / median(times, TRIALS));
  hetra_view view = hetra_view_1d(&turns, HETRA_I64, 1);
  check(hetra_broadcast(group, &view, 0, NULL));
  return turns;
}

static hetra_graph *compile(hetra_group *group, void *turns, bool overlap) {
  hetra_graph_builder *builder = begin_graph(group);
  hetra_value x = add_vector(builder, "x", HETRA_VALUE_INPUT, LENGTH);
  hetra_value sum = add_vector(builder, "sum", HETRA_VALUE_OUTPUT, LENGTH);
  int32_t transfer =
      add_node(builder, (hetra_node){.name = "sum", HETRA_NODE_ALL_REDUCE, {x}, {sum}});
  int32_t computation = add_node(
      builder,
      (hetra_node){.name = "compute", HETRA_NODE_FUNCTION, .function = compute, .context = turns});
  if (hetra_group_rank(group) == 1)
    check(hetra_graph_add_dependency(builder, computation, transfer));
  return end_graph(builder, overlap);
}

// The first barrier wakes both ranks, and the second starts them together.
static double start_together(hetra_group *group) {
  for (int i = 0; i < 2; i++) check(hetra_barrier(group, NULL));
  return now_us();
}

static double time_run(hetra_group *group, hetra_graph *graph) {
  static float x[LENGTH], sum[LENGTH];
  for (int i = 0; i < LENGTH; i++) x[i] = (float)(i + hetra_group_rank(group)), sum[i] = 0;
  hetra_view input = hetra_view_1d(x, HETRA_F32, LENGTH);
  hetra_view output = hetra_view_1d(sum, HETRA_F32, LENGTH);
  double start = start_together(group);
  run_and_wait(graph, &input, &output);
  double elapsed = now_us() - start;
  for (int i = 0; i < LENGTH; i++) {
    if (sum[i] != (float)(2 * i + 1)) check(hetra_fail(HETRA_ERROR_MISMATCH, "the sum is wrong"));
  }
  return elapsed;
}

// The wait is what the run without overlap takes beyond the bare computation, but no more than the
// peer is late: waking up afterwards earns no credit. All that the overlapped run takes beyond the
// bare computation counts as not hidden.
static void measure(hetra_group *group, double microseconds, double target) {
  int64_t turns = turns_in(group, microseconds);
  hetra_graph *overlapped = compile(group, &turns, true), *serial = compile(group, &turns, false);
  double on[ROUNDS], off[ROUNDS], bare[ROUNDS], speedups[ROUNDS], shares[ROUNDS];
  for (int i = 0; i < ROUNDS; i++) {
    on[i] = time_run(group, overlapped);
    off[i] = time_run(group, serial);
    double start = start_together(group);
    churn(turns);
    bare[i] = now_us() - start;
    speedups[i] = off[i] / on[i];
    double wait = off[i] < 2 * bare[i] ? off[i] - bare[i] : bare[i];
    shares[i] = 1 - (on[i] - bare[i]) / wait;
  }
  hetra_graph_release(serial);
  hetra_graph_release(overlapped);
  if (hetra_group_rank(group) != 0) return;
  printf("{\"case\": \"all-reduce, peer %g ms late\", \"peer\": \"no overlap\", ",
         microseconds / 1e3);
  printf("\"ours_us\": %.1f, \"peer_us\": %.1f, \"compute_us\": %.1f, ", median(on, ROUNDS),
         median(off, ROUNDS), median(bare, ROUNDS));
  printf("\"speedup\": %.3f, \"hidden\": %.4f", median(speedups, ROUNDS), median(shares, ROUNDS));
  if (target > 0) printf(", \"hidden_target\": %g", target);
  printf("}\n");
}

int main(void) {
  hetra_group *group = join_pair();
  measure(group, 100, 0);  // to show where waking threads starts to tell
  measure(group, 1000, TARGET);
  measure(group, 10000, TARGET);
  hetra_group_release(group);
  return 0;
}
