// Shorthand for small graphs, whose values are all rows of WIDTH floats.
#ifndef HETRA_TESTS_GRAPH_SKETCH_H
#define HETRA_TESTS_GRAPH_SKETCH_H

#include "support/ranks.h"
#include "support/streams.h"

#define WIDTH 16
#define UNTOUCHED (-12345.0F)

// So that a test of a hang fails rather than hangs.
#define TIMEOUT_SECONDS 60.0

typedef hetra_graph_builder sketch;

static inline sketch *new_sketch(hetra_group *group) {
  sketch *builder = NULL;
  assert_ok(hetra_graph_builder_create(hetra_cpu(0), group, &builder));
  return builder;
}

static inline hetra_value declare(sketch *builder, const char *name, hetra_value_role role,
                                  int64_t length) {
  hetra_value value = 0;
  assert_ok(hetra_graph_add_value(builder, name, role, HETRA_F32, 1, &length, &value));
  return value;
}

#define INPUT(builder, name) declare(builder, name, HETRA_VALUE_INPUT, WIDTH)
#define OUTPUT(builder, name) declare(builder, name, HETRA_VALUE_OUTPUT, WIDTH)
#define BETWEEN(builder, name) declare(builder, name, HETRA_VALUE_INTERMEDIATE, WIDTH)

static inline int32_t add_node(sketch *builder, hetra_node node) {
  int32_t id = -1;
  node.struct_size = sizeof node;
  assert_ok(hetra_graph_add_node(builder, &node, &id));
  return id;
}

#define NODE(builder, label, KIND, ...) \
  add_node(builder, (hetra_node){.name = (label), .kind = HETRA_NODE_##KIND, __VA_ARGS__})

// How a test watches and steers a step.
typedef struct probe {
  atomic_int entered, finished;
  atomic_int *awaits;  // until it reaches the number of this call, from 1
  atomic_bool fails;
} probe;

// The output, if there is one, is one more than the sum of the inputs.
static inline hetra_status add_one(void *context, const hetra_view *inputs,
                                   const hetra_view *outputs, hetra_stream *stream) {
  (void)stream;
  probe *watch = context;
  int call = watch ? atomic_fetch_add(&watch->entered, 1) + 1 : 0;
  if (watch && watch->awaits) await_count(watch->awaits, call);
  if (watch && watch->fails) return hetra_fail(HETRA_ERROR_SYSTEM, "the disk is on fire");
  for (int64_t i = 0; outputs->dtype && i < outputs->shape[0]; i++) {
    float sum = 1;
    for (const hetra_view *each = inputs; each->dtype; each++) {
      sum += ((const float *)hetra_view_address(each))[i % each->shape[0]];
    }
    ((float *)hetra_view_address(outputs))[i] = sum;
  }
  if (watch) atomic_fetch_add(&watch->finished, 1);
  return HETRA_OK;
}

// A node of add_one, with the inputs last.
#define STEP(builder, label, watch, output, ...)                               \
  NODE(builder, label, FUNCTION, .inputs = {__VA_ARGS__}, .outputs = {output}, \
       .function = add_one, .context = (watch))

// Destroys the builder, whatever comes of it.
static inline hetra_status try_compile(sketch *builder, hetra_graph_options options,
                                       hetra_graph **graph) {
  options.struct_size = sizeof options;
  hetra_status status = hetra_graph_compile(builder, &options, graph);
  hetra_graph_builder_destroy(builder);
  return status;
}

static inline hetra_graph *compile_with(sketch *builder, hetra_graph_options options) {
  hetra_graph *graph = NULL;
  assert_ok(try_compile(builder, options, &graph));
  return graph;
}

static inline hetra_graph *compile(sketch *builder) {
  return compile_with(builder, (hetra_graph_options){0});
}

static inline hetra_graph_info info_of(const hetra_graph *graph) {
  hetra_graph_info info = {.struct_size = sizeof info};
  assert_ok(hetra_graph_get_info(graph, &info));
  return info;
}

// x + 1 as the one output. It runs inline.
static inline sketch *sketch_step(probe *watch) {
  sketch *builder = new_sketch(NULL);
  STEP(builder, "step", watch, OUTPUT(builder, "y"), INPUT(builder, "x"));
  return builder;
}

// Beside "work", each rank passes its x to the next. Without a group it has nothing to overlap.
// The one output is the rank's own x, plus the previous rank's, plus 2.
static inline sketch *sketch_ring(hetra_group *group, probe *work) {
  int32_t rank = hetra_group_rank(group), size = hetra_group_size(group);
  sketch *builder = new_sketch(group);
  hetra_value x = INPUT(builder, "x"), y = OUTPUT(builder, "y");
  hetra_value ours = BETWEEN(builder, "ours"), theirs = BETWEEN(builder, "theirs");
  STEP(builder, "join", NULL, y, ours, theirs);
  STEP(builder, "work", work, ours, x);
  if (size > 1) {
    NODE(builder, "pass", SEND, .inputs = {x}, .peer = (rank + 1) % size);
    NODE(builder, "take", RECEIVE, .outputs = {theirs}, .peer = (rank + size - 1) % size);
  } else if (group) {
    NODE(builder, "take", ALL_REDUCE, .inputs = {x}, .outputs = {theirs});
  } else {
    NODE(builder, "take", COPY, .inputs = {x}, .outputs = {theirs});
  }
  return builder;
}

// The memory and the future of a run with one input.
typedef struct trial {
  float x[WIDTH], y[3][WIDTH];
  hetra_future *future;
} trial;

static inline hetra_status try_start(trial *run, hetra_graph *graph, float x, int32_t output_count,
                                     hetra_stream *stream) {
  hetra_view input = hetra_view_1d(run->x, HETRA_F32, WIDTH), outputs[3];
  run->future = NULL;
  for (int i = 0; i < WIDTH; i++) run->x[i] = x;
  for (int k = 0; k < 3; k++) {
    for (int i = 0; i < WIDTH; i++) run->y[k][i] = UNTOUCHED;
    outputs[k] = hetra_view_1d(run->y[k], HETRA_F32, WIDTH);
  }
  return hetra_graph_run(graph, 1, &input, output_count, outputs, stream, &run->future);
}

static inline void start(trial *run, hetra_graph *graph, float x, hetra_stream *stream) {
  assert_ok(try_start(run, graph, x, 1, stream));
}

// Waits, and releases the future.
static inline hetra_status finish(trial *run) {
  hetra_status status = hetra_future_synchronize(run->future, TIMEOUT_SECONDS, NULL);
  hetra_future_release(run->future);
  return status;
}

static inline bool is_finished(const trial *run) {
  return hetra_future_synchronize(run->future, 0, NULL) != HETRA_ERROR_TIMEOUT;
}

#define assert_row(row, expected)                                                    \
  for (int at = 0; at < WIDTH; at++)                                                 \
  assert_that((row)[at] == (float)(expected), "element %d is %g rather than %g", at, \
              (double)(row)[at], (double)(expected))

static inline void assert_gives(hetra_graph *graph, float x, float y) {
  trial run;
  start(&run, graph, x, NULL);
  assert_ok(finish(&run));
  assert_row(run.y[0], y);
}

#endif
