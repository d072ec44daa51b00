#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

// Long enough for work that wrongly does not wait to show itself.
#define GRACE 0.03

static void release_streams(hetra_stream *first, hetra_stream *second) {
  hetra_stream_release(first);
  hetra_stream_release(second);
}

TEST(an_unrecorded_event_is_done_and_holds_nobody_up) {
  hetra_event *event = new_event(0);
  hetra_stream *waiter = new_stream(), *blocked = new_stream();
  assert_int_equal(hetra_event_version(event), 0);
  assert_true(event_is_done(event));
  assert_ok(hetra_event_synchronize(event));
  assert_ok(hetra_stream_wait_event(waiter, event));
  gate held = 0;
  block_until_open(blocked, &held);
  assert_ok(hetra_event_record(event, blocked));
  assert_ok(hetra_stream_synchronize(waiter));
  open_gate(&held);
  assert_ok(hetra_event_synchronize(event));
  hetra_event_release(event);
  release_streams(waiter, blocked);
}

TEST(a_blocked_stream_holds_up_the_one_that_waits_for_it_and_no_other) {
  hetra_stream *blocked = new_stream(), *waiter = new_stream(), *unrelated = new_stream();
  hetra_event *event = new_event(0);
  gate held = 0;
  atomic_int followed = 0, ran_freely = 0;
  block_until_open(blocked, &held);
  assert_ok(hetra_event_record(event, blocked));
  assert_ok(hetra_stream_wait_event(waiter, event));
  assert_ok(hetra_stream_launch(waiter, increment, &followed));
  assert_ok(hetra_stream_launch(unrelated, increment, &ran_freely));
  assert_ok(hetra_stream_synchronize(unrelated));
  sleep_for(GRACE);
  assert_true(ran_freely == 1 && followed == 0);
  assert_false(event_is_done(event) || stream_is_idle(waiter));
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(waiter));
  assert_true(followed == 1 && event_is_done(event));
  hetra_event_release(event);
  release_streams(blocked, waiter);
  hetra_stream_release(unrelated);
}

TEST(a_wait_binds_to_the_version_of_its_time_and_outlives_the_event) {
  hetra_stream *first = new_stream(), *second = new_stream(), *waiter = new_stream();
  hetra_event *event = new_event(HETRA_EVENT_BLOCKING);
  gate first_held = 0, second_held = 0;
  block_until_open(first, &first_held);
  block_until_open(second, &second_held);
  assert_ok(hetra_event_record(event, first));
  assert_ok(hetra_stream_wait_event(waiter, event));
  // Neither a newer version that is done, nor one that is not, is of any concern to the waiter.
  assert_ok(hetra_event_record(event, NULL));
  assert_true(event_is_done(event));
  sleep_for(GRACE);
  assert_false(stream_is_idle(waiter));
  assert_ok(hetra_event_record(event, second));
  assert_int_equal(hetra_event_version(event), 3);
  assert_false(event_is_done(event));
  hetra_event_release(event);
  open_gate(&first_held);
  assert_ok(hetra_stream_synchronize(waiter));
  open_gate(&second_held);
  assert_ok(hetra_stream_synchronize(second));
  release_streams(first, second);
  hetra_stream_release(waiter);
}

TEST(an_older_version_finishing_does_not_finish_the_newest) {
  hetra_stream *stream = new_stream();
  hetra_event *event = new_event(0);
  gate first = 0, second = 0;
  atomic_int between = 0;
  block_until_open(stream, &first);
  assert_ok(hetra_event_record(event, stream));
  assert_ok(hetra_stream_launch(stream, increment, &between));
  block_until_open(stream, &second);
  assert_ok(hetra_event_record(event, stream));
  open_gate(&first);
  await_count(&between, 1);
  assert_false(event_is_done(event));
  open_gate(&second);
  assert_ok(hetra_event_synchronize(event));
  hetra_event_release(event);
  hetra_stream_release(stream);
}

TEST(a_failure_reaches_later_events_and_their_waiters_but_not_earlier_ones) {
  hetra_stream *failing = new_stream(), *waiter = new_stream();
  hetra_event *before = new_event(0), *after = new_event(0);
  atomic_int ran = 0;
  bool done;
  assert_ok(hetra_event_record(before, failing));
  assert_ok(hetra_stream_launch(failing, give_up, "upstream"));
  assert_ok(hetra_event_record(after, failing));
  assert_fails(hetra_event_synchronize(after), HETRA_ERROR_ABORTED, "upstream");
  assert_fails(hetra_event_query(after, &done), HETRA_ERROR_ABORTED, "upstream");
  assert_ok(hetra_event_synchronize(before));
  assert_ok(hetra_stream_wait_event(waiter, after));
  assert_ok(hetra_stream_launch(waiter, increment, &ran));
  assert_fails(hetra_stream_synchronize(waiter), HETRA_ERROR_ABORTED, "upstream");
  assert_fails(hetra_stream_wait_event(NULL, after), HETRA_ERROR_ABORTED, "upstream");
  assert_int_equal(ran, 0);
  assert_ok(hetra_event_record(after, NULL));
  assert_ok(hetra_event_synchronize(after));
  hetra_event_release(before);
  hetra_event_release(after);
  release_streams(failing, waiter);
}

static hetra_status increment_late(void *counter) {
  sleep_for(GRACE);
  return increment(counter);
}

TEST(a_wait_of_the_inline_stream_is_a_wait_of_the_calling_thread) {
  hetra_stream *stream = new_stream();
  hetra_event *events[] = {new_event(0), new_event(HETRA_EVENT_INTERPROCESS)};
  atomic_int ran = 0;
  for (int i = 0; i < 3; i++) {
    assert_ok(hetra_stream_launch(stream, increment_late, &ran));
    if (i < 2) assert_ok(hetra_event_record(events[i], stream));
    assert_ok(i < 2 ? hetra_stream_wait_event(NULL, events[i])
                    : hetra_stream_wait_stream(NULL, stream));
    assert_int_equal(ran, i + 1);
  }
  FOR_EACH (event, events) hetra_event_release(*event);
  hetra_stream_release(stream);
}

static hetra_status make_inline_stream_wait(void *stream) {
  return hetra_stream_wait_stream(NULL, stream);
}

TEST(a_host_function_that_waits_for_its_own_stream_fails_rather_than_hangs) {
  hetra_stream *stream = new_stream();
  assert_ok(hetra_stream_launch(stream, make_inline_stream_wait, stream));
  assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_INVALID_STATE, "own work");
  hetra_stream_release(stream);
}

typedef struct turn {
  int *counter, expected;
} turn;

static hetra_status take_turn(void *argument) {
  const turn *mine = argument;
  assert_int_equal((*mine->counter)++, mine->expected);
  return HETRA_OK;
}

TEST(one_event_recorded_again_and_again_orders_plain_writes_across_streams) {
  hetra_stream *streams[] = {new_stream(), new_stream(), NULL};
  hetra_event *event = new_event(0);
  int counter = 0;
  for (turn next = {&counter, 0}; next.expected < 3000; next.expected++) {
    hetra_stream *stream = streams[next.expected % 100 == 99 ? 2 : next.expected % 2];
    assert_ok(hetra_stream_wait_event(stream, event));
    assert_ok(hetra_stream_submit(stream, (hetra_task){.run = take_turn}, &next, sizeof next));
    assert_ok(hetra_event_record(event, stream));
  }
  assert_ok(hetra_event_synchronize(event));
  assert_int_equal(counter, 3000);
  hetra_event_release(event);
  release_streams(streams[0], streams[1]);
}

TEST(elapsed_time_needs_two_finished_timing_events) {
  hetra_stream *stream = new_stream();
  hetra_event *start = new_event(HETRA_EVENT_TIMING), *end = new_event(HETRA_EVENT_TIMING);
  hetra_event *untimed = new_event(0);
  double began = wall_seconds(), milliseconds = -1;
  gate held = 0;
  assert_ok(hetra_event_record(start, NULL));
  assert_ok(hetra_event_record(untimed, NULL));
  assert_invalid(hetra_event_elapsed(start, untimed, &milliseconds), "HETRA_EVENT_TIMING");
  assert_fails(hetra_event_elapsed(start, end, &milliseconds), HETRA_ERROR_INVALID_STATE,
               "end event has not been recorded");
  block_until_open(stream, &held);
  assert_ok(hetra_event_record(end, stream));
  assert_fails(hetra_event_elapsed(start, end, &milliseconds), HETRA_ERROR_INVALID_STATE,
               "end event has not finished");
  sleep_for(GRACE);
  open_gate(&held);
  assert_ok(hetra_event_synchronize(end));
  assert_ok(hetra_event_elapsed(start, end, &milliseconds));
  assert_true(milliseconds >= GRACE * 1e3 && milliseconds <= (wall_seconds() - began) * 1e3);
  hetra_event *events[] = {start, end, untimed};
  FOR_EACH (event, events) hetra_event_release(*event);
  hetra_stream_release(stream);
}

TEST(unknown_event_flags_are_refused) {
  hetra_event *event = NULL;
  assert_invalid(hetra_event_create(0x100 | HETRA_EVENT_TIMING, &event), "0x100");
  assert_null(event);
}

TEST(an_event_is_made_at_its_first_record_and_stays_with_that_device) {
  hetra_backend table = mock_table("mock");
  mock_add_streams_and_events(&table);
  hetra_stream *stream;
  assert_ok(hetra_default_stream(mock_register(table, 1), &stream));
  hetra_event *event = new_event(HETRA_EVENT_TIMING);
  assert_int_equal(mock.live_events, 0);
  assert_ok(hetra_event_record(event, stream));
  assert_ok(hetra_event_record(event, stream));
  assert_int_equal(mock.live_events, 1);
  assert_invalid(hetra_event_record(event, NULL), "mock:1", "cpu:0");
  hetra_stream *host = new_stream();
  assert_fails(hetra_stream_wait_event(host, event), HETRA_ERROR_UNSUPPORTED, "mock:1", "cpu:0");
  hetra_stream_release(host);
  assert_ok(hetra_stream_wait_event(NULL, event));
  double milliseconds;
  assert_fails(hetra_event_elapsed(event, event, &milliseconds), HETRA_ERROR_UNSUPPORTED, "mock");
  hetra_event_release(hetra_event_retain(event));
  assert_int_equal(mock.live_events, 1);
  hetra_event_release(event);
  assert_int_equal(mock.live_events, 0);
}

TEST(events_back_to_back_give_the_same_time_twice_and_never_a_negative_one) {
  hetra_stream *streams[] = {NULL, new_stream()};
  hetra_event *start = new_event(HETRA_EVENT_TIMING), *end = new_event(HETRA_EVENT_BACKEND_DEFAULT);
  double first, second;
  assert_fails(hetra_event_elapsed(start, end, &first), HETRA_ERROR_INVALID_STATE, "recorded");
  for (int i = 0; i < 200; i++) {
    assert_ok(hetra_event_record(start, streams[i % 2]));
    assert_ok(hetra_event_record(end, streams[i % 2]));
    assert_ok(hetra_event_synchronize(end));
    assert_ok(hetra_event_elapsed(start, end, &first));
    assert_ok(hetra_event_synchronize(end));
    assert_ok(hetra_event_elapsed(start, end, &second));
    assert_true(first >= 0 && first == second);
  }
  hetra_event_release(start);
  hetra_event_release(end);
  hetra_stream_release(streams[1]);
}

TEST(event_flags_that_contradict_each_other_are_refused) {
  hetra_event *event = NULL;
  assert_invalid(hetra_event_create(HETRA_EVENT_INTERPROCESS | HETRA_EVENT_TIMING, &event),
                 "TIMING");
  assert_invalid(hetra_event_create(HETRA_EVENT_BACKEND_DEFAULT | HETRA_EVENT_BLOCKING, &event),
                 "BACKEND_DEFAULT");
  assert_null(event);
}
