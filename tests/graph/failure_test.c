// Failures of nodes, streams and peers.
#include "sketch.h"
#include "support/allocations.h"

static void fail_one_branch(member *self) {
  probe faulty = {.fails = true}, child = {0}, follower = {0}, sibling = {0};
  sketch *b = new_sketch(self->group);
  hetra_value x = INPUT(b, "x"), half = BETWEEN(b, "half");
  int32_t first = STEP(b, "faulty", &faulty, half, x);
  STEP(b, "child", &child, OUTPUT(b, "y0"), half);
  assert_ok(
      hetra_graph_add_dependency(b, first, STEP(b, "follower", &follower, OUTPUT(b, "y1"), x)));
  STEP(b, "sibling", &sibling, OUTPUT(b, "y2"), x);
  hetra_graph *graph = compile(b);
  hetra_stream *stream = new_stream();
  trial run = {0};
  assert_ok(try_start(&run, graph, 1, 3, stream));
  assert_fails(finish(&run), HETRA_ERROR_SYSTEM, "node \"faulty\" failed: the disk is on fire");
  assert_true(!child.entered && !follower.entered);
  assert_row(run.y[0], UNTOUCHED);
  assert_row(run.y[2], 2);

  faulty.fails = false;
  assert_ok(try_start(&run, graph, 1, 3, stream));
  assert_ok(finish(&run));
  assert_row(run.y[0], 3);
  assert_group_works(self->group);
  hetra_stream_release(stream);
  hetra_graph_release(graph);
}

TEST(without_transfers_a_failure_skips_its_dependents_and_harms_nothing_else) {
  run_threads(2, fail_one_branch);
}

static void fail_before_sending(member *self) {
  probe faulty = {.fails = self->rank == 1};
  sketch *b = new_sketch(self->group);
  hetra_value half = BETWEEN(b, "half"), y = OUTPUT(b, "y");
  STEP(b, "faulty", &faulty, half, INPUT(b, "x"));
  if (self->rank == 1) NODE(b, "pass", SEND, {half}, .peer = 0);
  if (self->rank == 0) NODE(b, "take", RECEIVE, {0}, {y}, .peer = 1);
  if (self->rank != 0) NODE(b, "keep", COPY, {half}, {y});
  hetra_graph *graph = compile(b);
  plain_barrier(self);
  trial run = {0};
  // Rank 2 is outside the graph, waiting in a call of its own.
  hetra_status status =
      self->rank == 2 ? hetra_barrier(self->group, NULL) : try_start(&run, graph, 1, 1, NULL);
  if (status == HETRA_OK) status = finish(&run);
  assert_fails(status, self->rank == 1 ? HETRA_ERROR_SYSTEM : HETRA_ERROR_ABORTED, "\"faulty\"",
               "on fire", self->rank == 1 ? "node" : "rank 1");
  plain_barrier(self);
  assert_fails(try_start(&run, graph, 1, 1, NULL), HETRA_ERROR_ABORTED, "rank 1", "\"faulty\"");
  hetra_graph_release(graph);
}

TEST(with_transfers_a_failure_aborts_the_group_and_tells_every_rank_why) {
  run_threads(3, fail_before_sending);
}

static hetra_stream *failed_stream(gate *closed) {
  hetra_stream *stream = new_stream();
  if (closed) block_until_open(stream, closed);
  assert_ok(hetra_stream_launch(stream, give_up, "no input today"));
  if (!closed) assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_ABORTED, "no input");
  return stream;
}

static void follow_failed_stream(member *self) {
  int mode = *(int *)self->context;
  probe work = {0};
  hetra_graph *graph =
      compile_with(sketch_ring(self->group, &work), (hetra_graph_options){.no_overlap = mode & 1});
  plain_barrier(self);
  gate closed = 0;
  hetra_stream *stream = self->rank ? NULL : failed_stream(mode & 2 ? &closed : NULL);
  trial run = {0};
  hetra_status status = try_start(&run, graph, 1, 1, stream);
  open_gate(&closed);
  assert_fails(status == HETRA_OK ? finish(&run) : status, HETRA_ERROR_ABORTED, "no input today");
  if (self->rank == 0) assert_int_equal(work.entered, 0);
  hetra_stream_release(stream);
  hetra_graph_release(graph);
}

TEST(a_stream_that_has_failed_or_will_cancels_the_run_on_every_rank) {
  for (int mode = 0; mode < 4; mode++) run_ranks((job){follow_failed_stream, 2, .context = &mode});
}

TEST(a_cancelled_run_does_not_let_the_next_overtake_the_one_before) {
  atomic_int permits = 0;
  probe step = {.awaits = &permits};
  hetra_graph *graph = compile(sketch_step(&step));
  gate closed = 0;
  hetra_stream *streams[] = {new_stream(), failed_stream(&closed), new_stream()};
  trial runs[3];
  for (int i = 0; i < 3; i++) start(&runs[i], graph, (float)i, streams[i]);
  await_count(&step.entered, 1);
  open_gate(&closed);
  sleep_for(0.05);
  assert_int_equal(step.entered, 1);
  atomic_store(&permits, 2);
  assert_ok(finish(&runs[0]));
  assert_fails(finish(&runs[1]), HETRA_ERROR_ABORTED, "could not run", "no input today");
  assert_ok(finish(&runs[2]));
  assert_row(runs[2].y[0], 3);
  FOR_EACH (stream, streams) hetra_stream_release(*stream);
  hetra_graph_release(graph);
}

// `order` is a permutation of four releases, in the factorial number system.
static void release_in_order(member *self) {
  int order = *(int *)self->context;
  // The lanes may outlast this function.
  static atomic_int permits[48];
  static probe works[48];
  static trial trials[48][3];
  works[order] = (probe){.awaits = &permits[order], .fails = true};
  hetra_graph *graph = compile_with(sketch_ring(self->group, &works[order]),
                                    (hetra_graph_options){.no_overlap = order >= 24});
  hetra_stream *stream = new_stream();
  hetra_event *event = new_event(0);
  FOR_EACH (run, trials[order]) start(run, graph, 1, stream);
  assert_ok(hetra_future_wait(trials[order][1].future, stream, NULL));
  assert_ok(hetra_event_record(event, stream));
  hetra_future *last = hetra_future_retain(trials[order][2].future);
  int left[] = {0, 1, 2, 3};
  for (int count = 4, digits = order; count > 0; digits /= count--) {
    if (count == 2) atomic_store(&permits[order], 3);
    switch (left[digits % count]) {
      case 0: hetra_graph_release(graph); break;
      case 1: hetra_stream_release(stream); break;
      case 2: hetra_event_release(event); break;
      default: FOR_EACH (run, trials[order]) hetra_future_release(run->future);
    }
    left[digits % count] = left[count - 1];
  }
  assert_true(hetra_future_synchronize(last, TIMEOUT_SECONDS, NULL) != HETRA_OK);
  assert_contains(hetra_error_message(), "\"work\"", "on fire");
  hetra_future_release(last);
  memset(trials[order], 0, sizeof trials[order]);
}

TEST(a_graph_that_fails_with_futures_unwaited_can_be_released_in_any_order) {
  int descriptors = count_entries("/proc/self/fd");
  for (int order = 0; order < 48; order++) run_ranks((job){release_in_order, 1, .context = &order});
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
  assert_int_equal(mapped_memfd_bytes(), 0);
}

typedef struct demise {
  bool no_overlap;
  atomic_int ready;
} demise;

static void outlive_peer(member *self) {
  demise *plan = self->context;
  hetra_graph *graph = compile_with(sketch_ring(self->group, NULL),
                                    (hetra_graph_options){.no_overlap = plan->no_overlap});
  hetra_stream *stream = new_stream();
  trial before, during = {0};
  start(&before, graph, 1, stream);
  assert_ok(hetra_future_synchronize(before.future, TIMEOUT_SECONDS, NULL));
  if (self->rank == 0) start(&during, graph, 1, stream);
  atomic_fetch_add(&plan->ready, 1);
  if (self->rank == 1) sleep_for(TIMEOUT_SECONDS);
  assert_fails(finish(&during), HETRA_ERROR_PEER_DIED, "node \"", "rank 1 died");
  assert_true(try_start(&during, graph, 1, 1, stream) != HETRA_OK);
  assert_contains(hetra_error_message(), "rank 1 died");
  hetra_graph_release(graph);
  hetra_stream_release(stream);
  assert_ok(finish(&before));
  assert_row(before.y[0], 4);
}

TEST(a_peers_death_fails_the_runs_that_need_it_and_spares_finished_ones) {
  for (int mode = 0; mode < 2; mode++) {
    demise *plan = shared_zeroed(sizeof *plan);
    plan->no_overlap = mode;
    member *ranks = start_ranks((job){outlive_peer, 2, true, .context = plan});
    await_count(&plan->ready, 2);
    kill_rank(&ranks[1]);
    finish_ranks(ranks);
  }
}

static void lose_interest(member *self) {
  hetra_graph *graph = compile(sketch_ring(self->group, NULL));
  plain_barrier(self);
  if (self->rank == 0) {
    trial run;
    start(&run, graph, 1, NULL);
    assert_fails(finish(&run), HETRA_ERROR_PEER_LEFT, "node \"", "rank 1");
  }
  hetra_graph_release(graph);
  plain_barrier(self);
}

TEST(a_peer_that_releases_its_graph_is_not_waited_for) { run_threads(2, lose_interest); }

// The first run is the one that allocates.
static void run_short_of_memory(member *self) {
  int64_t *successes = self->context;
  hetra_graph *graph = compile(sketch_ring(self->group, NULL));
  hetra_stream *stream = new_stream();
  gate closed = 0;
  block_until_open(stream, &closed);
  trial run = {0};
  fail_allocation_after(*successes);
  hetra_status status = try_start(&run, graph, 1, 1, stream);
  bool failed = allocation_did_fail();
  open_gate(&closed);
  if (status == HETRA_OK) status = finish(&run);
  assert_int_equal(status, failed ? HETRA_ERROR_OUT_OF_MEMORY : HETRA_OK);
  assert_row(run.y[0], failed && run.y[0][0] == UNTOUCHED ? UNTOUCHED : 4);
  *successes = failed ? *successes + 1 : -1;
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
  hetra_graph_release(graph);
}

TEST(a_first_run_that_is_short_of_memory_fails_cleanly) {
  for (int64_t successes = 0; successes >= 0;) {
    run_ranks((job){run_short_of_memory, 1, .context = &successes});
  }
}
