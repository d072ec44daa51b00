// Ranks that die, leave, lag, abort or disagree.
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/group/group.h"
#include "support/ranks.h"
#include "support/streams.h"

// Several pieces, so that a rank is almost always in the middle of a call.
#define LARGE 200000

typedef struct killing {
  int32_t victim;
  atomic_int running;
  atomic_bool is_dead;
  hetra_group_id next;
} killing;

// A waiting rank looks at its peers and then asks its hook, once a slice. So the hook can tell the
// time in a way that does not depend on the machine's speed.
static_assert(HETRA_WAIT_SLICE <= HETRA_SECOND / 20, "the manual promises news within 50 ms");

// The first question may follow a look from just before the death.
static bool has_overlooked_the_death(void *plan) {
  static int questions;
  return ((killing *)plan)->is_dead && ++questions > 1;
}

static void reduce_until_a_death(member *self) {
  killing *plan = self->context;
  assert_ok(sum_and_check(self->workspace, LARGE, 0));
  plain_barrier(self);
  plan->running++;
  hetra_view zeros = hetra_view_1d(allocate(LARGE, sizeof(float)), HETRA_F32, LARGE);
  hetra_status status;
  while ((status = all_reduce(self->workspace, zeros, NULL)) == HETRA_OK) continue;
  const char *culprit = FORMATTED("rank %d died", plan->victim);
  assert_fails(status, HETRA_ERROR_PEER_DIED, culprit);
  assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_PEER_DIED, culprit);
  assert_fails(hetra_group_status(self->group), HETRA_ERROR_PEER_DIED, culprit);
  free(zeros.data);
  leave_group(self);
  assert_ok(hetra_group_create_with_id(&plan->next, self->rank - (self->rank > plan->victim),
                                       self->size - 1, NULL, &self->group));
  assert_group_works(self->group);
}

static void kill_one_of_four(int32_t victim) {
  killing *plan = shared_zeroed(sizeof *plan);
  plan->victim = victim;
  assert_ok(hetra_group_id_create(&plan->next));
  member *ranks = start_ranks(
      (job){reduce_until_a_death, 4, .processes = true, .context = plan,
            .options = {.interrupt = has_overlooked_the_death, .interrupt_context = plan}});
  await_count(&plan->running, 4);
  sleep_for(0.02);
  id_t process = (id_t)ranks[victim].process;
  kill_rank(&ranks[victim]);
  assert_int_equal(waitid(P_PID, process, &(siginfo_t){0}, WEXITED | WNOWAIT), 0);
  plan->is_dead = true;
  finish_ranks(ranks);
}

TEST(a_killed_and_unreaped_rank_is_named_at_the_next_look_and_a_new_group_works) {
  kill_one_of_four(0);
  kill_one_of_four(2);
}

// The new program lives for as long as rank 0 keeps its input open.
static void exec_instead_of_calling(member *self) {
  const int *input = self->context;
  if (self->rank == 0) {
    assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_PEER_DIED, "rank 1 died", "exec");
    return;
  }
  assert_int_equal(dup2(input[0], STDIN_FILENO), STDIN_FILENO);
  assert_int_equal(execlp("cat", "cat", (char *)NULL), 0);
}

TEST(a_rank_that_calls_exec_has_died) {
  int input[2];
  assert_int_equal(pipe2(input, O_CLOEXEC), 0);
  member *ranks = start_ranks((job){exec_instead_of_calling, 2, .processes = true, .context = input,
                                    .options.timeout_seconds = 20});
  close(input[1]);
  finish_ranks(ranks);
}

static void form_many_groups(member *self) {
  int descriptors = count_entries("/proc/self/fd");
  hetra_group *groups[10];
  FOR_EACH (group, groups) assert_ok(hetra_group_split(self->group, 0, 0, NULL, group));
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
  leave_group(self);
  for (size_t i = 1; i < COUNT_OF(groups); i++) hetra_group_release(groups[i]);
  plain_barrier(self);
  assert_ok(hetra_group_status(groups[0]));
  plain_barrier(self);
  if (self->rank == 2) _exit(0);
  assert_fails(hetra_barrier(groups[0], NULL), HETRA_ERROR_PEER_DIED, "rank 2");
  hetra_group_release(groups[0]);
}

TEST(groups_share_the_descriptors_by_which_they_notice_a_death) {
  run_processes(3, form_many_groups);
}

static void poll_after_an_exit(member *self) {
  assert_ok(hetra_group_status(self->group));
  plain_barrier(self);
  if (self->rank == 1) _exit(0);
  hetra_status status;
  while ((status = hetra_group_status(self->group)) == HETRA_OK) sleep_for(1e-3);
  assert_fails(status, HETRA_ERROR_PEER_DIED, "rank 1");
}

TEST(polling_the_status_shows_a_rank_that_exited_without_leaving) {
  run_processes(3, poll_after_an_exit);
}

static void exit_straight_after_a_call(member *self) {
  assert_ok(sum_and_check(self->workspace, LARGE / 4, 0));
  if (self->rank % 2) _exit(0);
}

TEST(a_rank_that_ends_straight_after_its_last_call_fails_nobody) {
  for (int round = 0; round < 20; round++) run_processes(2 + round % 3, exit_straight_after_a_call);
}

#define TIMEOUT 0.5

static bool has_outstayed_the_timeout(void *unused) {
  (void)unused;
  static int slices;
  return ++slices > hetra_duration(TIMEOUT) / HETRA_WAIT_SLICE + 1;
}

static void skip_a_call(member *self) {
  assert_ok(hetra_barrier(self->group, NULL));
  if (self->rank == 2) plain_barrier(self);
  if (self->rank == 0) {
    time_out_after(self, TIMEOUT, 2);
    self->group->channel.options.interrupt = has_outstayed_the_timeout;
  }
  double began = wall_seconds();
  assert_fails(sum_and_check(self->workspace, 64, 0), HETRA_ERROR_TIMEOUT, "waiting for rank 2",
               "all-reduce", "64]", "rank 0: 3", "rank 1: 3", "rank 2: 2", "rank 3: 3");
  assert_that(self->rank != 0 || wall_seconds() - began >= TIMEOUT, "it timed out early");
  if (self->rank != 2) plain_barrier(self);
}

TEST(a_rank_that_skips_a_call_is_named_with_the_call_and_everyones_progress) {
  run_processes(4, skip_a_call);
}

static void change_the_timeout(member *self) {
  assert_ok(hetra_group_set_timeout(self->group, HETRA_NO_TIMEOUT));
  assert_true(hetra_group_timeout(self->group) == HETRA_NO_TIMEOUT);
  assert_ok(hetra_barrier(self->group, NULL));
  assert_ok(hetra_group_set_timeout(self->group, 0.125));
  static const double refused[] = {0, -2, __builtin_nan("")};
  FOR_EACH (seconds, refused) {
    assert_invalid(hetra_group_set_timeout(self->group, *seconds), "seconds");
  }
  assert_true(hetra_group_timeout(self->group) == 0.125);
  if (self->rank == 0) {
    assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_TIMEOUT, " timeout of 0.125 s");
  }
  plain_barrier(self);
}

TEST(a_new_timeout_applies_to_the_next_wait) { run_ranks((job){change_the_timeout, 2}); }

typedef struct disagreement {
  hetra_status (*call)(member *self, bool odd_one_out);
  const char *odd, *usual;
} disagreement;

static void disagree(member *self) {
  const disagreement *plan = self->context;
  int32_t culprit = self->size - 1;
  const char *odd = FORMATTED("rank %d called", culprit);
  assert_fails(plan->call(self, self->rank == culprit), HETRA_ERROR_MISMATCH, odd, plan->odd,
               plan->usual);
  assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_MISMATCH, plan->odd, plan->usual);
}

static void assert_all_see_both(disagreement plan) {
  run_ranks((job){disagree, 2, .context = &plan});
  run_ranks((job){disagree, 4, .processes = true, .context = &plan});
}

static hetra_status nearly_equal_counts(member *self, bool odd) {
  return sum_and_check(self->workspace, odd ? 409598 : 409600, 0);
}

static hetra_status none_and_some(member *self, bool odd) {
  return sum_and_check(self->workspace, odd ? 0 : 8, 0);
}

TEST(ranks_that_pass_different_counts_are_all_shown_both) {
  assert_all_see_both((disagreement){nearly_equal_counts, "409598", "409600"});
  assert_all_see_both((disagreement){none_and_some, " 0]", " 8]"});
}

static hetra_status barrier_and_all_reduce(member *self, bool odd) {
  return odd ? hetra_barrier(self->group, NULL) : sum_and_check(self->workspace, 8, 0);
}

static hetra_status different_roots(member *self, bool odd) {
  hetra_view view = hetra_view_1d(&(int32_t){0}, HETRA_I32, 1);
  return hetra_broadcast(self->group, &view, odd, NULL);
}

TEST(ranks_that_make_different_calls_are_all_shown_both) {
  assert_all_see_both((disagreement){barrier_and_all_reduce, "barrier", "all-reduce"});
  assert_all_see_both((disagreement){different_roots, "from rank 1", "from rank 0"});
}

static hetra_status call_in_vain(member *self, hetra_pattern pattern, recipe from) {
  problem *call = problem_create(from, self->rank, self->size);
  hetra_status status = hetra_all_reduce_pattern(self->workspace, pattern, &call->fusion, NULL);
  problem_abandon(call);
  return status;
}

static hetra_status different_dtypes(member *self, bool odd) {
  return call_in_vain(self, 0, (recipe){odd ? HETRA_F16 : HETRA_BF16, 4, 6});
}

static hetra_status different_shapes(member *self, bool odd) {
  return call_in_vain(self, 1, (recipe){HETRA_F32, odd ? 6 : 4, odd ? 4 : 6});
}

static hetra_status different_patterns(member *self, bool odd) {
  return call_in_vain(self, odd, (recipe){HETRA_F32, 4, 6});
}

static hetra_status different_algorithms(member *self, bool odd) {
  return call_in_vain(self, 0, (recipe){HETRA_F32, 4, 6, .algorithm = forced_algorithms[odd]});
}

TEST(calls_of_equal_size_that_differ_in_kind_write_nothing_and_are_all_shown_both) {
  assert_all_see_both((disagreement){different_dtypes, " f16", " bf16"});
  assert_all_see_both((disagreement){different_shapes, "[6, 4]", "[4, 6]"});
  assert_all_see_both((disagreement){different_patterns, "pattern 1", "pattern 0"});
  assert_all_see_both((disagreement){different_algorithms, "two-shot", "one-shot"});
}

static void leave_after_a_refusal(member *self) {
  if (self->rank == 1) {
    assert_invalid(all_reduce(self->workspace, hetra_view_1d(NULL, HETRA_F32, 8), NULL), "input");
    sleep_for(0.01);
    leave_group(self);
  } else {
    assert_fails(sum_and_check(self->workspace, 8, 0), HETRA_ERROR_PEER_LEFT, "rank 1");
  }
  plain_barrier(self);
}

TEST(a_rank_that_leaves_waits_for_nobody_and_nobody_waits_for_it) {
  run_threads(3, leave_after_a_refusal);
  run_processes(3, leave_after_a_refusal);
}

static void *close_soon(void *group) {
  sleep_for(0.02);
  hetra_group_close(group);
  hetra_group_close(group);
  return NULL;
}

static void close_during_a_call(member *self) {
  if (self->rank == 0) {
    pthread_t closer = start_thread(close_soon, self->group);
    assert_int_not_equal(hetra_barrier(self->group, NULL), HETRA_OK);
    assert_contains(hetra_error_message(), "rank 0");
    join_thread(closer);
    assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_INVALID_STATE, "closed");
    assert_fails(hetra_group_status(self->group), HETRA_ERROR_INVALID_STATE, "closed");
  }
  plain_barrier(self);
  if (self->rank == 1)
    assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_PEER_LEFT, "rank 0");
}

TEST(closing_a_group_ends_its_own_wait_and_leaves_whoever_holds_references) {
  run_threads(2, close_during_a_call);
}

static void abort_while_peers_wait(member *self) {
  hetra_stream *stream = new_stream();
  if (self->rank == 2) {
    sleep_for(0.02);
    hetra_group_abort(self->group, "out of %s tokens");
    hetra_group_abort(self->group, NULL);
  }
  hetra_status status = hetra_barrier(self->group, self->rank == 0 ? stream : NULL);
  if (status == HETRA_OK) status = hetra_stream_synchronize(stream);
  assert_fails(status, HETRA_ERROR_ABORTED, "rank 2", "out of %s tokens");
  hetra_group_abort(self->group, "too late");
  assert_fails(hetra_group_status(self->group), HETRA_ERROR_ABORTED, "out of %s tokens");
  hetra_stream_release(stream);
}

TEST(the_first_abort_reaches_every_rank_with_its_reason) {
  run_threads(3, abort_while_peers_wait);
  run_processes(3, abort_while_peers_wait);
}

// Counts down from a positive number, and otherwise lets the wait go on.
static bool interrupt_at_zero(void *polls) {
  int *left = polls;
  return *left > 0 && --*left == 0;
}

static void interrupt_a_wait(member *self) {
  int polls = 0;
  self->job.options.interrupt = interrupt_at_zero;
  self->job.options.interrupt_context = &polls;
  join_group(self);
  plain_barrier(self);
  polls = self->rank == 1 ? 3 : 0;
  if (self->rank == 2) plain_barrier(self);
  assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_INTERRUPTED, "rank 1");
  assert_int_equal(polls, 0);
  if (self->rank != 2) plain_barrier(self);
}

TEST(the_interrupt_hook_ends_a_wait_that_has_no_timeout) {
  run_ranks(
      (job){interrupt_a_wait, 3, .ungrouped = true, .options.timeout_seconds = HETRA_NO_TIMEOUT});
}

static void ignore_signal(int number) { (void)number; }

static void wait_through_signals(member *self) {
  atomic_int *stage = self->context;
  assert_int_equal(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL), 0);
  atomic_fetch_add(stage, 1);
  if (self->rank == 1) await_count(stage, 3);
  join_group(self);
  if (self->rank == 1) await_count(stage, 4);
  assert_ok(sum_and_check(self->workspace, 8, 0));
}

TEST(signals_do_not_disturb_a_waiting_rank) {
  atomic_int *stage = shared_zeroed(sizeof *stage);
  member *ranks = start_ranks(
      (job){wait_through_signals, 2, .processes = true, .ungrouped = true, .context = stage});
  await_count(stage, 2);
  for (int i = 1; i <= 200; i++) {
    assert_int_equal(kill(ranks[0].process, SIGUSR1), 0);
    sleep_for(1e-3);
    if (i % 100 == 0) atomic_fetch_add(stage, 1);
  }
  finish_ranks(ranks);
}

static void *abort_and_look(void *group) {
  hetra_group_abort(group, "the second");
  assert_fails(hetra_group_status(group), HETRA_ERROR_ABORTED, "the first");
  return NULL;
}

// This thread plays one that loses its CPU halfway through writing the rank's record.
static void abort_in_two_threads(member *self) {
  hetra_channel *channel = &self->group->channel;
  hetra_failure_record *own = &channel->segments[0]->failures[HETRA_FIRST_FAILURE];
  atomic_flag_test_and_set(&own->is_taken);
  pthread_t second = start_thread(abort_and_look, self->group);
  while (!hetra_eventcount_has_sleepers(&channel->control->event)) sleep_for(1e-3);
  own->status = HETRA_ERROR_ABORTED;
  strcpy(own->text, "the first");
  atomic_store(&channel->control->reporters[HETRA_FIRST_FAILURE], 1);
  hetra_eventcount_notify(&channel->control->event);
  join_thread(second);
}

TEST(no_thread_returns_from_a_failure_before_the_group_has_it) {
  run_threads(1, abort_in_two_threads);
}
