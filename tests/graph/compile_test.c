// What building and compiling refuse.
#include "sketch.h"
#include "support/allocations.h"

#define assert_refused(builder, status, ...)                                                     \
  do {                                                                                           \
    hetra_graph *refused = NULL;                                                                 \
    assert_fails(try_compile(builder, (hetra_graph_options){0}, &refused), status, __VA_ARGS__); \
    assert_null(refused);                                                                        \
  } while (0)

#define assert_misbuilt(builder, ...) \
  assert_refused(builder, HETRA_ERROR_INVALID_ARGUMENT, __VA_ARGS__)

#define TRY_NODE(builder, ...) \
  hetra_graph_add_node(builder, &(hetra_node){sizeof(hetra_node), __VA_ARGS__}, NULL)

TEST(a_bad_value_or_node_is_refused_at_once_and_the_builder_carries_on) {
  sketch *b = new_sketch(NULL);
  hetra_value x = INPUT(b, "x"), y = OUTPUT(b, "y"), value = 0;
  int64_t shape[HETRA_MAX_RANK + 1] = {4, -1}, huge[] = {INT64_MAX / 2};
  assert_invalid(hetra_graph_add_value(b, "v", 0, HETRA_F32, 1, shape, &value), "role");
  assert_invalid(hetra_graph_add_value(b, NULL, 1, HETRA_F32, 1, shape, &value), "name");
  assert_invalid(hetra_graph_add_value(b, FORMATTED("%064d", 0), 1, HETRA_F32, 1, shape, &value),
                 "1 to 63 bytes");
  assert_invalid(hetra_graph_add_value(b, "odd", 1, 99, 1, shape, &value), "odd", "dtype");
  assert_invalid(hetra_graph_add_value(b, "odd", 1, HETRA_F32, 2, shape, &value), "odd", "-1");
  assert_invalid(hetra_graph_add_value(b, "odd", 1, HETRA_F32, 9, shape, &value), "odd", "9");
  assert_invalid(hetra_graph_add_value(b, "odd", 1, HETRA_F32, 1, NULL, &value), "shape");
  assert_fails(hetra_graph_add_value(b, "vast", 1, HETRA_F32, 1, huge, &value),
               HETRA_ERROR_OVERFLOW, "vast");
  assert_invalid(hetra_graph_add_constant(b, "weight", NULL, &value), "weight");
  assert_int_equal(value, 0);

  assert_invalid(TRY_NODE(b, "n", 4), "\"n\"", "kind 4");
  assert_invalid(TRY_NODE(b, "", HETRA_NODE_BARRIER), "name");
  assert_invalid(TRY_NODE(b, "n", HETRA_NODE_FUNCTION), "\"n\"", "no function");
  assert_invalid(TRY_NODE(b, "n", HETRA_NODE_COPY, {x}), "\"n\"", "outputs[0] is missing");
  assert_invalid(TRY_NODE(b, "n", HETRA_NODE_COPY, {x, x}, {y}), "inputs[1] is one too many");
  assert_invalid(TRY_NODE(b, "n", HETRA_NODE_COPY, {3}, {y}), "inputs[0] is not a value");
  assert_invalid(hetra_graph_add_node(b, &(hetra_node){0}, NULL), "hetra_node.struct_size");
  assert_int_equal(STEP(b, "step", NULL, y, x), 0);
  assert_invalid(hetra_graph_add_dependency(b, 0, 1), "0 and 1");

  hetra_graph *graph = NULL;
  hetra_graph_options options = {sizeof options, .max_in_flight = 1025};
  assert_invalid(hetra_graph_compile(b, &options, &graph), "max_in_flight is 1025");
  graph = compile(b);
  assert_gives(graph, 1, 2);
  hetra_graph_release(graph);
}

TEST(each_value_needs_exactly_one_writer) {
  sketch *b = new_sketch(NULL);
  STEP(b, "vandal", NULL, INPUT(b, "x"), 0);
  assert_misbuilt(b, "\"vandal\"", "\"x\"", "an input");

  hetra_value y = OUTPUT(b = new_sketch(NULL), "y");
  STEP(b, "first", NULL, y, 0);
  STEP(b, "second", NULL, y, 0);
  assert_misbuilt(b, "\"first\"", "\"second\"", "\"y\"");

  b = new_sketch(NULL);
  STEP(b, "reader", NULL, 0, BETWEEN(b, "ghost"));
  assert_misbuilt(b, "\"reader\"", "\"ghost\"", "no node writes");

  OUTPUT(b = new_sketch(NULL), "y");
  assert_misbuilt(b, "no node writes", "\"y\"");

  NODE(b = new_sketch(NULL), "lonely", BARRIER, .tag = 0);
  assert_misbuilt(b, "\"lonely\"", "no group");
}

TEST(a_cycle_is_spelled_out_without_the_nodes_that_lead_in_or_out) {
  sketch *b = new_sketch(NULL);
  hetra_value lead = BETWEEN(b, "0"), one = BETWEEN(b, "1"), two = BETWEEN(b, "2");
  STEP(b, "tail", NULL, 0, two);
  int32_t rock = STEP(b, "rock", NULL, one, lead);
  STEP(b, "paper", NULL, two, one);
  assert_ok(hetra_graph_add_dependency(b, STEP(b, "scissors", NULL, 0, two), rock));
  STEP(b, "head", NULL, lead, 0);
  assert_misbuilt(b, "cycle", "needs \"rock\"", "needs \"paper\"", "needs \"scissors\"");
  assert_null(strstr(hetra_error_message(), "head"));
  assert_null(strstr(hetra_error_message(), "tail"));

  one = BETWEEN(b = new_sketch(NULL), "1");
  STEP(b, "snake", NULL, one, one);
  assert_misbuilt(b, "cycle", "\"snake\" needs \"snake\"");
}

static void assert_ring_works(member *self) {
  assert_group_works(self->group);
  hetra_graph *graph = compile(sketch_ring(self->group, NULL));
  assert_gives(graph, 1, 4);
  hetra_graph_release(graph);
}

// Each rank's own graph is acyclic.
static void make_cycles_across_ranks(member *self) {
  sketch *b = new_sketch(self->group);
  hetra_value token = BETWEEN(b, "token");
  NODE(b, "take", RECEIVE, .outputs = {token}, .peer = (self->rank + 2) % 3);
  NODE(b, "pass", SEND, .inputs = {token}, .peer = (self->rank + 1) % 3);
  assert_misbuilt(b, "cycle", "\"take\" of rank 0", "\"pass\" of rank 1", "\"take\" of rank 2");

  int32_t ids[2] = {NODE(b = new_sketch(self->group), "early", BARRIER, .tag = 0)};
  ids[1] = NODE(b, "late", BARRIER, .tag = 0);
  assert_ok(hetra_graph_add_dependency(b, ids[self->rank == 2], ids[self->rank != 2]));
  assert_misbuilt(b, "cycle", "\"early\" of rank 2", "\"late\" of rank 2");
  assert_ring_works(self);
}

TEST(a_cycle_across_ranks_fails_on_all_and_leaves_the_group_usable) {
  run_threads(3, make_cycles_across_ranks);
}

static void misshape(member *self) {
  // Values 1 and 3 have WIDTH elements, and 2 and 4 have five.
  static const struct {
    hetra_node node;
    const char *word;
  } faults[] = {
      {{.kind = HETRA_NODE_COPY, {1}, {4}}, "[5]"},
      {{.kind = HETRA_NODE_ADD_RMS_NORM, {1, 2}, {3}}, "gamma"},
      {{.kind = HETRA_NODE_ADD_RMS_NORM, {1, 1, 2}, {3}}, "\"short\""},
      {{.kind = HETRA_NODE_ADD_RMS_NORM, {1, 1}, {3}, .eps = -1}, "eps"},
      {{.kind = HETRA_NODE_ALL_REDUCE_NORM, {1, 1}, {3, 4}}, "\"brief\""},
      {{.kind = HETRA_NODE_ALL_REDUCE, {1}, {4}}, "\"brief\""},
      {{.kind = HETRA_NODE_ALL_GATHER, {1}, {3}}, "group's size"},
      {{.kind = HETRA_NODE_BROADCAST, {1}, {4}, .peer = 1}, "\"brief\""},
      {{.kind = HETRA_NODE_BROADCAST, {0}, {3}, .peer = 1}, "no input"},
      {{.kind = HETRA_NODE_SEND, {1}, .peer = 1}, "itself"},
      {{.kind = HETRA_NODE_SEND, {1}, .peer = 3}, "peer is 3"},
      {{.kind = HETRA_NODE_RECEIVE, {0}, {3}, .peer = HETRA_ANY_SOURCE}, "named rank"},
  };
  FOR_EACH (fault, faults) {
    sketch *b = new_sketch(self->group);
    INPUT(b, "long");
    declare(b, "short", HETRA_VALUE_INPUT, 5);
    BETWEEN(b, "lengthy");
    declare(b, "brief", HETRA_VALUE_INTERMEDIATE, 5);
    hetra_node node = fault->node;
    node.name = "culprit";
    if (self->rank == 1) add_node(b, node);
    assert_misbuilt(b, "rank 1", "node \"culprit\"", fault->word);
  }
  assert_ring_works(self);
}

TEST(one_ranks_bad_shape_or_peer_fails_on_all_and_leaves_the_group_usable) {
  run_threads(3, misshape);
}

#define assert_unmatched(builder, ...) assert_refused(builder, HETRA_ERROR_MISMATCH, __VA_ARGS__)

static sketch *sketch_message(member *self, int sends, int receives, int tag, int64_t length) {
  sketch *b = new_sketch(self->group);
  for (int i = 0; self->rank == 0 && i < sends; i++) {
    NODE(b, FORMATTED("send %d", i), SEND, .inputs = {INPUT(b, "x")}, .peer = 1, .tag = 7);
  }
  for (int i = 0; self->rank == 1 && i < receives; i++) {
    NODE(b, FORMATTED("receive %d", i), RECEIVE, .tag = tag,
         .outputs = {declare(b, "y", HETRA_VALUE_OUTPUT, length)});
  }
  return b;
}

static void mismatch(member *self) {
  assert_unmatched(sketch_message(self, 2, 1, 7, WIDTH), "\"send 1\" of rank 0", "no receive");
  assert_unmatched(sketch_message(self, 0, 1, 7, WIDTH), "\"receive 0\" of rank 1", "no send");
  assert_unmatched(sketch_message(self, 1, 1, 8, WIDTH), "\"send 0\"", "tag 7");
  assert_unmatched(sketch_message(self, 1, 1, 7, 5), "\"send 0\"", "\"receive 0\"", "16]", "5]");
  for (int32_t odd = 0; odd < self->size; odd++) {
    sketch *b = new_sketch(self->group);
    if (self->rank == odd) NODE(b, "extra", BARRIER, .tag = 0);
    assert_unmatched(b, FORMATTED("\"extra\" of rank %d", odd), "no collective");

    b = new_sketch(self->group);
    NODE(b, "share", BROADCAST, {INPUT(b, "x")}, {OUTPUT(b, "y")}, .peer = self->rank == odd);
    assert_unmatched(b, FORMATTED("\"share\" of rank %d", odd), "from rank 0", "from rank 1");

    hetra_value x = INPUT(b = new_sketch(self->group), "x"), y = OUTPUT(b, "y");
    if (self->rank == odd) NODE(b, "fused", ALL_REDUCE_NORM, {x, x}, {y});
    if (self->rank != odd) NODE(b, "plain", ALL_REDUCE, {x}, {y});
    assert_unmatched(b, FORMATTED("\"fused\" of rank %d", odd), "\"plain\"");
  }
  assert_ring_works(self);
}

TEST(transfers_that_do_not_meet_fail_on_all_and_leave_the_group_usable) {
  run_threads(3, mismatch);
}

static void ask_too_much(member *self) {
  sketch *b = new_sketch(self->group);
  const int64_t most = INT64_MAX / 128 * 128 / 4;  // floats in whole cache lines
  for (int i = 0; self->rank == 1 && i < 3; i++) {
    static const hetra_value reads[] = {0, 1, 1};
    STEP(b, "step", NULL, declare(b, "vast", HETRA_VALUE_INTERMEDIATE, most), reads[i]);
  }
  assert_refused(b, HETRA_ERROR_OVERFLOW, "rank 1", "intermediates");
  assert_ring_works(self);
}

TEST(intermediates_too_large_for_one_rank_fail_on_all) { run_threads(2, ask_too_much); }

typedef struct shortage {
  int32_t rank;
  int64_t successes;
  bool happened;
} shortage;

static void compile_short_of_memory(member *self) {
  shortage *plan = self->context;
  sketch *builder = sketch_ring(self->group, NULL);
  hetra_graph *graph = NULL;
  if (self->rank == plan->rank) fail_allocation_after(plan->successes);
  hetra_status status = try_compile(builder, (hetra_graph_options){.max_in_flight = 1}, &graph);
  if (self->rank == plan->rank) plan->happened = allocation_did_fail();
  trying("rank %d, after %" PRId64 " allocations of rank %d", self->rank, plan->successes,
         plan->rank);
  assert_that(status != HETRA_ERROR_TIMEOUT, "it was left waiting: %s", hetra_error_message());
  if (status != HETRA_OK) assert_contains(hetra_error_message(), "memory");
  plain_barrier(self);
  assert_true(plan->happened || status == HETRA_OK);
  if (graph) assert_gives(graph, 1, 4);
  hetra_graph_release(graph);
}

TEST(any_allocation_of_compiling_may_fail_without_a_leak_or_a_hang) {
  await_latecomers();
  int descriptors = count_entries("/proc/self/fd");
  for (int32_t rank = 0; rank < 2; rank++) {
    shortage plan = {rank, 0, true};
    for (; plan.happened; plan.successes++) {
      run_ranks((job){compile_short_of_memory, 2, .options.timeout_seconds = 20, .context = &plan});
    }
    assert_true(plan.successes > 20);
  }
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}
