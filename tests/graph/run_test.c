// Runs in flight, their arguments and their futures.
#include "sketch.h"
#include "support/allocations.h"
#include "support/random.h"
#include "support/tensors.h"

// Runs the body on two ranks, once inline and once with overlap.
static void in_both_modes(void (*body)(member *self)) {
  for (int mode = 0; mode < 2; mode++) run_ranks((job){body, 2, .context = &(bool){mode}});
}

static hetra_graph *compile_ring(member *self, probe *work, int32_t max_in_flight) {
  return compile_with(
      sketch_ring(self->group, work),
      (hetra_graph_options){0, max_in_flight, .no_overlap = *(bool *)self->context});
}

static void fetch_in_reverse(member *self) {
  hetra_graph *graph = compile_ring(self, NULL, 0);
  hetra_stream *stream = new_stream();
  trial *runs = allocate(100, sizeof *runs);
  for (int i = 0; i < 100; i++) {
    start(&runs[i], graph, (float)(i * (self->rank + 1)), stream);
    if (i % 3 == 1) hetra_future_release(runs[i].future);
  }
  for (int i = 99; i >= 0; i--) {
    if (i % 3 != 1) assert_ok(finish(&runs[i]));
    assert_row(runs[i].y[0], 3 * i + 2);
  }
  free(runs);
  hetra_stream_release(stream);
  hetra_graph_release(graph);
}

TEST(a_hundred_runs_can_be_fetched_in_reverse_or_dropped) { in_both_modes(fetch_in_reverse); }

static void fetch_after_teardown(member *self) {
  atomic_int permits = 0;
  probe work = {.awaits = &permits};
  hetra_graph *graph = compile_ring(self, &work, 0);
  hetra_stream *stream = new_stream();
  trial runs[3];
  FOR_EACH (run, runs) start(run, graph, (float)(run - runs), stream);
  hetra_graph_release(graph);
  hetra_stream_release(stream);
  leave_group(self);
  atomic_store(&permits, 3);
  FOR_EACH (run, runs) {
    assert_ok(finish(run));
    assert_row(run->y[0], 2 * (run - runs) + 2);
  }
}

TEST(a_result_can_be_fetched_after_everything_else_is_released) {
  in_both_modes(fetch_after_teardown);
}

static void run_warm(member *self) {
  hetra_graph *graph = compile_ring(self, NULL, 64);
  int64_t before = 0;
  // A stream's queue is warm once it has two chunks to take in turn.
  int warm_up = info_of(graph).streams ? 500 : 1;
  for (int i = 0; i < warm_up + 500; i++) {
    if (i == warm_up) {
      plain_barrier(self);
      before = allocation_count();
    }
    assert_gives(graph, 1, 4);
  }
  assert_int_equal(allocation_count(), before);
  plain_barrier(self);
  hetra_graph_release(graph);
}

TEST(a_warm_run_allocates_nothing) { in_both_modes(run_warm); }

typedef struct latecomer {
  hetra_graph *graph;
  hetra_stream *stream;
  probe *work;
  trial run;
  atomic_int *refusals;
} latecomer;

// Of two that do this at once, one blocks in submission and the other is refused.
static void *submit_past_limit(void *argument) {
  latecomer *self = argument;
  hetra_status status = try_start(&self->run, self->graph, 2, 1, self->stream);
  if (status == HETRA_OK) {
    assert_true(self->work->finished >= 1);
    assert_ok(finish(&self->run));
    assert_row(self->run.y[0], 6);
  } else {
    assert_fails(status, HETRA_ERROR_BUSY, "another call");
    atomic_fetch_add(self->refusals, 1);
  }
  return NULL;
}

static void exceed_limit(member *self) {
  atomic_int permits = 0, refusals = 0;
  probe work = {.awaits = &permits};
  hetra_graph *graph = compile_ring(self, &work, 2);
  hetra_stream *stream = new_stream();
  trial runs[2];
  FOR_EACH (run, runs) start(run, graph, (float)(run - runs), stream);
  latecomer late[2];
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) {
    late[i] = (latecomer){graph, stream, &work, .refusals = &refusals};
    threads[i] = start_thread(submit_past_limit, &late[i]);
  }
  await_count(&refusals, 1);
  assert_false(is_finished(&runs[0]));
  atomic_store(&permits, 3);
  FOR_EACH (thread, threads) join_thread(*thread);
  FOR_EACH (run, runs) {
    assert_ok(finish(run));
    assert_row(run->y[0], 2 * (run - runs) + 2);
  }
  hetra_stream_release(stream);
  hetra_graph_release(graph);
}

TEST(submission_waits_past_the_limit_and_refuses_a_second_thread) { in_both_modes(exceed_limit); }

static hetra_status fill_with_five(void *run) {
  FOR_EACH (element, ((trial *)run)->x) *element = 5;
  return HETRA_OK;
}

static void follow_busy_stream(member *self) {
  probe work = {0};
  hetra_graph *graph = compile_ring(self, &work, 0);
  hetra_stream *producer = new_stream(), *consumer = new_stream();
  trial run;
  gate closed = 0;
  block_until_open(producer, &closed);
  assert_ok(hetra_stream_launch(producer, fill_with_five, &run));
  start(&run, graph, 0, producer);
  float copy[WIDTH];
  hetra_view from = hetra_view_1d(run.y[0], HETRA_F32, WIDTH);
  hetra_view to = hetra_view_1d(copy, HETRA_F32, WIDTH);
  assert_ok(hetra_future_wait(run.future, consumer, NULL));
  assert_ok(hetra_copy(&from, &to, consumer));
  assert_fails(hetra_future_synchronize(run.future, 0.02, NULL), HETRA_ERROR_TIMEOUT, "unfinished");
  assert_int_equal(work.entered, 0);
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(consumer));
  assert_row(copy, 12);
  assert_ok(finish(&run));
  hetra_stream_release(consumer);
  hetra_stream_release(producer);
  hetra_graph_release(graph);
}

TEST(a_run_follows_a_busy_stream_and_another_stream_can_follow_the_run) {
  in_both_modes(follow_busy_stream);
}

// The ranks submit to the two graphs in opposite orders.
static void share_group(member *self) {
  hetra_graph *graphs[2];
  hetra_stream *streams[2];
  for (int i = 0; i < 2; i++) {
    sketch *b = sketch_ring(self->group, NULL);
    NODE(b, "reduce", ALL_REDUCE, {1}, {OUTPUT(b, "sum")});
    graphs[i] = compile_with(b, (hetra_graph_options){.no_overlap = *(bool *)self->context});
    streams[i] = new_stream();
  }
  for (int round = 0; round < 20; round++) {
    trial runs[2];
    float own = (float)-round, received = 0;
    hetra_view ours = hetra_view_1d(&own, HETRA_F32, 1);
    hetra_view theirs = hetra_view_1d(&received, HETRA_F32, 1);
    assert_ok(hetra_send(self->group, &ours, 1 - self->rank, 0, NULL));
    for (int k = 0, i = self->rank; k < 2; k++, i = 1 - i) {
      assert_ok(try_start(&runs[i], graphs[i], (float)(100 * i + round), 2, streams[i]));
      assert_ok(sum_and_check(self->workspace, WIDTH, round));
    }
    for (int i = 0; i < 2; i++) {
      assert_ok(finish(&runs[i]));
      assert_row(runs[i].y[0], 2 * (100 * i + round) + 2);
      assert_row(runs[i].y[1], 2 * (100 * i + round));
    }
    assert_ok(hetra_receive(self->group, &theirs, 1 - self->rank, 0, NULL, NULL));
    assert_true(received == own);
  }
  FOR_EACH (graph, graphs) hetra_graph_release(*graph);
  FOR_EACH (stream, streams) hetra_stream_release(*stream);
}

TEST(two_graphs_and_the_callers_own_transfers_share_a_group) { in_both_modes(share_group); }

TEST(the_graphs_table_keeps_the_latest_futures_by_run_number) {
  probe step = {0};
  hetra_graph *graph = compile_with(sketch_step(&step), (hetra_graph_options){.max_in_flight = 3});
  hetra_future_table *table = hetra_graph_futures(graph);
  assert_int_equal(hetra_future_table_count(table), 0);
  float x[WIDTH] = {0}, y[WIDTH];
  hetra_view input = hetra_view_1d(x, HETRA_F32, WIDTH),
             output = hetra_view_1d(y, HETRA_F32, WIDTH);
  for (int i = 0; i < 5; i++) {
    step.fails = i == 3;
    hetra_future *future;
    assert_ok(hetra_graph_run(graph, 1, &input, 1, &output, NULL, &future));
    hetra_future_release(future);
  }
  assert_int_equal(hetra_future_table_count(table), 3);
  assert_fails(hetra_future_table_wait(table, 1, NULL, NULL), HETRA_ERROR_NOT_FOUND, "future 1");
  assert_ok(hetra_future_table_wait(table, 2, NULL, NULL));
  assert_fails(hetra_future_table_wait(table, 3, NULL, NULL), HETRA_ERROR_SYSTEM, "\"step\"");
  assert_int_equal(hetra_future_table_count(table), 1);
  trial last;
  assert_ok(hetra_future_table_take(table, 4, &last.future));
  hetra_graph_release(graph);
  assert_ok(finish(&last));
}

static void run_without_a_future(member *self) {
  hetra_stream *streams[] = {NULL, new_stream()};
  probe work = {0};
  float x[WIDTH] = {0}, y[WIDTH];
  hetra_view input = hetra_view_1d(x, HETRA_F32, WIDTH),
             output = hetra_view_1d(y, HETRA_F32, WIDTH);
  int mode = *(int *)self->context;
  hetra_stream *stream = streams[mode & 1];
  hetra_graph *graph = compile(sketch_ring(mode & 2 ? self->group : NULL, &work));
  assert_int_equal(info_of(graph).streams, mode & 2);
  assert_ok(hetra_graph_run(graph, 1, &input, 1, &output, stream, NULL));
  if (stream) assert_ok(hetra_stream_synchronize(stream));
  assert_row(y, 2);
  work.fails = true;
  hetra_status status = hetra_graph_run(graph, 1, &input, 1, &output, stream, NULL);
  if (status == HETRA_OK && stream) status = hetra_stream_synchronize(stream);
  assert_true(status != HETRA_OK);
  assert_contains(hetra_error_message(), "\"work\"");
  hetra_graph_release(graph);
  hetra_stream_release(streams[1]);
}

TEST(a_run_with_no_future_is_work_of_its_stream_and_fails_as_that_does) {
  for (int mode = 0; mode < 4; mode++) run_ranks((job){run_without_a_future, 1, .context = &mode});
}

static hetra_status run_own_graph(void *graph, const hetra_view *inputs, const hetra_view *outputs,
                                  hetra_stream *stream) {
  hetra_stream *current;
  HETRA_TRY(hetra_current_stream(hetra_cpu(0), &current));
  assert_ptr_equal(current, stream);
  return hetra_graph_run(*(hetra_graph **)graph, 0, inputs, 0, outputs, NULL, NULL);
}

TEST(a_function_finds_its_stream_current_and_is_refused_its_own_graph) {
  hetra_graph *graph;
  sketch *b = new_sketch(NULL);
  NODE(b, "again", FUNCTION, .function = run_own_graph, .context = &graph);
  graph = compile(b);
  hetra_stream *streams[2] = {new_stream()};
  assert_ok(hetra_default_stream(hetra_cpu(0), &streams[1]));
  HETRA_SCOPED_STREAM_GUARD(guard);
  assert_ok(hetra_stream_guard_enter(&guard, streams[0]));
  FOR_EACH (stream, streams) {
    trial run;
    assert_ok(hetra_graph_run(graph, 0, NULL, 0, NULL, *stream, &run.future));
    assert_fails(finish(&run), HETRA_ERROR_BUSY, "own function");
  }
  hetra_stream_guard_leave(&guard);
  hetra_stream_release(streams[0]);
  hetra_graph_release(graph);
}

TEST(an_output_is_refused_exactly_when_it_shares_memory_with_another_argument) {
  enum { EACH = 4, ROOM = 36 * WIDTH };
  sketch *b = new_sketch(NULL);
  for (int i = 0; i < EACH; i++) NODE(b, "copy", COPY, {INPUT(b, "x")}, {OUTPUT(b, "y")});
  hetra_graph *graph = compile(b);
  float memory[ROOM] = {0};
  generator random = seeded(0);
  for (int round = 0; round < 2000; round++) {
    hetra_view views[2 * EACH];
    int64_t starts[2 * EACH];
    bool shares = false;
    for (int i = 0; i < 2 * EACH; i++) {
      starts[i] = random_between(&random, 0, ROOM - WIDTH);
      views[i] = hetra_view_1d(memory + starts[i], HETRA_F32, WIDTH);
      for (int j = 0; i >= EACH && j < i; j++) shares |= llabs(starts[i] - starts[j]) < WIDTH;
    }
    assert_int_equal(hetra_graph_run(graph, EACH, views, EACH, views + EACH, NULL, NULL),
                     shares ? HETRA_ERROR_INVALID_ARGUMENT : HETRA_OK);
  }
  hetra_graph_release(graph);
}

TEST(bad_arguments_are_refused_by_name_before_anything_runs) {
  float memory[5][WIDTH] = {{0}};
  hetra_view rows[5];
  for (int i = 0; i < 5; i++) rows[i] = hetra_view_1d(memory[i], HETRA_F32, WIDTH);
  probe step = {0};
  sketch *b = sketch_step(&step);
  hetra_value weight;
  assert_ok(hetra_graph_add_constant(b, "weight", &rows[4], &weight));
  NODE(b, "copy", COPY, {weight}, {OUTPUT(b, "z")});
  hetra_graph *graph = compile(b);
#define RUN(x, y, z) hetra_graph_run(graph, 1, &(x), 2, (hetra_view[]){y, z}, NULL, NULL)
  assert_invalid(hetra_graph_run(graph, 1, rows, 1, rows + 1, NULL, NULL), "1 outputs", "1 and 2");
  assert_invalid(hetra_graph_run(graph, 1, NULL, 2, rows, NULL, NULL), "NULL");
  hetra_view brief = hetra_view_1d(memory[0], HETRA_F32, 5), repeated = rows[1], astride = rows[3];
  repeated.strides[0] = 0;
  astride.offset = sizeof(float);
  assert_invalid(RUN(brief, rows[1], rows[2]), "x is f32[5]", "f32[16]");
  assert_invalid(RUN(rows[0], hetra_view_1d(memory[1], HETRA_I32, WIDTH), rows[2]), "y is i32");
  assert_invalid(RUN(rows[0], repeated, rows[2]), "y is written");
  assert_invalid(RUN(rows[0], rows[0], rows[2]), "x overlaps y");
  assert_invalid(RUN(rows[0], rows[1], rows[1]), "y overlaps z");
  assert_invalid(RUN(rows[0], rows[4], rows[2]), "weight overlaps y");
  assert_invalid(RUN(rows[0], rows[1], astride), "weight overlaps z");
  assert_int_equal(step.entered, 0);
  assert_ok(RUN(rows[4], rows[1], rows[2]));
  assert_row(memory[1], 1);
  hetra_graph_release(graph);
}

// Columns of one matrix, as the arguments of each kind of transfer.
static void transfer_columns(member *self) {
  float matrix[2 * WIDTH][5] = {{0}};
  hetra_view columns[5];
  for (int i = 0; i < 5; i++) {
    columns[i] = hetra_view_1d(&matrix[0][i], HETRA_F32, i == 4 ? 2 * WIDTH : WIDTH);
    columns[i].strides[0] = 5;
  }
  for (int i = 0; i < WIDTH; i++) matrix[i][0] = (float)(i + 100 * self->rank);
  sketch *b = new_sketch(self->group);
  hetra_value x = INPUT(b, "x");
  NODE(b, "pass", SEND, {x}, .peer = 1 - self->rank);
  NODE(b, "take", RECEIVE, {0}, {OUTPUT(b, "theirs")}, .peer = 1 - self->rank);
  NODE(b, "reduce", ALL_REDUCE, {x}, {OUTPUT(b, "sum")});
  NODE(b, "share", BROADCAST, {x}, {OUTPUT(b, "second")}, .peer = 1);
  NODE(b, "gather", ALL_GATHER, {x}, {declare(b, "both", HETRA_VALUE_OUTPUT, columns[4].shape[0])});
  hetra_graph *graph = compile(b);
  trial run;
  assert_ok(hetra_graph_run(graph, 1, columns, 4, columns + 1, NULL, &run.future));
  assert_ok(finish(&run));
  for (int i = 0; i < WIDTH; i++) {
    assert_true(matrix[i][1] == (float)(i + 100 - 100 * self->rank));
    assert_true(matrix[i][2] == (float)(2 * i + 100) && matrix[i][3] == (float)(i + 100));
    assert_true(matrix[i][4] == (float)i && matrix[WIDTH + i][4] == (float)(i + 100));
  }
  hetra_graph_release(graph);
}

TEST(arguments_may_be_strided_and_interleaved) { run_threads(2, transfer_columns); }

TEST(a_run_keeps_its_tensors_alive_and_an_empty_graph_runs) {
  hetra_tensor *weight = constant_tensor(HETRA_F32, WIDTH, 10);
  hetra_tensor *x = constant_tensor(HETRA_F32, WIDTH, 1), *y = constant_tensor(HETRA_F32, WIDTH, 0);
  sketch *b = new_sketch(NULL);
  hetra_value constant;
  assert_ok(hetra_graph_add_constant(b, "weight", hetra_tensor_view(weight), &constant));
  STEP(b, "step", NULL, OUTPUT(b, "y"), INPUT(b, "x"), constant);
  hetra_graph *graph = compile(b);
  hetra_stream *stream = new_stream();
  gate closed = 0;
  block_until_open(stream, &closed);
  trial run;
  assert_ok(hetra_graph_run(graph, 1, hetra_tensor_view(x), 1, hetra_tensor_view(y), stream,
                            &run.future));
  hetra_tensor_release(weight);
  hetra_tensor_release(x);
  hetra_graph_release(graph);
  hetra_tensor *squatters[2];
  FOR_EACH (each, squatters) *each = constant_tensor(HETRA_F32, WIDTH, 99);
  open_gate(&closed);
  assert_ok(finish(&run));
  assert_true(first_value(hetra_tensor_view(y)) == 12);
  FOR_EACH (each, squatters) hetra_tensor_release(*each);
  hetra_tensor_release(y);
  hetra_stream_release(stream);

  graph = compile(new_sketch(NULL));
  assert_ok(hetra_graph_run(graph, 0, NULL, 0, NULL, NULL, &run.future));
  assert_ok(finish(&run));
  hetra_graph_release(graph);
}

static hetra_status note_version(void *version, const hetra_view *inputs, const hetra_view *outputs,
                                 hetra_stream *stream) {
  uint64_t now = hetra_view_version(inputs);
  assert_true(now > *(uint64_t *)version);
  *(uint64_t *)version = now;
  return add_one(NULL, inputs, outputs, stream);
}

// Otherwise a cache that is keyed on versions would give one run another's results.
TEST(what_a_function_writes_gets_a_new_version) {
  sketch *b = new_sketch(NULL);
  hetra_value half = BETWEEN(b, "half");
  uint64_t version = 0;
  STEP(b, "write", NULL, half, INPUT(b, "x"));
  NODE(b, "read", FUNCTION, {half}, {OUTPUT(b, "y")}, .function = note_version,
       .context = &version);
  hetra_graph *graph = compile(b);
  for (int i = 0; i < 3; i++) assert_gives(graph, 1, 3);
  hetra_graph_release(graph);
}

static void use_inherited(void *graph) {
  trial run;
  assert_fails(try_start(&run, graph, 1, 1, NULL), HETRA_ERROR_INVALID_STATE, "fork");
  hetra_graph_release(graph);
  graph = compile(sketch_step(NULL));
  assert_gives(graph, 1, 2);
  hetra_graph_release(graph);
}

static void fork_midway(member *self) {
  atomic_int permits = 0;
  probe work = {.awaits = &permits};
  hetra_graph *graph = compile(sketch_ring(self->group, &work));
  assert_process_succeeds(start_process(use_inherited, graph));
  trial run;
  start(&run, graph, 1, NULL);
  await_count(&work.entered, 1);
  assert_process_succeeds(start_process(use_inherited, graph));
  atomic_store(&permits, 2);
  assert_ok(finish(&run));
  assert_gives(graph, 2, 6);
  hetra_graph_release(graph);
}

TEST(a_forked_child_is_refused_the_graph_and_disturbs_nothing) { run_processes(2, fork_midway); }
