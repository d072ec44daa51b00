#include <stdio.h>
#include <stdlib.h>

#include "check/work.h"
#include "clock.h"

static void expect_event_to_follow_work(hetra_device device, uint32_t flags) {
  hetra_stream *stream = new_stream(device);
  gate *shut = queue_gate(stream);
  queue_pause(stream);
  const atomic_bool *ran = queue_flag(stream);
  hetra_event *event = recorded_event(flags, stream);
  gate *later = queue_gate(stream);
  expect(!is_done(event), "an event is done before the work that it follows");
  open_gate(shut);
  must(hetra_event_synchronize(event));
  expect(*ran, "synchronising an event returned before the work that it follows");
  expect(is_done(event), "an event is not done after synchronising");
  open_gate(later);
}

static void an_event_follows_earlier_work_only(hetra_device device) {
  expect_event_to_follow_work(device, 0);
}

static void a_blocking_event_does_the_same(hetra_device device) {
  expect_event_to_follow_work(device, HETRA_EVENT_BLOCKING);
}

static void recording_again_begins_a_new_version(hetra_device device) {
  hetra_stream *stream = new_stream(device), *other = new_stream(device);
  hetra_event *event = recorded_event(0, stream);
  must(hetra_event_synchronize(event));
  gate *shut = queue_gate(stream);
  must(hetra_event_record(event, stream));
  expect(!is_done(event), "a new version is done because the old one was");
  must(hetra_event_record(event, other));
  must(hetra_event_synchronize(event));
  gate *last = queue_gate(other);
  must(hetra_event_record(event, other));
  open_gate(shut);
  must(hetra_stream_synchronize(stream));
  expect(!is_done(event), "an old version that finished late was taken for the newest");
  expect(hetra_event_version(event) == 4, "four records made version %" PRIu64,
         hetra_event_version(event));
  open_gate(last);
}

// `waiter` has been made to wait for work behind the gate.
static void expect_held_by(gate *shut, hetra_stream *waiter) {
  const atomic_bool *ran = queue_flag(waiter);
  pause_briefly();
  expect(!*ran && !is_idle(waiter), "work ran before the event that its stream waits for");
  open_gate(shut);
  must(hetra_stream_synchronize(waiter));
  expect(*ran, "work did not run after the event that its stream waits for");
}

static void a_wait_holds_the_stream_and_not_the_host(hetra_device device) {
  hetra_stream *stream = new_stream(device), *waiter = new_stream(device);
  gate *shut = queue_gate(stream);
  must(hetra_stream_wait_event(waiter, recorded_event(0, stream)));
  expect_held_by(shut, waiter);
}

static void the_default_stream_can_wait(hetra_device device) {
  hetra_stream *stream = new_stream(device), *waiter = default_stream(device);
  queue_pause(stream);
  const atomic_bool *ran = queue_flag(stream);
  optional(hetra_stream_wait_stream(waiter, stream));
  must(hetra_event_synchronize(recorded_event(0, waiter)));
  expect(*ran, "an event on the default stream did not inherit that stream's wait");
  must(hetra_stream_synchronize(waiter));
}

static void a_wait_ignores_a_later_version(hetra_device device) {
  hetra_stream *stream = new_stream(device), *waiter = new_stream(device);
  hetra_stream *other = new_stream(device);
  gate *shut = queue_gate(stream), *late = queue_gate(waiter);
  hetra_event *event = recorded_event(0, stream);
  must(hetra_stream_wait_event(waiter, event));
  trying("with a later version that is done");
  must(hetra_event_record(event, other));
  must(hetra_event_synchronize(event));
  open_gate(late);
  expect_held_by(shut, waiter);

  trying("with a later version that is blocked");
  shut = queue_gate(stream);
  must(hetra_event_record(event, stream));
  must(hetra_stream_wait_event(waiter, event));
  gate *never = queue_gate(other);
  must(hetra_event_record(event, other));
  expect_held_by(shut, waiter);
  open_gate(never);
}

static void a_wait_outlives_its_event(hetra_device device) {
  hetra_stream *stream = new_stream(device), *waiter = new_stream(device);
  gate *shut = queue_gate(stream);
  hetra_event *event = recorded_event(0, stream);
  must(hetra_stream_wait_event(waiter, event));
  hetra_event_release(event);
  hetra_stream_release(stream);
  expect_held_by(shut, waiter);
}

static void another_device_can_wait(hetra_device device) {
  hetra_stream *stream = new_stream(device), *waiter = new_stream(sibling_of(device));
  gate *shut = queue_gate(stream);
  must(hetra_stream_wait_event(waiter, recorded_event(0, stream)));
  expect_held_by(shut, waiter);
}

static void a_failure_reaches_every_waiter(hetra_device device) {
  hetra_stream *stream = new_stream(device), *waiter = new_stream(device);
  gate *shut = queue_gate(stream);
  hetra_event *before = recorded_event(0, stream);
  queue_failure(stream);
  hetra_event *after = recorded_event(0, stream);
  must(hetra_stream_wait_event(waiter, after));
  const atomic_bool *ran = queue_flag(waiter);
  open_gate(shut);
  bool done;
  must_fail(hetra_event_synchronize(after), FAILURE, FAILURE_WORDS);
  must_fail(hetra_event_query(after, &done), FAILURE, FAILURE_WORDS);
  must_fail(hetra_stream_synchronize(waiter), FAILURE, FAILURE_WORDS);
  expect(!*ran, "work ran after a wait for a failed event");
  must(hetra_event_synchronize(before));
}

static double elapsed(hetra_event *start, hetra_event *end) {
  double milliseconds;
  must(hetra_event_synchronize(end));
  optional(hetra_event_elapsed(start, end, &milliseconds));
  return milliseconds;
}

// Both bounds hold however slow the machine is, but for the clocks' rates.
static void timing_measures_the_work_between(hetra_device device) {
  hetra_stream *stream = new_stream(device);
  double began = now_seconds();
  gate *shut = queue_gate(stream);
  hetra_event *start = recorded_event(HETRA_EVENT_TIMING, stream);
  queue_pause(stream);
  hetra_event *end = recorded_event(HETRA_EVENT_TIMING, stream);
  open_gate(shut);
  double measured = elapsed(start, end), most = 1e3 * (now_seconds() - began);
  expect(measured >= 0.9 * PAUSE_MILLISECONDS && measured <= 1.1 * most,
         "it measured %g ms for work that took from %d to %g", measured, PAUSE_MILLISECONDS, most);
}

static void timing_is_stable_and_not_negative(hetra_device device) {
  hetra_stream *stream = default_stream(device);
  hetra_event *start = recorded_event(HETRA_EVENT_TIMING, stream);
  hetra_event *end = recorded_event(HETRA_EVENT_TIMING, stream);
  double first = elapsed(start, end), second = elapsed(start, end);
  expect(first >= 0 && first == second, "it measured %g ms and then %g", first, second);
  must_fail(hetra_event_elapsed(start, new_event(HETRA_EVENT_TIMING), &first),
            HETRA_ERROR_INVALID_STATE, "");
}

// The check runs itself again with this set to "D" or "P", for done or pending, then a handle in
// hex.
#define PEER_VARIABLE "HETRA_CHECK_PEER"

static void look_as_peer(hetra_device device, const char *text) {
  hetra_event_handle handle;
  expect(strlen(text) == 1 + 2 * sizeof handle, PEER_VARIABLE " is set");
  for (size_t i = 0; i < sizeof handle; i++) {
    handle.bytes[i] = (uint8_t)strtoul((char[]){text[1 + 2 * i], text[2 + 2 * i], 0}, NULL, 16);
  }
  hetra_event *event;
  must(hetra_event_import(device, &handle, &event));
  expect(is_done(event) == (*text == 'D'), "the event is %sdone", *text == 'D' ? "not " : "");
}

static void ask_peer(hetra_device device, const hetra_event_handle *handle, bool done) {
  char text[2 + 2 * sizeof *handle] = {done ? 'D' : 'P'};
  for (size_t i = 0; i < sizeof *handle; i++)
    snprintf(text + 1 + 2 * i, 3, "%02x", handle->bytes[i]);
  setenv(PEER_VARIABLE, text, true);
  result seen =
      run_isolated(hetra_device_label(device).text, "events.another_process_sees_it", NEVER);
  expect(seen.outcome == PASSED, "in another process, %s", seen.reason);
}

static void another_process_sees_it(hetra_device device) {
  const char *orders = getenv(PEER_VARIABLE);
  if (orders) {
    look_as_peer(device, orders);
    return;
  }
  hetra_stream *stream = new_stream(device);
  gate *shut = queue_gate(stream);
  hetra_event *event = recorded_event(HETRA_EVENT_INTERPROCESS, stream);
  hetra_event_handle handle;
  must(hetra_event_export(event, &handle));
  ask_peer(device, &handle, false);
  open_gate(shut);
  must(hetra_event_synchronize(event));
  ask_peer(device, &handle, true);
}

const check event_checks[] = {
    CHECK(an_event_follows_earlier_work_only),
    CHECK(a_blocking_event_does_the_same),
    CHECK(recording_again_begins_a_new_version),
    CHECK(a_wait_holds_the_stream_and_not_the_host),
    CHECK(a_wait_ignores_a_later_version),
    CHECK(a_wait_outlives_its_event),
    CHECK(the_default_stream_can_wait),
    CHECK(another_device_can_wait),
    CHECK(a_failure_reaches_every_waiter),
    CHECK(timing_measures_the_work_between),
    CHECK(timing_is_stable_and_not_negative),
    CHECK(another_process_sees_it),
    {0},
};
