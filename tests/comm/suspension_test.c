// A job that is stopped and continued as a whole, as by Ctrl-Z, docker pause or scontrol suspend.
#include <signal.h>

#include "support/ranks.h"
#include "support/streams.h"

#define TIMEOUT 1.0

typedef struct suspension {
  atomic_int waiting;
  gate continued;
} suspension;

// One rank goes on to wait, and the other comes only after the job has been continued.
static void arrive(member *self, int32_t late_rank) {
  suspension *plan = self->context;
  plan->waiting++;
  if (self->rank == late_rank) await_count(&plan->continued, 1);
}

static void wait_in_a_collective(member *self) {
  arrive(self, 1);
  assert_ok(hetra_barrier(self->group, NULL));
}

static void wait_for_a_message(member *self) {
  float value = 0;
  hetra_view view = hetra_view_1d(&value, HETRA_F32, 1);
  arrive(self, 1);
  assert_ok(self->rank ? hetra_send(self->group, &view, 0, 0, NULL)
                       : hetra_receive(self->group, &view, 1, 0, NULL, NULL));
}

static void wait_for_a_client(member *self) {
  arrive(self, 1);
  assert_ok(create_group(self));
}

static void wait_for_the_root(member *self) {
  arrive(self, 0);
  assert_ok(create_group(self));
}

static void call_as(member *self, int32_t index) {
  hetra_stream *stream;
  assert_ok(hetra_team_stream(hetra_cpu(0), index, 2, &stream));
  assert_ok(hetra_barrier(self->group, stream));
}

static void *follow_late(void *self) {
  arrive(self, 0);
  call_as(self, 1);
  return NULL;
}

static void wait_for_a_team(member *self) {
  pthread_t follower = start_thread(follow_late, self);
  call_as(self, 0);
  join_thread(follower);
}

static hetra_stream *held_stream(member *self) {
  hetra_stream *stream = new_stream();
  block_until_open(stream, &((suspension *)self->context)->continued);
  arrive(self, -1);
  return stream;
}

static void wait_for_an_earlier_call(member *self) {
  hetra_stream *stream = held_stream(self);
  assert_ok(hetra_barrier(self->group, stream));
  assert_ok(hetra_barrier(self->group, NULL));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

static void wait_for_a_future(member *self) {
  hetra_stream *stream = held_stream(self);
  hetra_future *future;
  assert_ok(hetra_future_record(NULL, stream, &future));
  assert_ok(hetra_future_synchronize(future, TIMEOUT, NULL));
  hetra_future_release(future);
  hetra_stream_release(stream);
}

static void signal_all(member *const *jobs, size_t count, int number) {
  for (size_t i = 0; i < count; i++) {
    for (int32_t rank = 0; rank < jobs[i]->size; rank++) kill(jobs[i][rank].process, number);
  }
}

TEST(time_for_which_the_job_is_suspended_counts_against_no_timeout) {
  job plans[] = {{wait_in_a_collective, 2},
                 {wait_in_a_collective, 2, .hosts = "ab"},
                 {wait_for_a_message, 2},
                 {wait_for_a_message, 2, .hosts = "ab"},
                 {wait_for_a_client, 2, .ungrouped = true},
                 {wait_for_the_root, 2, .ungrouped = true},
                 {wait_for_a_client, 2, .ungrouped = true, .hosts = "ab"},
                 {wait_for_a_team, 1},
                 {wait_for_an_earlier_call, 1},
                 {wait_for_a_future, 1}};
  suspension *state = shared_zeroed(sizeof *state);
  member *jobs[COUNT_OF(plans)];
  int ranks = 0;
  // Those that wait already are stopped while the others start, however long that takes.
  for (size_t i = 0; i < COUNT_OF(plans); i++) {
    plans[i].processes = true;
    plans[i].context = state;
    plans[i].options.timeout_seconds = TIMEOUT;
    jobs[i] = start_ranks(plans[i]);
    await_count(&state->waiting, ranks += plans[i].size);
    sleep_for(0.02);
    signal_all(&jobs[i], 1, SIGSTOP);
  }
  sleep_for(1.2 * TIMEOUT);
  signal_all(jobs, COUNT_OF(jobs), SIGCONT);
  sleep_for(0.1);
  open_gate(&state->continued);
  FOR_EACH (ranks_of_a_job, jobs) finish_ranks(*ranks_of_a_job);
}
