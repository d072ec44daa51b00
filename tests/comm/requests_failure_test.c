// What becomes of messages when a rank leaves, dies or is late, or the group fails.
#include <sys/wait.h>
#include <unistd.h>

#include "comm/group/group.h"
#include "support/messages.h"
#include "support/streams.h"

typedef enum fault { ABORTS, CLOSES, DIES } fault;

static void suffer(member *self, fault kind) {
  if (kind == ABORTS) hetra_group_abort(self->group, "no more");
  if (kind == CLOSES) hetra_group_close(self->group);
  if (kind == DIES) _exit(0);
}

static const hetra_status statuses[] = {HETRA_ERROR_ABORTED, HETRA_ERROR_PEER_LEFT,
                                        HETRA_ERROR_PEER_DIED};

static void run_each_fault(void (*body)(member *self), const char *one_host, const char *hosts) {
  for (fault kind = ABORTS; kind <= DIES; kind++) {
    run_ranks((job){body, (int32_t)strlen(one_host), .processes = true, .context = &kind});
    run_ranks((job){body, .hosts = hosts, .processes = true, .context = &kind});
  }
}

static void strand_messages(member *self) {
  fault kind = *(fault *)self->context;
  int32_t peer = 1 - self->rank;
  transfer pending[] = {begin_send(self, -1, UNBUFFERED, peer, 0), begin_receive(self, 1, peer, 1),
                        begin_receive(self, UNBUFFERED, HETRA_ANY_SOURCE, 2)};
  plain_barrier(self);
  if (self->rank == 1) suffer(self, kind);
  FOR_EACH (each, pending) {
    watch_future(each->future);
    bool has_closed = self->rank == 1 && kind == CLOSES;
    assert_fails(end_transfer(*each, -1), has_closed ? HETRA_ERROR_INVALID_STATE : statuses[kind],
                 "rank 1");
  }
}

TEST(an_abort_a_close_or_a_death_ends_every_pending_future_and_names_the_rank) {
  run_each_fault(strand_messages, "aa", "ab");
}

static void receive_after_the_end(member *self) {
  fault kind = *(fault *)self->context;
  if (self->rank == 1) {
    for (int32_t i = 0; i < 3; i++) assert_ok(end_transfer(begin_send(self, i, 2000, 0, 0), i));
    suffer(self, kind);
    return;
  }
  hetra_status status;
  while ((status = hetra_group_status(self->group)) == HETRA_OK) sleep_for(1e-3);
  assert_fails(status, statuses[kind], "rank 1");
  receive_key(self, 0, 2000, 1, 0);
  assert_fails(hetra_barrier(self->group, NULL), statuses[kind], "rank 1");
  receive_key(self, 1, 2000, 1, 0);
  assert_ok(end_transfer(begin_receive(self, 2000, HETRA_ANY_SOURCE, 0), 2));
  assert_fails(end_transfer(begin_receive(self, 2000, 1, 0), -1), statuses[kind], "rank 1");
}

TEST(neither_a_poll_nor_a_failed_collective_loses_a_delivered_message) {
  run_each_fault(receive_after_the_end, "aa", "ab");
}

static void die_halfway_through_a_packet(member *self) {
  if (self->rank == 2) {
    atomic_fetch_add(&self->group->channel.segments[0]->inbox.reserved, UINT64_C(1) << 32);
  }
  plain_barrier(self);
  if (self->rank == 1) send_key(self, 4, 100, 0, 0);
  plain_barrier(self);
  if (self->rank == 2) _exit(0);
  if (self->rank == 0) receive_key(self, 4, 100, 1, 0);
}

TEST(a_rank_that_dies_while_writing_does_not_take_the_messages_of_others_with_it) {
  run_processes(3, die_halfway_through_a_packet);
}

static void stall_halfway_through_a_packet(member *self) {
  atomic_fetch_add(&self->group->channel.segments[0]->inbox.reserved, UINT64_C(1) << 32);
  assert_fails(end_transfer(begin_receive(self, 1, 0, 0), -1), HETRA_ERROR_TIMEOUT, "tag 0");
}

TEST(a_rank_that_stalls_while_writing_does_not_put_off_the_timeout) {
  run_ranks((job){stall_halfway_through_a_packet, 1, .options.timeout_seconds = 0.05});
}

static void send_to_the_dead(member *self) {
  if (self->rank == 0) send_key(self, 0, 1, 1, 0);
  plain_barrier(self);
  if (self->rank == 1) _exit(0);
  await_count(self->context, 1);
  hetra_view view = message(0, 1);
  assert_fails(hetra_send(self->group, &view, 1, 0, NULL), HETRA_ERROR_PEER_DIED, "rank 1");
  free(view.data);
}

TEST(even_a_small_send_to_a_dead_rank_fails) {
  atomic_int *has_died = shared_zeroed(sizeof *has_died);
  member *ranks = start_ranks((job){send_to_the_dead, 2, .processes = true, .context = has_died});
  assert_int_equal(waitid(P_PID, (id_t)ranks[1].process, &(siginfo_t){0}, WEXITED | WNOWAIT), 0);
  atomic_store(has_died, 1);
  finish_ranks(ranks);
}

static void go_on_without_rank_zero(member *self) {
  if (self->rank == 0) return;
  int32_t peer = 3 - self->rank;
  transfer early = begin_receive(self, UNBUFFERED, HETRA_ANY_SOURCE, 0);
  assert_fails(end_transfer(begin_receive(self, 1, 0, 0), -1), HETRA_ERROR_PEER_LEFT, "rank 0");
  assert_fails(end_transfer(begin_send(self, 0, 1, 0, 0), 0), HETRA_ERROR_PEER_LEFT, "rank 0");
  assert_fails(hetra_barrier(self->group, NULL), HETRA_ERROR_PEER_LEFT, "rank 0");
  send_key(self, self->rank, UNBUFFERED, peer, 0);
  assert_ok(end_transfer(early, peer));
  if (self->rank == 1) {
    receive_key(self, 0, 0, 2, 1);
    hetra_group_abort(self->group, "enough");
  } else {
    transfer late = begin_receive(self, 1, 1, 0);
    send_key(self, 0, 0, 1, 1);
    assert_fails(end_transfer(late, -1), HETRA_ERROR_ABORTED, "rank 1 aborted the group: enough");
  }
}

TEST(a_departure_stops_only_the_messages_that_need_the_rank_and_an_abort_then_stops_the_rest) {
  run_threads(3, go_on_without_rank_zero);
  run_ranks((job){go_on_without_rank_zero, .hosts = "aab"});
  run_ranks((job){go_on_without_rank_zero, .hosts = "abc"});
}

static void outlast_a_timeout(member *self) {
  transfer pending = {message(-1, 1)};
  hetra_message what = {sizeof what, &pending.view, 1 - self->rank, 5 + self->rank,
                        self->rank ? HETRA_NO_TIMEOUT : 0.2};
  assert_ok(hetra_group_set_timeout(self->group, 0.01));
  plain_barrier(self);
  assert_ok(hetra_receive_async(self->group, &what, NULL, &pending.future));
  watch_future(pending.future);
  assert_fails(end_transfer(pending, -1), HETRA_ERROR_TIMEOUT,
               "rank 0 reached its timeout of 0.2 s", "from rank 1", "tag 5");
}

TEST(a_message_has_its_own_timeout_which_runs_while_nobody_waits) {
  run_threads(2, outlast_a_timeout);
  run_ranks((job){outlast_a_timeout, .hosts = "ab"});
}

static void receive_the_wrong_length(member *self) {
  bool is_short = *(bool *)self->context;
  hetra_receipt receipt = {-7, -7};
  transfer pending = {message(-1, is_short ? 3 : 5)};
  hetra_message what = {sizeof what, &pending.view, .receipt = is_short ? &receipt : NULL};
  send_key(self, 0, 4, 0, 0);
  assert_ok(hetra_receive_async(self->group, &what, NULL, &pending.future));
  assert_fails(end_transfer(pending, -1), HETRA_ERROR_MISMATCH, "send of i32[1, 4]");
  assert_int_equal(receipt.count, -7);
}

TEST(a_receive_may_not_be_shorter_than_its_message_nor_longer_without_a_receipt) {
  run_ranks((job){receive_the_wrong_length, 1, .context = &(bool){true}});
  run_ranks((job){receive_the_wrong_length, 1, .context = &(bool){false}});
}

static void skip_a_send(member *self) {
  if (self->rank == 1) {
    assert_fails(end_transfer(begin_receive(self, 1, 0, 0), -1), HETRA_ERROR_ABORTED,
                 "rank 0 could not run send", "bad batch");
    return;
  }
  hetra_stream *stream = new_stream();
  transfer send = {message(0, 1)};
  hetra_message what = {sizeof what, &send.view, 1};
  assert_ok(hetra_stream_launch(stream, give_up, "bad batch"));
  assert_ok(hetra_send_async(self->group, &what, stream, &send.future));
  assert_fails(end_transfer(send, 0), HETRA_ERROR_ABORTED, "bad batch");
  hetra_stream_release(stream);
}

TEST(a_message_that_a_failed_stream_skips_fails_its_future_and_its_peer) {
  run_threads(2, skip_a_send);
}

static void abort_in_mid_transfer(member *self) {
  enum { LONG = 1 << 22 };
  transfer pending = self->rank ? begin_send(self, 1, LONG, 0, 0) : begin_receive(self, LONG, 1, 0);
  plain_barrier(self);
  sleep_for(0.002);
  if (self->rank == 0) hetra_group_abort(self->group, NULL);
  (void)!hetra_future_synchronize(pending.future, HETRA_NO_TIMEOUT, NULL);
  hetra_future_release(pending.future);
  free(pending.view.data);  // which unmaps it
  for (int i = 0; i < 20; i++, sleep_for(1e-3)) (void)!hetra_group_status(self->group);
  plain_barrier(self);
}

TEST(a_buffer_may_be_freed_as_soon_as_its_future_has_failed) {
  run_threads(2, abort_in_mid_transfer);
  run_ranks((job){abort_in_mid_transfer, .hosts = "ab", .delivery = ERRATIC});
}

typedef struct inheritance {
  member *self;
  transfer pending;
} inheritance;

static void use_what_was_inherited(void *context) {
  inheritance *got = context;
  hetra_message what = {sizeof what, &got->pending.view};
  hetra_future *future;
  assert_fails(hetra_future_synchronize(got->pending.future, HETRA_NO_TIMEOUT, NULL),
               HETRA_ERROR_INVALID_STATE, "forked");
  assert_fails(hetra_send_async(got->self->group, &what, NULL, &future), HETRA_ERROR_INVALID_STATE,
               "fork");
  assert_fails(hetra_receive_async(got->self->group, &what, NULL, &future),
               HETRA_ERROR_INVALID_STATE, "fork");
  hetra_group_abort(got->self->group, NULL);
  hetra_group_close(got->self->group);
  leave_group(got->self);
}

static void release_what_was_inherited(void *self) { leave_group(self); }

static void fork_with_a_message_pending(member *self) {
  inheritance got = {self, begin_receive(self, 1, 0, 0)};
  assert_process_succeeds(start_process(use_what_was_inherited, &got));
  send_key(self, 3, 1, 0, 0);
  assert_ok(end_transfer(got.pending, 3));
  assert_process_succeeds(start_process(release_what_was_inherited, self));
}

TEST(a_forked_child_is_refused_and_leaves_its_parents_messages_alone) {
  run_processes(1, fork_with_a_message_pending);
}
