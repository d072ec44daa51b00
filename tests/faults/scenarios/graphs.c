// Scenarios of building, compiling and running graphs.
#include "faults/sweep.h"

#define WIDTH 2

static hetra_status add_value(hetra_graph_builder *builder, const char *name, hetra_value_role role,
                              hetra_value *value) {
  STEP(hetra_graph_add_value(builder, name, role, HETRA_F32, 1, (int64_t[]){WIDTH}, value));
  return HETRA_OK;
}

static hetra_status add_all(void *context, const hetra_view *inputs, const hetra_view *outputs,
                            hetra_stream *stream) {
  (void)context, (void)stream;
  float *sum = memset(hetra_view_address(outputs), 0, WIDTH * sizeof *sum);
  for (; inputs->dtype; inputs++) {
    for (int i = 0; i < WIDTH; i++) sum[i] += ((const float *)hetra_view_address(inputs))[i];
  }
  return HETRA_OK;
}

// y = (x + weight) + what comes of x: a copy, or with a group its sum and the other rank's too.
static hetra_status build(member *self, hetra_graph_builder *builder, const hetra_view *constant) {
  hetra_value x, y, weight, ours, sum, theirs = 0;
  HETRA_TRY(add_value(builder, "x", HETRA_VALUE_INPUT, &x));
  HETRA_TRY(add_value(builder, "y", HETRA_VALUE_OUTPUT, &y));
  HETRA_TRY(add_value(builder, "ours", HETRA_VALUE_INTERMEDIATE, &ours));
  HETRA_TRY(add_value(builder, "sum", HETRA_VALUE_INTERMEDIATE, &sum));
  if (self->group) HETRA_TRY(add_value(builder, "theirs", HETRA_VALUE_INTERMEDIATE, &theirs));
  STEP(hetra_graph_add_constant(builder, "weight", constant, &weight));
  size_t size = sizeof(hetra_node);
  hetra_node nodes[] = {
      {size, "work", HETRA_NODE_FUNCTION, {x, weight}, {ours}, .function = add_all},
      {size, "sum", self->group ? HETRA_NODE_ALL_REDUCE : HETRA_NODE_COPY, {x}, {sum}},
      {size, "join", HETRA_NODE_FUNCTION, {ours, sum, theirs}, {y}, .function = add_all},
      {size, "pass", HETRA_NODE_SEND, {x}, .peer = !self->rank},
      {size, "take", HETRA_NODE_RECEIVE, {0}, {theirs}, .peer = !self->rank}};
  for (int i = 0; i < (self->group ? 5 : 3); i++)
    STEP(hetra_graph_add_node(builder, &nodes[i], NULL));
  STEP(hetra_graph_add_dependency(builder, 0, 2));
  return HETRA_OK;
}

// A run that was started may be using the scenario's variables, whatever its status.
static hetra_status run(hetra_graph *graph, hetra_stream *stream, float expected) {
  float x[WIDTH] = {1, 1}, y[WIDTH];
  OWNED(hetra_future, future);
  TRY(hetra_graph_run(graph, 1, FLOATS(x), 1, FLOATS(y), stream, &future));
  TRY(hetra_future_synchronize(future, HETRA_NO_TIMEOUT, NULL));
  assert_floats(y, expected, expected);
  return HETRA_OK;
}

static hetra_status compile_and_run(member *self) {
  OWNED(hetra_stream, stream);
  OWNED(hetra_tensor, weight);
  OWNED(hetra_graph_builder, builder);
  OWNED(hetra_graph, graph);
  OWNED(report, drawing);
  STEP(hetra_stream_create(hetra_cpu(0), 0, &stream));
  STEP(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){WIDTH}, &weight));
  STEP(hetra_fill(10, hetra_tensor_view(weight), NULL));
  STEP(hetra_graph_builder_create(hetra_cpu(0), self->group, &builder));
  HETRA_TRY(build(self, builder, hetra_tensor_view(weight)));
  hetra_graph_options options = {sizeof options, .max_in_flight = 1};
  TRY(hetra_graph_compile(builder, &options, &graph));
  STEP(hetra_graph_to_dot(graph, &drawing));
  assert_contains(drawing, "join");
  HETRA_TRY(run(graph, stream, self->group ? 14 : 12));
  return run(graph, NULL, self->group ? 14 : 12);
}

SCENARIO(a_graph_on_one_rank) { return compile_and_run(self); }

SCENARIO(a_graph_with_transfers, .size = 2, .symmetric = true) { return compile_and_run(self); }
