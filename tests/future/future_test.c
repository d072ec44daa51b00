// Futures, and tables of them.
#include <sys/wait.h>
#include <unistd.h>

#include "future/future.h"
#include "support/mock_backend.h"
#include "support/ranks.h"
#include "support/streams.h"

static hetra_tensor *new_tensor(int64_t count) {
  hetra_tensor *tensor;
  assert_ok(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, &count, &tensor));
  return tensor;
}

static float *floats_of(hetra_tensor *tensor) {
  const hetra_view *view = hetra_tensor_view(tensor);
  return (float *)((char *)view->data + view->offset);
}

static hetra_future *record(hetra_tensor *value, hetra_stream *stream) {
  hetra_future *future;
  assert_ok(hetra_future_record(value, stream, &future));
  return future;
}

static bool is_done(hetra_future *future) {
  bool done;
  assert_ok(hetra_future_query(future, &done));
  return done;
}

// A future of a tensor that a held-up stream will fill with sevens.
typedef struct pending {
  gate closed;
  hetra_stream *stream;
  hetra_future *future;
} pending;

static void hold_up(pending *work) {
  work->closed = 0;
  work->stream = new_stream();
  hetra_tensor *value = new_tensor(256);
  assert_ok(hetra_fill(0, hetra_tensor_view(value), NULL));
  block_until_open(work->stream, &work->closed);
  assert_ok(hetra_fill(7, hetra_tensor_view(value), work->stream));
  work->future = record(value, work->stream);
  hetra_tensor_release(value);
}

static void wind_up(pending *work) {
  open_gate(&work->closed);
  assert_ok(hetra_stream_synchronize(work->stream));
  hetra_stream_release(work->stream);
  hetra_future_release(work->future);
}

TEST(a_resolved_future_gives_its_value_at_once_and_starts_no_device) {
  hetra_future *future;
  hetra_tensor *value = (hetra_tensor *)&future;
  assert_ok(hetra_future_resolved(NULL, &future));
  assert_ok(hetra_future_wait(future, NULL, &value));
  assert_null(value);
  assert_false(hetra_device_is_started(hetra_cpu(0)));
  hetra_future_release(future);

  hetra_tensor *given = new_tensor(1);
  assert_ok(hetra_future_resolved(given, &future));
  hetra_tensor_release(given);
  assert_true(is_done(future));
  assert_ok(hetra_future_synchronize(future, 0, &value));
  assert_ptr_equal(value, given);
  assert_ok(hetra_fill(1, hetra_tensor_view(value), NULL));
  hetra_future_release(future);
}

TEST(every_stream_that_waits_is_held_back_and_the_host_is_not) {
  pending work;
  hold_up(&work);
  hetra_stream *waiters[] = {new_stream(), new_stream()};
  float seen[2][256] = {0};
  for (int i = 0; i < 2; i++) {
    hetra_tensor *value;
    assert_ok(hetra_future_wait(work.future, waiters[i], &value));
    assert_false(stream_is_idle(waiters[i]));
    hetra_view copy = hetra_view_1d(seen[i], HETRA_F32, 256);
    assert_ok(hetra_copy(hetra_tensor_view(value), &copy, waiters[i]));
  }
  open_gate(&work.closed);
  for (int i = 0; i < 2; i++) {
    assert_ok(hetra_stream_synchronize(waiters[i]));
    assert_true(seen[i][0] == 7 && seen[i][255] == 7);
    hetra_stream_release(waiters[i]);
  }
  wind_up(&work);
}

TEST(a_host_wait_can_time_out_and_be_tried_again) {
  pending work;
  hold_up(&work);
  hetra_tensor *value = NULL;
  assert_false(is_done(work.future));
  assert_fails(hetra_future_synchronize(work.future, 0, &value), HETRA_ERROR_TIMEOUT, "unfinished");
  assert_fails(hetra_future_synchronize(work.future, 0.02, &value), HETRA_ERROR_TIMEOUT, "0.02 s");
  assert_invalid(hetra_future_synchronize(work.future, -2, &value), "timeout_seconds");
  assert_null(value);
  open_gate(&work.closed);
  assert_ok(hetra_future_synchronize(work.future, HETRA_NO_TIMEOUT, &value));
  assert_true(floats_of(value)[255] == 7);
  wind_up(&work);
}

TEST(a_future_does_not_wait_for_work_queued_after_it) {
  pending work;
  hold_up(&work);
  gate later = 0;
  block_until_open(work.stream, &later);
  open_gate(&work.closed);
  assert_ok(hetra_future_synchronize(work.future, HETRA_NO_TIMEOUT, NULL));
  open_gate(&later);
  wind_up(&work);
}

TEST(the_values_memory_is_kept_for_a_stream_that_waited) {
  hetra_tensor *value = new_tensor(256);
  float *address = floats_of(value);
  hetra_future *future = record(value, NULL);
  hetra_stream *reader = new_stream();
  gate closed = 0;
  assert_ok(hetra_future_wait(future, reader, NULL));
  block_until_open(reader, &closed);  // the caller's own work on it
  hetra_tensor_release(value);
  hetra_future_release(future);
  value = new_tensor(256);
  assert_ptr_not_equal(floats_of(value), address);
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(reader));
  hetra_tensor_release(value);
  hetra_stream_release(reader);
}

static void *open_later(void *closed) {
  sleep_for(0.03);
  open_gate(closed);
  return NULL;
}

TEST(the_value_can_be_read_as_soon_as_the_inline_stream_has_waited) {
  pending work;
  hold_up(&work);
  pthread_t opener = start_thread(open_later, &work.closed);
  hetra_tensor *value;
  assert_ok(hetra_future_wait(work.future, NULL, &value));
  assert_true(floats_of(value)[255] == 7);
  join_thread(opener);
  wind_up(&work);
}

typedef struct witness {
  atomic_int *clock;
  int time;
  hetra_status outcome;
  hetra_tensor *value;
  char message[64];
} witness;

static void testify(void *context, hetra_status outcome, hetra_tensor *value) {
  witness *self = context;
  self->outcome = outcome;
  self->value = value;
  if (outcome) snprintf(self->message, sizeof self->message, "%s", hetra_error_message());
  self->time = ++*self->clock;
}

TEST(callbacks_run_once_in_order_and_at_once_when_added_late) {
  pending work;
  hold_up(&work);
  atomic_int clock = 0;
  witness seen[3] = {{&clock}, {&clock}, {&clock}};
  assert_ok(hetra_future_on_completion(work.future, testify, &seen[0]));
  assert_ok(hetra_future_on_completion(work.future, testify, &seen[1]));
  assert_int_equal(clock, 0);
  open_gate(&work.closed);
  assert_ok(hetra_stream_synchronize(work.stream));
  assert_ok(hetra_future_on_completion(work.future, testify, &seen[2]));
  for (int i = 0; i < 3; i++) {
    assert_int_equal(seen[i].time, i + 1);
    assert_int_equal(seen[i].outcome, HETRA_OK);
    assert_non_null(seen[i].value);
  }
  wind_up(&work);
  assert_int_equal(clock, 3);
}

static void count_call(void *counter, hetra_status outcome, hetra_tensor *value) {
  (void)value;
  assert_ok(outcome);
  ++*(atomic_int *)counter;
}

TEST(a_callback_that_races_with_completion_runs_exactly_once) {
  hetra_stream *stream = new_stream();
  atomic_int calls = 0, work = 0;
  for (int i = 0; i < 5000; i++) {
    assert_ok(hetra_stream_launch(stream, increment, &work));
    hetra_future *future = record(NULL, stream);
    assert_ok(hetra_future_on_completion(future, count_call, &calls));
    hetra_future_release(future);
  }
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(calls, 5000);
  hetra_stream_release(stream);
}

TEST(a_failure_reaches_every_kind_of_waiter) {
  hetra_stream *stream = new_stream(), *waiter = new_stream();
  gate closed = 0;
  block_until_open(stream, &closed);
  assert_ok(hetra_stream_launch(stream, give_up, "no luck"));
  hetra_future *future = record(NULL, stream);
  atomic_int clock = 0;
  witness seen = {&clock};
  assert_ok(hetra_future_on_completion(future, testify, &seen));
  assert_ok(hetra_future_wait(future, waiter, NULL));
  open_gate(&closed);
  bool done;
  assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_ABORTED, "no luck");
  assert_fails(hetra_future_synchronize(future, 0, NULL), HETRA_ERROR_ABORTED, "no luck");
  assert_fails(hetra_future_query(future, &done), HETRA_ERROR_ABORTED, "no luck");
  assert_fails(hetra_future_wait(future, NULL, NULL), HETRA_ERROR_ABORTED, "no luck");
  assert_fails(hetra_stream_synchronize(waiter), HETRA_ERROR_ABORTED, "no luck");
  assert_int_equal(seen.outcome, HETRA_ERROR_ABORTED);
  assert_contains(seen.message, "no luck");
  hetra_future_release(future);

  future = record(NULL, stream);
  assert_fails(hetra_future_query(future, &done), HETRA_ERROR_ABORTED, "no luck");
  hetra_future_release(future);
  hetra_stream_release(waiter);
  hetra_stream_release(stream);
}

static void *fail_later(void *promise) {
  sleep_for(0.03);
  hetra_promise_finish(promise, hetra_failure_capture(give_up("too late")));
  return NULL;
}

TEST(streams_wait_for_a_future_that_has_no_event_and_inherit_its_failure) {
  hetra_future *promise;
  assert_ok(hetra_promise_create(&promise));
  hetra_stream *waiter = new_stream();
  assert_ok(hetra_future_wait(promise, waiter, NULL));
  assert_false(stream_is_idle(waiter));
  pthread_t finisher = start_thread(fail_later, promise);
  assert_fails(hetra_future_wait(promise, NULL, NULL), HETRA_ERROR_ABORTED, "too late");
  assert_fails(hetra_stream_synchronize(waiter), HETRA_ERROR_ABORTED, "too late");
  join_thread(finisher);
  hetra_future_release(promise);
  hetra_stream_release(waiter);
}

static void reduce_behind_a_future(member *self) {
  hetra_stream *stream = new_stream();
  hetra_tensor *sum = new_tensor(1000);
  assert_ok(hetra_fill(self->rank + 1, hetra_tensor_view(sum), stream));
  if (self->rank == 1) plain_barrier(self);
  assert_ok(all_reduce(self->workspace, *hetra_tensor_view(sum), stream));
  hetra_future *future = record(sum, stream);
  hetra_tensor_release(sum);
  hetra_stream_release(stream);
  leave_group(self);
  if (self->rank == 0) {
    assert_false(is_done(future));
    plain_barrier(self);
  }
  assert_ok(hetra_future_synchronize(future, HETRA_NO_TIMEOUT, &sum));
  assert_true(floats_of(sum)[999] == 3);
  hetra_future_release(future);
}

TEST(a_collective_gives_a_future_that_outlives_its_stream_and_group) {
  run_threads(2, reduce_behind_a_future);
}

static void outlive_a_peer(member *self) {
  if (self->rank == 1) {
    plain_barrier(self);
    _exit(0);
  }
  hetra_stream *stream = new_stream();
  assert_ok(hetra_barrier(self->group, stream));
  hetra_future *future = record(NULL, stream);
  plain_barrier(self);
  assert_fails(hetra_future_synchronize(future, 30, NULL), HETRA_ERROR_PEER_DIED, "rank 1 died");
  hetra_future_release(future);
  hetra_stream_release(stream);
}

TEST(a_future_reports_a_peers_death) { run_processes(2, outlive_a_peer); }

TEST(a_forked_child_is_refused_a_future_that_it_could_never_see_finish) {
  pending work;
  hold_up(&work);
  pid_t child = fork();
  if (child == 0) {
    assert_fails(hetra_future_synchronize(work.future, HETRA_NO_TIMEOUT, NULL),
                 HETRA_ERROR_INVALID_STATE, "forked");
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  assert_int_equal(status, 0);
  wind_up(&work);
}

static atomic_int deleted;
static void count_deletion(void *unused) {
  (void)unused;
  deleted++;
}

// Its end can be seen in `deleted`.
static void add_watched(hetra_future_table *table, int64_t id) {
  static float memory;
  hetra_view view = hetra_view_1d(&memory, HETRA_F32, 1);
  hetra_tensor *value;
  assert_ok(hetra_tensor_wrap(&view, 0, count_deletion, NULL, &value));
  hetra_future *future = record(value, NULL);
  assert_ok(hetra_future_table_add(table, id, future));
  hetra_future_release(future);
  hetra_tensor_release(value);
}

TEST(a_table_drops_a_future_when_it_is_replaced_waited_for_removed_or_torn_down) {
  hetra_future_table *table;
  assert_ok(hetra_future_table_create(&table));
  int64_t ids[] = {5, INT64_MIN, 9, INT64_MAX, -3, 7};
  FOR_EACH (id, ids) add_watched(table, *id);
  assert_int_equal(hetra_future_table_count(table), 6);
  add_watched(table, 9);
  assert_int_equal(deleted, 1);

  hetra_tensor *value;
  assert_ok(hetra_future_table_wait(table, -3, NULL, &value));
  assert_int_equal(deleted, 1);
  hetra_tensor_release(value);
  assert_int_equal(deleted, 2);
  assert_fails(hetra_future_table_wait(table, -3, NULL, &value), HETRA_ERROR_NOT_FOUND,
               "future -3");

  hetra_future_table_remove(table, INT64_MAX);
  hetra_future_table_remove(table, 6);
  assert_int_equal(deleted, 3);
  assert_int_equal(hetra_future_table_count(table), 4);
  hetra_future_table_destroy(table);
  assert_int_equal(deleted, 7);
}

TEST(a_future_that_its_table_dropped_still_orders_a_later_wait) {
  pending work;
  hold_up(&work);
  hetra_future_table *table;
  assert_ok(hetra_future_table_create(&table));
  assert_ok(hetra_future_table_add(table, 1, work.future));
  hetra_future_table_destroy(table);
  hetra_tensor *value;
  hetra_stream *waiter = new_stream();
  assert_ok(hetra_future_wait(work.future, waiter, &value));
  assert_false(stream_is_idle(waiter));
  open_gate(&work.closed);
  assert_ok(hetra_stream_synchronize(waiter));
  hetra_stream_release(waiter);
  assert_true(floats_of(value)[0] == 7);
  wind_up(&work);
}

static hetra_status never_idle(void *stream, bool *idle) {
  (void)stream;
  *idle = false;
  return HETRA_OK;
}

TEST(a_tables_teardown_destroys_its_futures_events) {
  hetra_backend backend = mock_table("mock");
  mock_add_streams_and_events(&backend);
  backend.stream_query = never_idle;
  hetra_stream *stream;
  assert_ok(hetra_stream_create(mock_register(backend, 0), 0, &stream));
  hetra_future_table *table;
  assert_ok(hetra_future_table_create(&table));
  for (int i = 0; i < 5; i++) {
    hetra_future *future = record(NULL, stream);
    assert_ok(hetra_future_table_add(table, i % 3, future));
    hetra_future_release(future);
  }
  assert_int_equal(mock.live_events, 3);
  hetra_future_table_destroy(table);
  assert_int_equal(mock.live_events, 0);
  hetra_stream_release(stream);
}
