// Sends and receives that hold up their stream.
#include <unistd.h>

#include "support/allocations.h"
#include "support/messages.h"
#include "support/random.h"
#include "support/streams.h"

static void pass_every_size_round_a_ring(member *self) {
  int32_t next = (self->rank + 1) % self->size,
          previous = (self->rank + self->size - 1) % self->size;
  int64_t sizes[] = {0, 1, 22, 23, 32768, 32769, 49152, 49153, 3 << 18, 3};
  FOR_EACH (size, sizes) {
    if (self->rank == 0) send_key(self, 0, *size, next, 4);
    receive_key(self, previous, *size, previous, 4);
    if (self->rank != 0) send_key(self, self->rank, *size, next, 4);
    assert_ok(sum_and_check(self->workspace, 10, (int)(size - sizes)));
  }
}

TEST(messages_of_any_size_arrive_whole_between_collectives) {
  run_threads(3, pass_every_size_round_a_ring);
  run_processes(2, pass_every_size_round_a_ring);
}

static void transpose_in_passing(member *self) {
  enum { ROWS = 300, COLUMNS = 170 };
  hetra_view flat = message(self->rank, ROWS * COLUMNS);
  hetra_view view = hetra_view_2d(flat.data, HETRA_I32, ROWS, COLUMNS);
  if (self->rank == 0) {
    assert_ok(hetra_send(self->group, &view, 1, 0, NULL));
  } else {
    view.strides[0] = 1;
    view.strides[1] = ROWS;
    assert_ok(hetra_receive(self->group, &view, 0, 0, NULL, NULL));
    for (int i = 0; i < ROWS * COLUMNS; i++) {
      assert_int_equal(((int32_t *)flat.data)[i % COLUMNS * ROWS + i / COLUMNS], i);
    }
  }
  free(flat.data);
}

TEST(the_two_ends_may_have_different_strides) { run_threads(2, transpose_in_passing); }

static void pick_by_tag(member *self) {
  int32_t tags[] = {1, INT32_MIN, 1, 3, INT32_MIN}, order[] = {3, 1, 4, 0, 2};
  for (int round = 0; round < 50; round++) {
    for (int32_t i = 0; i < 5; i++) {
      if (self->rank == 0) send_key(self, i, 5, 1, tags[i]);
      if (self->rank == 1) receive_key(self, order[i], 5, 0, tags[order[i]]);
    }
    plain_barrier(self);
  }
}

TEST(a_receive_takes_the_oldest_message_with_its_tag) { run_threads(2, pick_by_tag); }

static void report_to_rank_zero(member *self) {
  enum { EACH = 300 };
  generator delays = seeded((uint64_t)self->rank);
  int32_t next[HETRA_MAX_GROUP_SIZE] = {0};
  for (int32_t i = 0; i < (self->rank ? EACH : EACH * (self->size - 1)); i++) {
    if (random_between(&delays, 0, 99) == 0) sleep_for(0.001);
    if (self->rank) {
      send_key(self, self->rank * EACH + i, 40, 0, 2);
      continue;
    }
    hetra_view view = message(-1, 40);
    int32_t sender;
    assert_ok(hetra_receive(self->group, &view, HETRA_ANY_SOURCE, 2, &sender, NULL));
    check_and_free(view, sender * EACH + next[sender]++);
  }
}

TEST(any_source_gets_each_ranks_messages_in_order_even_after_it_has_left) {
  run_threads(4, report_to_rank_zero);
  run_processes(4, report_to_rank_zero);
}

static bool open_on_interrupt(void *closed) {
  open_gate(closed);
  return false;
}

// The send stays queued until the receive has looked at its peers and gone on waiting.
static void outlive_the_peer(member *self) {
  if (self->rank == 1) leave_group(self);
  plain_barrier(self);
  if (self->rank == 1) return;
  hetra_stream *stream = new_stream();
  hetra_view sent = message(5, 3), received = message(-1, 3);
  atomic_store((gate *)self->context, 0);  // the hook has opened it while the group formed
  block_until_open(stream, self->context);
  assert_ok(hetra_send(self->group, &sent, 0, 9, stream));
  assert_ok(hetra_receive(self->group, &received, HETRA_ANY_SOURCE, 9, NULL, NULL));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
  assert_fails(hetra_receive(self->group, &sent, HETRA_ANY_SOURCE, 9, NULL, NULL),
               HETRA_ERROR_PEER_LEFT, "rank 1");
  check_and_free(received, 5);
  free(sent.data);
}

TEST(any_source_waits_for_a_ranks_own_queued_send_after_the_others_have_left) {
  gate closed = 0;
  run_ranks((job){outlive_the_peer, 2, .context = &closed,
                  .options = {.interrupt = open_on_interrupt, .interrupt_context = &closed}});
}

static void cross_on_streams(member *self) {
  enum { STREAMS = 20 };
  hetra_stream *streams[2 * STREAMS];
  hetra_view views[2 * STREAMS];
  // These must be buffered, since they are received last.
  for (int32_t i = 0; i < 8; i++) send_key(self, i, 32768, 1 - self->rank, 99);
  for (int32_t i = 0; i < 2 * STREAMS; i++) {
    streams[i] = new_stream();
    views[i] = message(i < STREAMS ? i : -1, UNBUFFERED);
    assert_ok(i < STREAMS ? hetra_send(self->group, &views[i], 1 - self->rank, i, streams[i])
                          : hetra_receive(self->group, &views[i], 1 - self->rank, i - STREAMS, NULL,
                                          streams[i]));
  }
  for (int32_t i = 0; i < 2 * STREAMS; i++) {
    assert_ok(hetra_stream_synchronize(streams[i]));
    hetra_stream_release(streams[i]);
    check_and_free(views[i], i % STREAMS);
  }
  for (int32_t i = 0; i < 8; i++) receive_key(self, i, 32768, 1 - self->rank, 99);
}

TEST(many_sends_can_wait_at_once_behind_eight_that_are_buffered) {
  run_threads(2, cross_on_streams);
}

static void send_ahead_of_a_barrier(member *self) {
  for (int32_t i = 0; i < 100; i++) {
    if (self->rank == 0) send_key(self, i, 32768, 1, 0);
    plain_barrier(self);
    if (self->rank == 1) receive_key(self, i, 32768, 0, 0);
    plain_barrier(self);
  }
}

TEST(a_rank_that_only_sends_gets_its_buffering_back) { run_threads(2, send_ahead_of_a_barrier); }

static void write_to_oneself(member *self) {
  hetra_stream *stream = new_stream();
  gate closed = 0;
  hetra_view view = message(0, UNBUFFERED);
  block_until_open(stream, &closed);
  assert_ok(hetra_send(self->group, &view, 0, 0, stream));
  hetra_view later = message(6, UNBUFFERED);
  assert_ok(hetra_copy(&later, &view, NULL));
  free(later.data);
  open_gate(&closed);
  receive_key(self, 6, UNBUFFERED, 0, 0);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
  free(view.data);
}

TEST(a_send_reads_its_input_in_stream_order) { run_threads(1, write_to_oneself); }

static void disagree(member *self) {
  hetra_view view = message(0, UNBUFFERED + self->rank);
  assert_fails(self->rank ? hetra_receive(self->group, &view, 0, 8, NULL, NULL)
                          : hetra_send(self->group, &view, 1, 8, NULL),
               HETRA_ERROR_MISMATCH, "tag 8", "rank 0 called send of i32[1, 100000]",
               "rank 1 called receive of i32[1, 100001]");
  check_and_free(view, 0);
}

TEST(a_message_of_the_wrong_shape_fails_both_ends_and_writes_nothing) { run_threads(2, disagree); }

static void wait_in_vain(member *self) {
  hetra_view view = message(0, 1);
  if (self->rank == 1) send_key(self, 0, 1, 0, 6);
  plain_barrier(self);
  if (self->rank == 0) {
    assert_fails(hetra_receive(self->group, &view, 1, 5, NULL, NULL), HETRA_ERROR_TIMEOUT,
                 "rank 0 reached its timeout", "from rank 1", "tag 5");
  }
  plain_barrier(self);
  assert_fails(hetra_send(self->group, &view, 0, 0, NULL), HETRA_ERROR_TIMEOUT, "tag 5");
  free(view.data);
}

TEST(a_receive_that_nothing_matches_times_out_and_fails_the_group) {
  run_ranks((job){wait_in_vain, 2, .options.timeout_seconds = 1});
}

typedef struct parting {
  bool dies, sends;
  int32_t peer;
} parting;

static void lose_the_peer(member *self) {
  const parting *plan = self->context;
  if (self->rank == 1) {
    sleep_for(0.02);
    if (plan->dies) _exit(0);
    return;
  }
  hetra_view view = message(0, UNBUFFERED);
  assert_fails(plan->sends ? hetra_send(self->group, &view, 1, 0, NULL)
                           : hetra_receive(self->group, &view, plan->peer, 0, NULL, NULL),
               plan->dies ? HETRA_ERROR_PEER_DIED : HETRA_ERROR_PEER_LEFT, "rank 1");
  free(view.data);
}

TEST(a_peer_that_dies_or_leaves_is_named_to_senders_and_receivers) {
  for (int i = 0; i < 6; i++) {
    parting plan = {i % 2, i / 2 == 0, i / 2 == 2 ? HETRA_ANY_SOURCE : 1};
    run_ranks((job){lose_the_peer, 2, .processes = true, .context = &plan});
  }
}

static bool close_group(void *context) {
  member *self = context;
  if (self->rank == 0) hetra_group_close(self->group);
  return false;
}

static void close_while_receiving(member *self) {
  self->job.options.interrupt = close_group;
  self->job.options.interrupt_context = self;
  assert_ok(hetra_group_create_with_id(&self->id, self->rank, 2, &self->job.options, &self->group));
  hetra_view view = message(0, 1);
  if (self->rank == 0) {
    send_key(self, 7, 1, 1, 0);
    assert_fails(hetra_receive(self->group, &view, 1, 0, NULL, NULL), HETRA_ERROR_INVALID_STATE,
                 "closed");
  }
  plain_barrier(self);
  if (self->rank == 1) {
    receive_key(self, 7, 1, 0, 0);
    assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_PEER_LEFT, "rank 0");
  }
  free(view.data);
}

TEST(a_rank_that_closes_its_group_during_a_receive_has_only_left) {
  run_ranks((job){close_while_receiving, 2, .ungrouped = true});
}

TEST(messages_cross_hosts) {
  run_across_hosts(pass_every_size_round_a_ring);
  for (delivery kind = PROMPT; kind <= STUBBORN; kind++) {
    run_ranks((job){report_to_rank_zero, .hosts = "abac", .delivery = kind});
    run_ranks((job){cross_on_streams, .hosts = "ab", .delivery = kind});
    run_ranks((job){disagree, .hosts = "ab", .delivery = kind});
  }
  run_ranks((job){pick_by_tag, .hosts = "ab"});
}

TEST(a_remote_peer_that_dies_or_leaves_is_named_to_senders_and_receivers) {
  for (int i = 0; i < 6; i++) {
    parting plan = {i % 2, i / 2 == 0, i / 2 == 2 ? HETRA_ANY_SOURCE : 1};
    run_ranks((job){lose_the_peer, .hosts = "ab", .processes = true, .context = &plan});
  }
}

static void skip_a_send(member *self) {
  hetra_view view = message(0, 1);
  if (self->rank == 0) {
    hetra_stream *stream = new_stream();
    assert_ok(hetra_stream_launch(stream, give_up, "bad batch"));
    assert_ok(hetra_send(self->group, &view, 1, 0, stream));
    assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_ABORTED, "bad batch");
    hetra_stream_release(stream);
  } else {
    assert_fails(hetra_receive(self->group, &view, 0, 0, NULL, NULL), HETRA_ERROR_ABORTED,
                 "rank 0 could not run send", "bad batch");
  }
  free(view.data);
}

TEST(a_send_that_a_failed_stream_skips_does_not_leave_its_receiver_waiting) {
  run_threads(2, skip_a_send);
}

static void refuse_and_stay_usable(member *self) {
  hetra_view view = message(0, 4);
  assert_invalid(hetra_send(self->group, &view, 1, 0, NULL), "destination is 1");
  assert_invalid(hetra_send(self->group, &view, HETRA_ANY_SOURCE, 0, NULL), "destination is -1");
  assert_invalid(hetra_receive(self->group, &view, -2, 0, NULL, NULL), "source is -2");
  assert_invalid(hetra_send(self->group, NULL, 0, 0, NULL), "input is missing");
  assert_invalid(hetra_receive(NULL, &view, 0, 0, NULL, NULL), "group");
  send_key(self, 0, 4, 0, 0);
  receive_key(self, 0, 4, 0, 0);
  int64_t before = allocation_count();
  assert_ok(hetra_send(self->group, &view, 0, 0, NULL));
  assert_ok(hetra_receive(self->group, &view, 0, 0, NULL, NULL));
  assert_int_equal(allocation_count(), before);
  check_and_free(view, 0);
}

TEST(bad_arguments_are_named_and_a_warm_message_allocates_nothing) {
  run_threads(1, refuse_and_stay_usable);
}
