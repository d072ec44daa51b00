// Collectives among streams, threads and other groups.
#include "comm/group/group.h"
#include "support/ranks.h"
#include "support/streams.h"

#define NORM HETRA_PATTERN_RESIDUAL_RMS_NORM

static void delayed_equal_calls(member *self) {
  generator delays = seeded(1000 + (uint64_t)self->rank);
  recipe from = {.dtype = HETRA_BF16, .tokens = 5, .hidden = 200};
  for (int call = 0; call < 200; call++) {
    from.algorithm = (hetra_algorithm)(call % 3);
    if (random_between(&delays, 0, 2) == 0)
      sleep_for(1e-6 * (double)random_between(&delays, 0, 1000));
    check_pattern(self, call % 2 ? NORM : HETRA_PATTERN_ALL_REDUCE, from);
  }
}

TEST(equal_calls_give_the_same_bits_on_all_ranks_whatever_the_delays) {
  run_processes(4, delayed_equal_calls);
}

static void random_calls(member *self) {
  generator shapes = seeded(0);
  uint32_t first_step = self->group->channel.step;
  assert_true(first_step > UINT32_MAX - 1000);
  for (uint64_t call = 0; call < 10000; call++) {
    bool large = random_between(&shapes, 0, 999) == 0;
    recipe from = {.variant = call};
    from.dtype = arithmetic_dtypes[random_between(&shapes, 0, 2)];
    from.tokens = random_between(&shapes, 0, large ? 30 : 4);
    from.hidden = random_between(&shapes, 1, large ? 4000 : 40);
    from.layout = random_between(&shapes, 0, 3) ? DENSE : LAYOUT_COUNT;
    from.aliasing = (aliasing)random_between(&shapes, SEPARATE, CROSSED);
    from.algorithm = (hetra_algorithm)random_between(&shapes, 0, 2);
    if (self->rank == 1 && call % 16 == 0) sleep_for(1e-4);
    check_pattern(self, (hetra_pattern)random_between(&shapes, 0, 1), from);
    if (random_between(&shapes, 0, 9) == 0) assert_ok(hetra_barrier(self->group, NULL));
  }
  assert_true(self->group->channel.step < first_step);
}

TEST(ten_thousand_random_calls_with_a_slow_rank_cross_the_step_counters_wrap) {
  run_threads(3, random_calls);
}

TEST(ten_thousand_random_calls_between_two_processes_cross_the_step_counters_wrap) {
  run_processes(2, random_calls);
}

typedef struct traffic {
  hetra_group *group;
  int salt;
} traffic;

static void *keep_busy(void *argument) {
  const traffic *mine = argument;
  hetra_workspace *workspace = NULL;
  assert_ok(hetra_workspace_create(mine->group, NULL, &workspace));
  // The same shapes in every group, so that only the sums can tell if they mix.
  for (int round = 0; round < 200; round++) {
    assert_ok(sum_and_check(workspace, 1 + round * 7, mine->salt + round));
  }
  hetra_workspace_release(workspace);
  hetra_group_release(mine->group);
  return NULL;
}

typedef struct named_traffic {
  const member *self;
  const char *name;
  int salt;
} named_traffic;

static void *form_and_keep_busy(void *argument) {
  const named_traffic *plan = argument;
  const member *self = plan->self;
  hetra_group_options options = {sizeof options, .name = plan->name};
  traffic mine = {.salt = plan->salt};
  assert_ok(hetra_group_create_with_id(&self->id, self->rank, self->size, &options, &mine.group));
  return keep_busy(&mine);
}

static void several_groups(member *self) {
  int salt = *(int *)self->context;
  named_traffic first = {self, "first", salt + 100}, second = {self, "second", salt + 200};
  pthread_t threads[] = {start_thread(form_and_keep_busy, &first),
                         start_thread(form_and_keep_busy, &second)};
  if (self->rank != 1) {
    traffic ends = {.salt = salt + 300};
    assert_ok(hetra_group_create_subgroup(self->group, 2, (int32_t[]){2, 0}, NULL, &ends.group));
    keep_busy(&ends);
  }
  FOR_EACH (thread, threads) join_thread(*thread);
  assert_group_works(self->group);
}

TEST(two_groups_of_the_same_ranks_a_subgroup_and_a_second_job_do_not_mix) {
  member *first = start_ranks((job){several_groups, 3, .processes = true, .context = &(int){0}});
  member *second = start_ranks((job){several_groups, 3, .processes = true, .context = &(int){500}});
  finish_ranks(first);
  finish_ranks(second);
}

static problem *numbered_problem(const member *self, uint64_t number) {
  return problem_create((recipe){HETRA_F16, 3, 50, .variant = number}, self->rank, self->size);
}

static void queue_ahead_of_peers(member *self) {
  hetra_stream *stream = new_stream();
  problem *calls[20];
  // Rank 1 makes no call until rank 0 has made all of its own and let go of everything.
  if (self->rank == 1) plain_barrier(self);
  for (size_t i = 0; i < COUNT_OF(calls); i++) {
    calls[i] = numbered_problem(self, i);
    assert_ok(hetra_all_reduce_pattern(self->workspace, HETRA_PATTERN_RESIDUAL_RMS_NORM,
                                       &calls[i]->fusion, stream));
    memset(&calls[i]->norm, 0xff, sizeof calls[i]->norm);
  }
  hetra_workspace_close(self->workspace);
  leave_group(self);
  if (self->rank == 0) {
    assert_false(stream_is_idle(stream));
    plain_barrier(self);
  }
  assert_ok(hetra_stream_synchronize(stream));
  FOR_EACH (call, calls) problem_finish(*call, NORM);
  hetra_stream_release(stream);
}

TEST(queued_calls_wait_for_no_peer_and_outlive_the_workspace_and_group) {
  run_threads(2, queue_ahead_of_peers);
}

static void call_on_any_stream(member *self) {
  hetra_stream *streams[] = {new_stream(), new_stream(), NULL};
  generator random = seeded(1000 + (uint64_t)self->rank);
  problem *calls[200];
  for (size_t i = 0; i < COUNT_OF(calls); i++) calls[i] = numbered_problem(self, i);
  FOR_EACH (call, calls) {
    hetra_stream *stream = streams[random_between(&random, 0, 2)];
    assert_ok(hetra_all_reduce_pattern(self->workspace, HETRA_PATTERN_RESIDUAL_RMS_NORM,
                                       &(*call)->fusion, stream));
  }
  FOR_EACH (stream, streams) {
    assert_ok(hetra_stream_synchronize(*stream));
    hetra_stream_release(*stream);
  }
  FOR_EACH (call, calls) problem_finish(*call, NORM);
}

TEST(a_groups_calls_run_in_the_order_made_whatever_their_streams) {
  run_threads(2, call_on_any_stream);
  run_threads(3, call_on_any_stream);
}

// The interrupt hook runs on a thread that is inside a call.
static bool note_waiting(void *waits) {
  atomic_fetch_add((atomic_int *)waits, 1);
  return false;
}

static void *enter_barrier(void *group) {
  assert_ok(hetra_barrier(group, NULL));
  return NULL;
}

static void call_from_two_threads(member *self) {
  atomic_int waits = 0;
  self->job.options.interrupt = note_waiting;
  self->job.options.interrupt_context = &waits;
  join_group(self);
  if (self->rank == 0) {
    waits = 0;
    pthread_t inside = start_thread(enter_barrier, self->group);
    await_count(&waits, 1);
    assert_fails(sum_and_check(self->workspace, 8, 0), HETRA_ERROR_BUSY, "another thread");
    assert_ok(hetra_group_status(self->group));
    plain_barrier(self);
    join_thread(inside);
  } else {
    plain_barrier(self);
    enter_barrier(self->group);
  }
  assert_ok(sum_and_check(self->workspace, 8, 0));
}

TEST(a_call_is_refused_while_another_thread_is_inside_one) {
  run_ranks((job){call_from_two_threads, 2, .ungrouped = true});
}

static void fail_before_the_call(member *self) {
  hetra_stream *stream = new_stream();
  if (self->rank == 1) assert_ok(hetra_stream_launch(stream, give_up, "the producer failed"));
  hetra_status status = hetra_barrier(self->group, stream);
  if (status == HETRA_OK) status = hetra_stream_synchronize(stream);
  assert_fails(status, HETRA_ERROR_ABORTED, "the producer failed", self->rank == 0 ? "rank 1" : "");
  plain_barrier(self);
  hetra_stream_release(stream);
}

TEST(a_call_that_a_failed_stream_skips_fails_its_peers_with_the_cause) {
  run_threads(2, fail_before_the_call);
}

static void overtake_a_blocked_stream(member *self) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  assert_ok(hetra_barrier(self->group, stream));
  assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_TIMEOUT, "another stream");
  open_gate(&held);
  assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_TIMEOUT, "another stream");
  hetra_stream_release(stream);
}

TEST(a_call_behind_one_on_a_blocked_stream_times_out_and_says_why) {
  run_ranks((job){overtake_a_blocked_stream, 1, .options.timeout_seconds = 0.1});
}

static hetra_status dawdle(void *unused) {
  (void)unused;
  sleep_for(0.05);
  return HETRA_OK;
}

static void follow_a_long_queue(member *self) {
  hetra_stream *stream = new_stream();
  for (int i = 0; i < 50; i++) {
    assert_ok(hetra_stream_launch(stream, dawdle, NULL));
    assert_ok(hetra_barrier(self->group, stream));
  }
  assert_ok(hetra_barrier(self->group, NULL));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

TEST(a_call_behind_others_that_keep_finishing_does_not_time_out) {
  run_ranks((job){follow_a_long_queue, 1, .options.timeout_seconds = 2});
}

static void follow_a_call_that_waits(member *self) {
  if (self->rank == 0) {
    hetra_stream *stream = new_stream();
    for (int i = 0; i < 4; i++) assert_ok(hetra_stream_launch(stream, dawdle, NULL));
    assert_ok(hetra_barrier(self->group, stream));
    assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_TIMEOUT, "waiting for rank 1");
    assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_TIMEOUT, "waiting for rank 1");
    hetra_stream_release(stream);
  }
  plain_barrier(self);
}

TEST(a_call_behind_one_that_waits_for_a_late_rank_names_that_rank) {
  run_ranks((job){follow_a_call_that_waits, 2, .options.timeout_seconds = 2});
}
