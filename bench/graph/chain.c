// Hetra's side of the chain: a vector goes through a function on rank 0, then through one on rank
// 1, and comes back. Each line of input asks for so many steps, and is answered with their mean µs.
#include "nodes.h"

#define LENGTH 16

static hetra_status add_one(void *context, const hetra_view *in, const hetra_view *out,
                            hetra_stream *stream) {
  (void)context, (void)stream;
  const float *x = hetra_view_address(in);
  float *y = hetra_view_address(out);
  for (int i = 0; i < LENGTH; i++) y[i] = x[i] + 1;
  return HETRA_OK;
}

static hetra_graph *compile(hetra_group *group) {
  int32_t peer = 1 - hetra_group_rank(group);
  bool first = peer == 1;
  hetra_graph_builder *builder = begin_graph(group);
  hetra_value x =
      add_vector(builder, "x", first ? HETRA_VALUE_INPUT : HETRA_VALUE_INTERMEDIATE, LENGTH);
  hetra_value y = add_vector(builder, "y", HETRA_VALUE_INTERMEDIATE, LENGTH);
  hetra_value incoming = first ? add_vector(builder, "result", HETRA_VALUE_OUTPUT, LENGTH) : x;
  add_node(builder,
           (hetra_node){.name = "add one", HETRA_NODE_FUNCTION, {x}, {y}, .function = add_one});
  add_node(builder, (hetra_node){.name = "send", HETRA_NODE_SEND, .inputs = {y}, .peer = peer});
  add_node(
      builder,
      (hetra_node){.name = "receive", HETRA_NODE_RECEIVE, .outputs = {incoming}, .peer = peer});
  return end_graph(builder, true);
}

// Each result is the next step's input, so the last shows that every step went all the way round.
static double time_steps(hetra_graph *graph, int64_t count) {
  float vectors[2][LENGTH];
  for (int i = 0; i < LENGTH; i++) vectors[0][i] = (float)i;
  hetra_view views[] = {hetra_view_1d(vectors[0], HETRA_F32, LENGTH),
                        hetra_view_1d(vectors[1], HETRA_F32, LENGTH)};
  double start = now_us();
  for (int64_t i = 0; i < count; i++) run_and_wait(graph, &views[i % 2], &views[1 - i % 2]);
  double each = (now_us() - start) / (double)count;
  for (int i = 0; i < LENGTH; i++) {
    if (vectors[count % 2][i] != (float)(i + 2 * count))
      check(hetra_fail(HETRA_ERROR_MISMATCH, "the chain's result is wrong"));
  }
  return each;
}

// 0 at the end of the input.
static int64_t next_count(hetra_group *group) {
  char line[32];
  int64_t count = 0;
  if (hetra_group_rank(group) == 0 && fgets(line, sizeof line, stdin))
    count = strtoll(line, NULL, 10);
  hetra_view view = hetra_view_1d(&count, HETRA_I64, 1);
  check(hetra_broadcast(group, &view, 0, NULL));
  return count;
}

int main(void) {
  hetra_group *group = join_pair();
  hetra_graph *graph = compile(group);
  for (int64_t count; (count = next_count(group)) > 0;) {
    if (hetra_group_rank(group) == 0) {
      printf("%.4f\n", time_steps(graph, count));
      fflush(stdout);
    } else {
      while (count--) run_and_wait(graph, NULL, NULL);
    }
  }
  hetra_graph_release(graph);
  hetra_group_release(group);
  return 0;
}
