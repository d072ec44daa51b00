// Non-blocking messages and the exchange, while all goes well.
#include "comm/group/group.h"
#include "comm/p2p/endpoint.h"
#include "future/future.h"
#include "support/messages.h"
#include "support/random.h"
#include "support/streams.h"

// ---- Any number and order

#define CROWD 18
#define QUARTER_MIB 65536  // elements

static void send_to_all_then_receive(member *self) {
  transfer sends[CROWD] = {0};
  for (int32_t i = 1; i < self->size; i++) {
    sends[i] = begin_send(self, self->rank, QUARTER_MIB, (self->rank + i) % self->size, 0);
  }
  for (int32_t i = 1; i < self->size; i++) {
    int32_t peer = (self->rank + i) % self->size;
    receive_key(self, peer, QUARTER_MIB, peer, 0);
  }
  for (int32_t i = 1; i < self->size; i++) assert_ok(end_transfer(sends[i], self->rank));
}

TEST(every_rank_may_send_to_every_other_before_any_receives) {
  run_threads(CROWD, send_to_all_then_receive);
  run_across_hosts(send_to_all_then_receive);
}

static void exchange_with_all(member *self) {
  hetra_view own = message(self->rank, QUARTER_MIB), theirs[CROWD];
  hetra_message sends[CROWD], receives[CROWD];
  hetra_receipt receipts[CROWD];
  for (int32_t peer = 0; peer < self->size; peer++) {
    theirs[peer] = message(-1, QUARTER_MIB);
    sends[peer] = (hetra_message){sizeof *sends, &own, peer, 3};
    receives[peer] = (hetra_message){sizeof *receives, &theirs[peer], HETRA_ANY_SOURCE, 3,
                                     .receipt = &receipts[peer]};
  }
  hetra_stream *stream = self->rank % 2 ? new_stream() : NULL;
  assert_ok(hetra_exchange(self->group, self->size, sends, self->size, receives, stream));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
  int32_t sources = 0;
  for (int32_t i = 0; i < self->size; i++) {
    sources |= 1 << receipts[i].source;
    check_and_free(theirs[i], receipts[i].source);
  }
  assert_int_equal(sources, (1 << self->size) - 1);
  free(own.data);
}

TEST(an_exchange_among_all_ranks_cannot_deadlock) {
  run_threads(CROWD, exchange_with_all);
  run_across_hosts(exchange_with_all);
}

// The keys that finding each key once would compare.
static int64_t comparisons(member *self, int64_t keys) {
  hetra_endpoint *endpoint = self->group->channel.endpoint;
  int64_t total = 0;
  hetra_lock_acquire(&endpoint->lock);
  assert_int_equal(endpoint->table.keys, keys);
  for (int64_t i = 0; i < INT64_C(1) << endpoint->table.bits; i++) {
    int64_t depth = 0;
    for (hetra_match_entry *e = endpoint->table.buckets[i]; e; e = e->next) total += ++depth;
  }
  hetra_lock_release(&endpoint->lock);
  return total;
}

#define MANY (SLOWED ? 3000 : 20000)

static void post_many_and_match_in_reverse(member *self) {
  static transfer pending[20000];
  int32_t stride = *(int32_t *)self->context;
  for (int32_t i = 0; self->rank == 0 && i < MANY; i++) {
    pending[i] = begin_receive(self, 1, 1, i * stride);
  }
  if (self->rank == 0) assert_in_range(comparisons(self, MANY), MANY, 2 * MANY);
  plain_barrier(self);
  for (int32_t i = MANY - 1; i >= 0; i--) {
    if (self->rank == 0) assert_ok(end_transfer(pending[i], i));
    if (self->rank == 1) send_key(self, i, 1, 0, i * stride);
  }
}

TEST(matching_costs_the_same_however_many_receives_are_pending) {
  int32_t strides[] = {1, 65536};
  FOR_EACH (stride, strides) run_ranks((job){post_many_and_match_in_reverse, 2, .context = stride});
}

static void send_many_and_receive_in_reverse(member *self) {
  static transfer pending[20000];
  for (int32_t i = 0; self->rank == 1 && i < MANY; i++) pending[i] = begin_send(self, i, 1, 0, i);
  for (int32_t i = MANY - 1; i >= 0; i--) {
    if (self->rank == 1) assert_ok(end_transfer(pending[i], i));
    if (self->rank == 0) receive_key(self, i, 1, 1, i);
    // Each of the rest can be found by its source or as any source's.
    if (self->rank == 0 && i == MANY - 1) assert_in_range(comparisons(self, 2 * i), i, 4 * i);
  }
}

TEST(matching_costs_the_same_however_many_messages_are_unexpected) {
  run_threads(2, send_many_and_receive_in_reverse);
  run_ranks((job){send_many_and_receive_in_reverse, .hosts = "ab"});
}

static void flood(member *self) {
  enum { COUNT = 100, ELEMENTS = 32768 };
  transfer sends[COUNT + 1] = {0};
  for (int32_t i = 0; self->rank == 1 && i <= COUNT; i++) {
    sends[i] = begin_send(self, i, ELEMENTS, 0, i == COUNT);
  }
  if (self->rank == 0) receive_key(self, COUNT, ELEMENTS, 1, 1);
  if (self->rank == 1) {
    assert_ok(end_transfer(sends[COUNT], COUNT));
    int64_t buffered = 0;
    for (int32_t i = 0; i < COUNT; i++) {
      bool done;
      assert_ok(hetra_future_query(sends[i].future, &done));
      buffered += done * ELEMENTS * 4;
    }
    assert_in_range(buffered, 1 << 20, 2 << 20);
  }
  plain_barrier(self);
  for (int32_t i = 0; i < COUNT; i++) {
    if (self->rank == 0) receive_key(self, i, ELEMENTS, 1, 0);
    if (self->rank == 1) assert_ok(end_transfer(sends[i], i));
  }
}

TEST(a_rank_keeps_at_most_two_mebibytes_that_a_peer_sent_unasked) {
  run_threads(2, flood);
  run_ranks((job){flood, .hosts = "ab", .delivery = ERRATIC});
}

static void write_past_an_idle_rank(member *self) {
  enum { COUNT = 2 * HETRA_INBOX_SLOTS };
  static transfer sends[COUNT];
  for (int32_t i = 0; self->rank == 0 && i < COUNT; i++) sends[i] = begin_send(self, i, 1, 1, 0);
  if (self->rank == 0) send_key(self, 7, UNBUFFERED, 2, 0);
  if (self->rank == 2) receive_key(self, 7, UNBUFFERED, 0, 0);
  plain_barrier(self);
  for (int32_t i = 0; i < COUNT; i++) {
    if (self->rank == 0) assert_ok(end_transfer(sends[i], i));
    if (self->rank == 1) receive_key(self, i, 1, 0, 0);
  }
}

TEST(a_rank_that_is_not_receiving_holds_up_only_its_own_messages) {
  run_threads(3, write_past_an_idle_rank);
  run_ranks((job){write_past_an_idle_rank, .hosts = "abc", .delivery = STUBBORN});
}

static void mix_named_and_wild(member *self) {
  int32_t sources[] = {1, HETRA_ANY_SOURCE, 1, 1, HETRA_ANY_SOURCE, HETRA_ANY_SOURCE, 1};
  transfer pending[COUNT_OF(sources)];
  for (int32_t first = 0; first < 2; first++) {
    if (self->rank != first) plain_barrier(self);
    for (int32_t i = 0; i < (int32_t)COUNT_OF(sources); i++) {
      int64_t count = i % 2 ? UNBUFFERED : 1;
      pending[i] =
          self->rank ? begin_send(self, i, count, 0, 0) : begin_receive(self, count, sources[i], 0);
    }
    if (self->rank == first) plain_barrier(self);
    FOR_EACH (each, pending) assert_ok(end_transfer(*each, (int32_t)(each - pending)));
  }
}

TEST(a_message_goes_to_the_oldest_receive_whether_that_names_its_source_or_not) {
  run_threads(2, mix_named_and_wild);
  run_ranks((job){mix_named_and_wild, .hosts = "ab", .delivery = ERRATIC});
}

// ---- Random traffic

enum { TAGS = 3, WILD_TAG = TAGS - 1, LONGEST = 70000, MOST_RANKS = 8, MOST_MESSAGES = 120 };

typedef struct call {
  bool sends;
  int32_t peer, tag;
  int32_t *data;
  int64_t stride;
  hetra_receipt receipt;
  hetra_future *future;
} call;

static int32_t key_of(int32_t from, int32_t to, int32_t tag, int32_t number) {
  return ((number * MOST_RANKS + from) * MOST_RANKS + to) * TAGS + tag;
}

static int64_t length_of(int32_t key) {
  generator own = seeded(1000 + (uint64_t)key);
  int64_t limits[] = {0, 30, 30, 3000, 33000, LONGEST};
  return random_between(&own, 0, limits[random_between(&own, 0, COUNT_OF(limits) - 1)]);
}

static void begin_call(member *self, call *c, int32_t key, hetra_stream *stream) {
  int64_t count = c->sends ? length_of(key) : LONGEST;
  c->data = allocate((size_t)(count * c->stride) + 1, sizeof *c->data);
  for (int64_t i = 0; c->sends && i < count; i++) c->data[i * c->stride] = key + (int32_t)i;
  hetra_view view = hetra_view_1d(c->data, HETRA_I32, count);
  view.strides[0] = c->stride;
  int32_t peer = !c->sends && c->tag == WILD_TAG ? HETRA_ANY_SOURCE : c->peer;
  hetra_message what = {sizeof what, &view, peer, c->tag, .receipt = &c->receipt};
  assert_ok(
      (c->sends ? hetra_send_async : hetra_receive_async)(self->group, &what, stream, &c->future));
}

// All ranks draw the same messages, and each begins its own ends of them in an order of its own.
static void pass_random_traffic(member *self) {
  generator shared = seeded(0), own = seeded(1 + (uint64_t)self->rank);
  int32_t sent[MOST_RANKS][TAGS] = {0}, received[MOST_RANKS][TAGS] = {0};
  hetra_stream *spare = new_stream();
  for (int round = 0; round < (SLOWED ? 2 : 6); round++) {
    call calls[2 * MOST_MESSAGES];
    int64_t count = 0;
    for (int64_t i = random_between(&shared, 1, MOST_MESSAGES); i > 0; i--) {
      int32_t from = (int32_t)random_between(&shared, 0, self->size - 1);
      int32_t to = (int32_t)random_between(&shared, 0, self->size - 1);
      int32_t tag = (int32_t)random_between(&shared, 0, TAGS - 1);
      for (int sends = 0; sends < 2; sends++) {
        if (self->rank != (sends ? from : to)) continue;
        int64_t place = random_between(&own, 0, count);
        calls[count] = (call){0};
        calls[count++] = calls[place];
        calls[place] = (call){sends, sends ? to : from, tag, .stride = random_between(&own, 1, 2)};
      }
    }
    hetra_stream *stream = random_between(&own, 0, 1) ? spare : NULL;
    for (call *c = calls; c < calls + count; c++) {
      int32_t key = c->sends ? key_of(self->rank, c->peer, c->tag, sent[c->peer][c->tag]++) : 0;
      begin_call(self, c, key, stream);
      if (random_between(&own, 0, 30) == 0) sleep_for(0.001);
    }
    if (random_between(&shared, 0, 1)) assert_ok(sum_and_check(self->workspace, 50000, round));
    for (call *c = calls; c < calls + count; c++) {
      if (random_between(&own, 0, 9) == 0) watch_future(c->future);
      assert_ok(hetra_future_synchronize(c->future, HETRA_NO_TIMEOUT, NULL));
      hetra_future_release(c->future);
      int32_t source = c->receipt.source;
      if (!c->sends) {
        assert_true(c->tag == WILD_TAG || source == c->peer);
        int32_t key = key_of(source, self->rank, c->tag, received[source][c->tag]++);
        assert_int_equal(c->receipt.count, length_of(key));
        for (int64_t i = 0; i < LONGEST * c->stride; i++) {
          bool is_written = i % c->stride == 0 && i / c->stride < c->receipt.count;
          assert_that(c->data[i] == (is_written ? key + i / c->stride : 0), "message %d", key);
        }
      }
      free(c->data);
    }
    plain_barrier(self);  // or a receive from any source could take a message of the next round
  }
  hetra_stream_release(spare);
}

TEST(random_traffic_arrives_whole_and_in_order) {
  run_threads(1, pass_random_traffic);
  run_threads(4, pass_random_traffic);
  run_processes(3, pass_random_traffic);
  run_across_hosts(pass_random_traffic);
}

// ---- Progress

static void send_across_a_barrier(member *self) {
  transfer send = {0};
  if (self->rank == 0) send = begin_send(self, 1, 3 << 18, 1, 0);
  if (self->rank == 1) receive_key(self, 1, 3 << 18, 0, 0);
  assert_ok(hetra_barrier(self->group, NULL));
  if (self->rank == 0) assert_ok(end_transfer(send, 1));
}

static void leave_it_to_the_library(member *self) {
  send_across_a_barrier(self);
  for (int i = 0; i < 2; i++) {
    transfer pending =
        self->rank ? begin_send(self, 2, 3 << 18, 0, 0) : begin_receive(self, 3 << 18, 1, 0);
    watch_future(pending.future);
    assert_ok(end_transfer(pending, 2));
    if (i == 0) sleep_for(0.15);  // for the progress thread to park
  }
}

TEST(messages_move_while_nobody_waits) {
  run_processes(2, leave_it_to_the_library);
  for (delivery kind = PROMPT; kind <= LAZY; kind++) {
    run_ranks((job){leave_it_to_the_library, .hosts = "ab", .delivery = kind});
  }
}

static _Thread_local bool is_a_rank;
static hetra_status (*progress_network)(void *context);

static hetra_status progress_only_in_ranks(void *context) {
  assert_that(is_a_rank, "a thread of the library's has called the transport");
  return progress_network(context);
}

static void keep_the_transport_to_the_rank(member *self) {
  is_a_rank = true;
  hetra_transport transport = mock_transport(self->network, self->rank);
  if (self->rank == 0) progress_network = transport.progress;
  plain_barrier(self);
  transport.progress = progress_only_in_ranks;
  transport.no_progress_thread = true;
  hetra_group_options options = {sizeof options, .host = self->rank ? "b" : "a"};
  assert_ok(hetra_group_create_with_transport(&transport, &options, &self->group));
  send_across_a_barrier(self);
  transfer pending =
      self->rank ? begin_send(self, 2, UNBUFFERED, 0, 0) : begin_receive(self, UNBUFFERED, 1, 0);
  for (bool done = false; !done; sleep_for(1e-4)) {
    assert_ok(hetra_future_query(pending.future, &done));
  }
  assert_ok(end_transfer(pending, 2));
  if (self->rank == 0) receive_key(self, 3, UNBUFFERED, 1, 0);
  if (self->rank == 0) return;
  pending = begin_send(self, 3, UNBUFFERED, 0, 0);
  assert_ok(hetra_group_synchronize(self->group));
  assert_ok(end_transfer(pending, 3));
}

TEST(a_transport_that_wants_no_progress_thread_is_moved_by_any_call) {
  run_ranks((job){keep_the_transport_to_the_rank, .hosts = "ab", .ungrouped = true});
}

static void count_threads(member *self) {
  int before = count_entries("/proc/self/task");
  send_key(self, 0, 1, 0, 0);
  receive_key(self, 0, 1, 0, 0);
  assert_int_equal(count_entries("/proc/self/task"), before);
  transfer pending[] = {begin_receive(self, 1, 0, 0), begin_send(self, 0, 1, 0, 0)};
  FOR_EACH (each, pending) assert_ok(end_transfer(*each, 0));
  assert_int_equal(count_entries("/proc/self/task"), before + 1);
  hetra_endpoint *endpoint = self->group->channel.endpoint;
  for (bool is_parked = false; !is_parked; sleep_for(0.01)) {
    hetra_lock_acquire(&endpoint->lock);
    is_parked = endpoint->is_parked;
    hetra_lock_release(&endpoint->lock);
  }
  leave_group(self);
  while (count_entries("/proc/self/task") > before) sleep_for(1e-3);
}

TEST(a_group_has_a_thread_only_from_its_first_non_blocking_call_and_parks_it_when_idle) {
  run_threads(1, count_threads);
}

// ---- Callbacks, streams and tensors

typedef struct rally {
  member *self;
  int32_t ball, hits;
  atomic_int is_over;
} rally;

static void hit(void *context, hetra_status outcome, hetra_tensor *value) {
  (void)value;
  rally *r = context;
  assert_ok(outcome);
  assert_int_equal(r->ball, r->hits);
  if (r->hits == MANY) {
    atomic_store(&r->is_over, 1);
    return;
  }
  int32_t next = ++r->hits;
  hetra_view from = hetra_view_1d(&next, HETRA_I32, 1), to = hetra_view_1d(&r->ball, HETRA_I32, 1);
  hetra_message send = {sizeof send, &from}, receive = {sizeof receive, &to};
  hetra_future *sent, *received;
  assert_ok(hetra_send_async(r->self->group, &send, NULL, &sent));
  assert_ok(hetra_future_synchronize(sent, HETRA_NO_TIMEOUT, NULL));
  assert_ok(hetra_receive_async(r->self->group, &receive, NULL, &received));
  hetra_future_release(sent);
  bool is_late = hetra_future_is_done(received);
  assert_that(!is_late, "callback %d would run inside the one before", next);
  assert_ok(hetra_future_on_completion(received, hit, r));
  hetra_future_release(received);
}

static void play_a_rally(member *self) {
  rally r = {self};
  transfer first = begin_receive(self, 1, 0, 1);
  assert_ok(hetra_future_on_completion(first.future, hit, &r));
  send_key(self, 0, 1, 0, 1);
  await_count(&r.is_over, 1);
  assert_ok(end_transfer(first, 0));
}

TEST(a_callback_may_pass_further_messages_without_growing_the_stack) {
  run_threads(1, play_a_rally);
}

static void queue_behind_a_gate(member *self) {
  hetra_stream *stream = new_stream();
  gate closed = 0;
  hetra_view later = message(6, UNBUFFERED);
  transfer send = {message(0, UNBUFFERED)};
  hetra_message what = {sizeof what, &send.view};
  block_until_open(stream, &closed);
  assert_ok(hetra_copy(&later, &send.view, stream));
  assert_ok(hetra_send_async(self->group, &what, stream, &send.future));
  assert_fails(hetra_future_synchronize(send.future, 0.01, NULL), HETRA_ERROR_TIMEOUT, "future");
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(stream));  // with no receive yet
  receive_key(self, 6, UNBUFFERED, 0, 0);
  assert_ok(end_transfer(send, 6));
  hetra_stream_release(stream);
  free(later.data);
}

TEST(a_message_begins_in_stream_order_and_does_not_hold_up_its_stream) {
  run_threads(1, queue_behind_a_gate);
}

static hetra_tensor *filled(double value) {
  hetra_tensor *tensor;
  assert_ok(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, &(int64_t){UNBUFFERED}, &tensor));
  assert_ok(hetra_fill(value, hetra_tensor_view(tensor), NULL));
  return tensor;
}

static void send_and_let_go(member *self) {
  if (self->rank == 0) {
    hetra_tensor *tensor = filled(3);
    hetra_message what = {sizeof what, hetra_tensor_view(tensor), 1};
    hetra_future *future;
    assert_ok(hetra_send_async(self->group, &what, NULL, &future));
    hetra_future_release(future);
    hetra_tensor_release(tensor);
    hetra_tensor_release(filled(4));
    leave_group(self);
  }
  plain_barrier(self);
  if (self->rank == 0) return;
  hetra_tensor *tensor = filled(5);
  const hetra_view *view = hetra_tensor_view(tensor);
  assert_ok(hetra_receive(self->group, view, 0, 0, NULL, NULL));
  for (int i = 0; i < UNBUFFERED; i++) assert_true(((float *)hetra_view_address(view))[i] == 3);
  assert_fails(hetra_receive(self->group, view, 0, 0, NULL, NULL), HETRA_ERROR_PEER_LEFT, "rank 0");
  hetra_tensor_release(tensor);
}

TEST(a_pending_message_keeps_its_tensor_and_its_group_until_it_ends) {
  run_threads(2, send_and_let_go);
}

// ---- Arguments

static void refuse_and_stay_usable(member *self) {
  hetra_group *group = self->group;
  int32_t data[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  hetra_view all = hetra_view_1d(data, HETRA_I32, 8), even, odd;
  assert_ok(hetra_view_slice(&all, 0, 0, 8, 2, &even));
  assert_ok(hetra_view_slice(&all, 0, 1, 8, 2, &odd));
  hetra_message good = {sizeof good, &even}, into = {sizeof into, &odd},
                whole = {sizeof good, &all};
  hetra_future *future;
  assert_invalid(hetra_send_async(group, NULL, NULL, &future), "message is NULL");
  assert_invalid(hetra_send_async(group, &good, NULL, NULL), "future is NULL");
  assert_invalid(hetra_send_async(group, &(hetra_message){0, &all}, NULL, &future), "struct_size");
  assert_invalid(hetra_receive_async(group, &(hetra_message){sizeof good}, NULL, &future),
                 "output is missing");
  hetra_message bad[] = {good, {sizeof good, &even, .timeout_seconds = -3}};
  assert_invalid(hetra_exchange(group, 2, bad, 1, &into, NULL), "sends[1]: timeout_seconds is -3");
  assert_invalid(hetra_exchange(group, -1, bad, 0, NULL, NULL), "send_count is -1");
  assert_invalid(hetra_exchange(group, 0, NULL, 1, NULL, NULL), "receives is NULL");
  assert_invalid(hetra_exchange(group, 1, &good, 1, &good, NULL), "overlaps");
  assert_invalid(hetra_exchange(group, 2, (hetra_message[]){whole, good}, 1, &into, NULL),
                 "a send overlaps a receive");
  assert_invalid(hetra_exchange(group, 0, NULL, 2, (hetra_message[]){into, into}, NULL),
                 "a receive overlaps a receive");
  assert_ok(hetra_exchange(group, 0, NULL, 0, NULL, NULL));
  assert_ok(hetra_exchange(group, 1, &good, 1, &into, NULL));
  assert_memory_equal(data, ((int32_t[]){1, 1, 3, 3, 5, 5, 7, 7}), sizeof data);
}

TEST(bad_arguments_are_named_and_begin_nothing) { run_threads(1, refuse_and_stay_usable); }
