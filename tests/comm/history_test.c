// The record of each rank's last calls.
#include "support/ranks.h"

static void make_three_calls(member *self) {
  float value = 0;
  hetra_view view = hetra_view_1d(&value, HETRA_F32, 1);
  assert_ok(hetra_barrier(self->group, NULL));
  assert_ok(hetra_broadcast(self->group, &view, 1, NULL));
  assert_ok(sum_and_check(self->workspace, 48, 0));
}

static void rank_2_stays_away(member *self) {
  make_three_calls(self);
  if (self->rank == 2) plain_barrier(self);
  if (self->rank == 0) time_out_after(self, 0.1, 2);
  assert_fails(sum_and_check(self->workspace, 64, 0), HETRA_ERROR_TIMEOUT,
               "\n  ranks 0 to 1 made 5 and began 5; #2 barrier; #3 broadcast",
               "#3 broadcast of f32[1, 1] from rank 1; #4 all-reduce of f32[1, 48]",
               "#5 all-reduce of f32[1, 64]",
               "\n  rank 2 made 4 and began 4; #1 workspace creation",
               "\n  rank 3 made 5 and began 5");
  if (self->rank != 2) plain_barrier(self);
}

TEST(a_timeout_lists_each_ranks_last_calls) { run_processes(4, rank_2_stays_away); }

static hetra_status hold_until_told(void *go) {
  await_count(go, 1);
  return HETRA_OK;
}

static void rank_1_queues_behind_a_blocked_task(member *self) {
  atomic_int go = 0;
  hetra_stream *stream;
  assert_ok(hetra_stream_create(hetra_cpu(0), 0, &stream));
  for (int i = 0; i < 100; i++) assert_ok(hetra_barrier(self->group, NULL));
  if (self->rank == 1) {
    assert_ok(hetra_stream_launch(stream, hold_until_told, &go));
    assert_ok(sum_and_check(self->workspace, 0, 0));
    assert_ok(hetra_barrier(self->group, stream));
  } else {
    assert_ok(sum_and_check(self->workspace, 0, 0));
  }
  plain_barrier(self);

  char *text;
  assert_ok(hetra_group_last_calls(self->group, &text));
  assert_contains(text, "rank 0 made 102 and began 102; #87 barrier;",
                  "\nrank 1 made 103 and began 102; #88 barrier;", "#103 barrier\n");
  hetra_report_free(text);
  plain_barrier(self);

  atomic_store(&go, 1);
  if (self->rank == 0) assert_ok(hetra_barrier(self->group, NULL));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

TEST(the_record_shows_a_peers_call_that_is_queued_but_has_not_begun) {
  run_threads(2, rank_1_queues_behind_a_blocked_task);
}

TEST(asking_for_the_record_needs_a_group_and_a_place_for_it) {
  hetra_group *group;
  char *text;
  assert_ok(hetra_group_create(NULL, &group));
  assert_invalid(hetra_group_last_calls(NULL, &text), "group");
  assert_invalid(hetra_group_last_calls(group, NULL), "text");
  assert_ok(hetra_group_last_calls(group, &text));
  assert_string_equal(text, "rank 0 made 0 and began 0\n");
  hetra_report_free(text);
  hetra_group_release(group);
}
