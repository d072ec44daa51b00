// How teams meet, share out a call and fail, and the bits that they give.
#include "comm/group/call.h"
#include "support/allocations.h"
#include "support/teams.h"

// ---- A call that only notes who ran its lanes

typedef struct roll {
  pthread_t threads[HETRA_MAX_LANES];
  atomic_int lanes_run;
  int32_t failing_lane;  // if not 0
} roll;

typedef struct roll_call {
  hetra_call call;
  roll *roll;
} roll_call;

static hetra_status answer(hetra_channel *channel, const hetra_call *call) {
  roll *to = ((const roll_call *)call)->roll;
  to->threads[channel->lane] = pthread_self();
  atomic_fetch_add(&to->lanes_run, 1);
  if (to->failing_lane && channel->lane == to->failing_lane) {
    return hetra_fail(HETRA_ERROR_SYSTEM, "this lane broke");
  }
  return hetra_channel_exchange(channel);
}

static hetra_status call_the_roll(hetra_group *group, int64_t kib, roll *to, hetra_stream *stream) {
  hetra_description what = {HETRA_COLLECTIVE_ALL_REDUCE, HETRA_U8, .rows = kib, .columns = 1024};
  roll_call all = {{group, what, .body = answer, .is_divisible = true}, to};
  return hetra_call_submit(&all.call, sizeof all, NULL, stream);
}

static void assert_threads_shared(const roll *taken, int lanes) {
  assert_int_equal(taken->lanes_run, lanes);
  for (int i = 0; i < lanes; i++) {
    for (int j = 0; j < i; j++) assert_false(pthread_equal(taken->threads[i], taken->threads[j]));
  }
}

typedef struct outing {
  int32_t sizes[2];
  int64_t kib;
  int lanes;
  roll rolls[2];
} outing;

static void join_in(const teammate *self) {
  outing *plan = self->context;
  assert_ok(
      call_the_roll(self->rank->group, plan->kib, &plan->rolls[self->rank->rank], self->stream));
}

static void bring_own_threads(member *self) {
  outing *plan = self->context;
  run_team(self, plan->sizes[self->rank], join_in, plan);
  assert_threads_shared(&plan->rolls[self->rank], plan->lanes);
}

static void use_built_in_threads(member *self) {
  outing *plan = self->context;
  assert_ok(hetra_group_start_team(self->group, plan->sizes[self->rank]));
  assert_ok(call_the_roll(self->group, plan->kib, &plan->rolls[self->rank], NULL));
  assert_threads_shared(&plan->rolls[self->rank], plan->lanes);
}

TEST(a_call_has_as_many_lanes_as_its_size_and_the_smallest_team_allow) {
  const outing outings[] = {{{4, 4}, 1024, 4}, {{5, 3}, 1024, 3}, {{1, 4}, 1024, 1},
                            {{4, 4}, 128, 1},  {{8, 8}, 160, 5},  {{20, 17}, 4096, 16}};
  FOR_EACH (each, outings) {
    outing own = *each, built_in = *each;
    run_ranks((job){bring_own_threads, 2, .context = &own});
    run_ranks((job){use_built_in_threads, 2, .context = &built_in});
  }
}

// ---- Results

typedef struct shared_problem {
  hetra_pattern pattern;
  problem *problem;
} shared_problem;

static void solve_together(const teammate *self) {
  const shared_problem *task = self->context;
  assert_ok(hetra_all_reduce_pattern(self->rank->workspace, task->pattern, &task->problem->fusion,
                                     self->stream));
}

// Rank 0 has a built-in team, and the others bring theirs.
static void check_with_teams(member *self, hetra_pattern pattern, recipe from) {
  shared_problem task = {pattern,
                         problem_create(recipe_for(pattern, from), self->rank, self->size)};
  run_team(self, self->rank == 0 ? 1 : 2 + self->rank, solve_together, &task);
  problem_finish(task.problem, pattern);
}

static void check_every_pattern_with_teams(member *self) {
  if (self->rank == 0) assert_ok(hetra_group_start_team(self->group, 4));
  for (hetra_pattern pattern = 0; pattern < 12; pattern += SLOWED ? 3 : 1) {
    hetra_dtype dtype = arithmetic_dtypes[pattern % 3];
    check_with_teams(self, pattern,
                     (recipe){dtype, 131, 512, .algorithm = forced_algorithms[pattern % 2]});
    check_with_teams(self, pattern,
                     (recipe){dtype, 17, 4096, .sharded = true,
                              .zero_copy = pattern % 2 ? self->workspace : NULL});
  }
  // Fewer rows than lanes.
  check_with_teams(
      self, HETRA_PATTERN_ALL_REDUCE,
      (recipe){HETRA_F32, 1, 50001, .aliasing = IN_PLACE, .zero_copy = self->workspace});
  check_with_teams(self, HETRA_PATTERN_RESIDUAL_RMS_NORM, (recipe){HETRA_F32, 1, 50001});
  check_with_teams(self, HETRA_PATTERN_RESIDUAL_RMS_NORM,
                   (recipe){HETRA_F32, 2, 50001, .sharded = true});
}

TEST(teams_of_any_size_give_the_references_bits) {
  for (int32_t size = 1; size <= 3; size++) run_threads(size, check_every_pattern_with_teams);
}

static void check_one_pattern_with_teams(member *self) {
  check_with_teams(self, HETRA_PATTERN_RESIDUAL_RMS_NORM, (recipe){HETRA_BF16, 17, 4096});
}

TEST(a_team_may_call_on_a_group_that_spans_hosts) {
  run_across_hosts(check_one_pattern_with_teams);
}

// ---- Joining

enum { ROUNDS = SLOWED ? 100 : 400, CREW = 3 };

// No barrier separates a member's write from the call, or the call from its read.
static void pass_own_element(const teammate *self) {
  float(*values)[CREW] = self->context;
  for (int round = 0; round < ROUNDS; round++) {
    float *row = values[round % 2];
    row[self->index] = (float)(round + self->index);
    hetra_view view = hetra_view_1d(row, HETRA_F32, CREW);
    assert_ok(all_reduce(self->rank->workspace, view, self->stream));
    int next = (self->index + 1) % CREW;
    assert_true(row[next] == (float)(self->rank->size * (round + next)));
  }
}

static void pass_elements(member *self) {
  float values[2][CREW];
  run_team(self, CREW, pass_own_element, values);
}

TEST(a_call_starts_when_all_members_have_come_and_ends_for_all_together) {
  run_threads(2, pass_elements);
}

static void call_and_let_go(const teammate *self) {
  hetra_group *group = self->context;
  assert_ok(hetra_barrier(group, self->stream));
  if (self->index == self->size - CREW) hetra_group_release(group);
}

TEST(any_member_may_release_the_group_as_soon_as_its_own_call_returns) {
  for (int round = 0; round < 10; round++) {
    hetra_group *group;
    assert_ok(hetra_group_create(NULL, &group));
    run_team(NULL, CREW + round % 2, call_and_let_go, group);
  }
}

static void one_stays_away(const teammate *self) {
  int32_t absent = *(int32_t *)self->context;
  if (self->index == absent) return;
  assert_fails(hetra_barrier(self->rank->group, self->stream), HETRA_ERROR_TIMEOUT,
               "waiting for member", "team of 2", FORMATTED("member %d", absent), "barrier");
}

static void miss_a_member(member *self) { run_team(self, 2, one_stays_away, self->context); }

TEST(a_member_that_does_not_come_is_named_after_the_timeout) {
  for (int32_t absent = 0; absent < 2; absent++) {
    run_ranks((job){miss_a_member, 1, .options.timeout_seconds = 0.5, .context = &absent});
  }
}

static void last_calls_otherwise(const teammate *self) {
  hetra_group *group = self->rank->group;
  float value = 0;
  hetra_view view = hetra_view_1d(&value, HETRA_F32, 1);
  assert_fails(self->index == 2 ? hetra_broadcast(group, &view, 0, self->stream)
                                : hetra_barrier(group, self->stream),
               HETRA_ERROR_MISMATCH, "member 0 of 3 called barrier",
               "member 2 of 3 called broadcast");
}

static void last_counts_otherwise(const teammate *self) {
  hetra_stream *stream;
  assert_ok(hetra_team_stream(hetra_cpu(0), self->index, self->index == 2 ? 4 : 3, &stream));
  assert_fails(hetra_barrier(self->rank->group, stream), HETRA_ERROR_MISMATCH, "member 0 of 3",
               "member 2 of 4");
}

static float rows[3][8];

static void last_has_its_own_output(const teammate *self) {
  hetra_view input = hetra_view_1d(rows[0], HETRA_F32, 8);
  hetra_view output = hetra_view_1d(rows[1 + (self->index == 2)], HETRA_F32, 8);
  assert_fails(hetra_all_reduce(self->rank->group, &input, &output, HETRA_SUM, self->stream),
               HETRA_ERROR_MISMATCH, "members 0 and 2 differ in output");
}

static void last_has_its_own_stride(const teammate *self) {
  hetra_view view = hetra_view_1d(rows[0], HETRA_F32, 4);
  view.strides[0] += self->index == 2;
  assert_fails(hetra_broadcast(self->rank->group, &view, 0, self->stream), HETRA_ERROR_MISMATCH,
               "members 0 and 2 differ in buffer");
}

static void last_has_its_own_eps(const teammate *self) {
  hetra_view input = hetra_view_1d(rows[0], HETRA_F32, 8),
             gamma = hetra_view_1d(rows[1], HETRA_F32, 8);
  hetra_norm norm = {sizeof norm, .gamma = &gamma, .norm_out = &input,
                     .eps = self->index == 2 ? 1 : 0};
  hetra_fusion fusion = {sizeof fusion, &input, .norm = &norm};
  assert_fails(hetra_all_reduce_fused(self->rank->workspace, &fusion, self->stream),
               HETRA_ERROR_MISMATCH, "members 0 and 2", "eps");
}

static void last_has_its_own_counts(const teammate *self) {
  hetra_view whole = hetra_view_1d(rows[0], HETRA_F32, 8),
             output = hetra_view_1d(rows[1], HETRA_F32, 8);
  int64_t counts[] = {4 + (self->index == 2), 4 - (self->index == 2)};
  assert_fails(
      hetra_all_to_all_uneven(self->rank->group, &whole, counts, &output, counts, self->stream),
      HETRA_ERROR_MISMATCH, "members 0 and 2", "counts");
}

static void quarrel(member *self) {
  if (self->rank == 0) run_team(self, 3, *(void (**)(const teammate *))self->context, NULL);
  assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_MISMATCH, "rank 0's team disagrees");
}

TEST(members_that_disagree_on_the_call_its_arguments_or_the_size_fail_every_rank) {
  void (*quarrels[])(const teammate *) = {last_calls_otherwise,    last_counts_otherwise,
                                          last_has_its_own_output, last_has_its_own_stride,
                                          last_has_its_own_eps,    last_has_its_own_counts};
  FOR_EACH (each, quarrels) run_ranks((job){quarrel, 2, .context = each});
}

static void two_come_as_member_1(const teammate *self) {
  atomic_int *refusals = self->context;
  hetra_stream *stream;
  assert_ok(hetra_team_stream(hetra_cpu(0), self->index > 0, 2, &stream));
  if (self->index == 0) await_count(refusals, 1);
  hetra_status status = hetra_barrier(self->rank->group, stream);
  if (status == HETRA_OK) return;
  assert_fails(status, HETRA_ERROR_BUSY, "another thread is member 1");
  atomic_fetch_add(refusals, 1);
}

static void join_twice_at_one_index(member *self) {
  atomic_int refusals = 0;
  run_team(self, 3, two_come_as_member_1, &refusals);
  assert_int_equal(refusals, 1);
}

TEST(a_second_thread_with_the_same_index_is_refused_and_the_call_goes_on) {
  run_threads(2, join_twice_at_one_index);
}

// ---- Failing

static void suffer_a_broken_lane(const teammate *self) {
  assert_int_not_equal(call_the_roll(self->rank->group, 1024, self->context, self->stream),
                       HETRA_OK);
  assert_contains(hetra_error_message(), "this lane broke");
}

static void break_a_lane(member *self) {
  roll taken = {.failing_lane = self->rank == 1 ? 2 : 0};
  run_team(self, 4, suffer_a_broken_lane, &taken);
}

TEST(a_failure_in_one_lane_reaches_every_member_of_every_rank) { run_threads(2, break_a_lane); }

static void outlive_a_peer(const teammate *self) {
  hetra_status status = HETRA_OK;
  while (status == HETRA_OK)
    status = call_the_roll(self->rank->group, 1024, self->context, self->stream);
  assert_fails(status, HETRA_ERROR_PEER_DIED, "rank 1 died");
}

static void work_until_killed(member *self) {
  roll taken = {0};
  atomic_fetch_add((atomic_int *)self->context, 1);
  run_team(self, 3, outlive_a_peer, &taken);
}

TEST(a_peers_death_ends_the_call_for_the_whole_team) {
  atomic_int *started = shared_zeroed(sizeof *started);
  member *ranks = start_ranks((job){work_until_killed, 2, .processes = true, .context = started});
  await_count(started, 2);
  sleep_for(0.05);
  kill_rank(&ranks[1]);
  finish_ranks(ranks);
}

static void run_short_of_memory(member *self) {
  assert_ok(hetra_group_start_team(self->group, 4));
  roll taken = {0};
  if (self->rank == 0) fail_allocation_after(1);
  assert_ok(call_the_roll(self->group, 1024, &taken, NULL));
  if (self->rank == 0) assert_true(allocation_did_fail());
  assert_threads_shared(&taken, 2);
}

TEST(a_rank_with_no_memory_for_a_lane_makes_do_with_fewer) { run_threads(2, run_short_of_memory); }

// ---- The built-in team's life, and bad arguments

static void release_in_child(void *group) {
  assert_fails(hetra_group_start_team(group, 2), HETRA_ERROR_INVALID_STATE, "fork");
  hetra_group_release(group);
}

TEST(the_built_in_team_starts_once_sleeps_and_ends_with_its_group) {
  hetra_group *group;
  assert_ok(hetra_group_create(NULL, &group));
  assert_ok(hetra_group_start_team(group, 4));
  int threads = count_entries("/proc/self/task");
  assert_fails(hetra_group_start_team(group, 1), HETRA_ERROR_INVALID_STATE, "already");
  assert_process_succeeds(start_process(release_in_child, group));
  roll taken = {0};
  assert_ok(call_the_roll(group, 1024, &taken, NULL));
  assert_threads_shared(&taken, 4);
  double used = cpu_seconds();
  sleep_for(0.2);
  assert_true(SLOWED || cpu_seconds() - used < 0.02);
  hetra_group_release(group);
  // The kernel lists a thread for a moment after it has been joined.
  for (int i = 0; i < 1000 && count_entries("/proc/self/task") > threads - 3; i++) sleep_for(0.01);
  assert_int_equal(count_entries("/proc/self/task"), threads - 3);
}

TEST(a_wrong_index_size_or_use_is_refused) {
  hetra_stream *stream, *again;
  hetra_group *group;
  assert_ok(hetra_group_create(NULL, &group));
  assert_invalid(hetra_team_stream(hetra_cpu(0), 2, 2, &stream), "index is 2");
  assert_invalid(hetra_team_stream(hetra_cpu(0), -1, 2, &stream), "index is -1");
  assert_invalid(hetra_team_stream(hetra_cpu(0), 0, 0, &stream), "size is 0");
  assert_invalid(hetra_team_stream(hetra_cpu(0), 0, 513, &stream), "size is 513", "512");
  assert_invalid(hetra_team_stream(hetra_cpu(0), 0, 1, NULL), "stream");
  assert_invalid(hetra_group_start_team(group, 0), "size is 0");
  assert_invalid(hetra_group_start_team(NULL, 2), "group");

  assert_ok(hetra_team_stream(hetra_cpu(0), 1, 2, &stream));
  assert_ok(hetra_team_stream(hetra_cpu(0), 1, 2, &again));
  assert_ptr_equal(stream, again);
  float from = 3, to = 0;
  hetra_view source = hetra_view_1d(&from, HETRA_F32, 1), target = hetra_view_1d(&to, HETRA_F32, 1);
  assert_invalid(hetra_send(group, &source, 0, 0, stream), "team");
  assert_ok(hetra_copy(&source, &target, stream));
  assert_true(to == 3);
  hetra_group_release(group);
}
