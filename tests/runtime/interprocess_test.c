// Events shared between processes. Each child is forked before the event exists, so all that it has
// of it is the handle.
#include <signal.h>
#include <unistd.h>

#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

typedef struct board {
  hetra_event_handle handle;
  atomic_int stage;
  atomic_int value;
} board;

static board *shared;

static pid_t start_peer(void (*body)(void *)) {
  shared = shared_zeroed(sizeof *shared);
  return start_process(body, NULL);
}

static hetra_event *publish(void) {
  hetra_event *event = new_event(HETRA_EVENT_INTERPROCESS);
  assert_ok(hetra_event_export(event, &shared->handle));
  shared->stage++;
  return event;
}

static hetra_event *subscribe(void) {
  hetra_event *event = NULL;
  await_count(&shared->stage, 1);
  assert_ok(hetra_event_import(hetra_cpu(0), &shared->handle, &event));
  return event;
}

static void record_two_versions(void *unused) {
  (void)unused;
  hetra_event *event = publish();
  hetra_stream *first = new_stream(), *second = new_stream();
  gate gates[2] = {0};
  await_count(&shared->stage, 2);
  block_until_open(first, &gates[0]);
  assert_ok(hetra_stream_launch(first, increment, &shared->value));
  assert_ok(hetra_event_record(event, first));
  shared->stage++;
  await_count(&shared->stage, 4);
  block_until_open(second, &gates[1]);
  assert_ok(hetra_event_record(event, second));
  hetra_event_release(event);
  open_gate(&gates[0]);
  await_count(&shared->stage, 5);
  open_gate(&gates[1]);
  assert_ok(hetra_device_synchronize(hetra_cpu(0)));
  hetra_stream_release(first);
  hetra_stream_release(second);
}

TEST(a_wait_in_another_process_binds_to_the_version_of_its_time) {
  pid_t peer = start_peer(record_two_versions);
  hetra_event *event = subscribe();
  hetra_stream *stream = new_stream();
  assert_true(event_is_done(event));
  assert_ok(hetra_event_synchronize(event));
  shared->stage++;
  await_count(&shared->stage, 3);
  assert_false(event_is_done(event));
  assert_ok(hetra_stream_wait_event(stream, event));
  assert_false(stream_is_idle(stream));
  shared->stage++;
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(shared->value, 1);
  assert_false(event_is_done(event));
  shared->stage++;
  assert_ok(hetra_event_synchronize(event));
  assert_process_succeeds(peer);
  assert_true(event_is_done(event));
  hetra_event_release(event);
  hetra_stream_release(stream);
}

static void record_a_failure(void *unused) {
  (void)unused;
  hetra_event *event = subscribe();
  hetra_stream *stream = new_stream();
  assert_ok(hetra_stream_launch(stream, give_up, "the oven is cold"));
  assert_ok(hetra_event_record(event, stream));
  assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_ABORTED, "oven");
  hetra_event_release(event);
  hetra_stream_release(stream);
}

TEST(the_importer_may_record_and_its_failure_crosses_with_the_message) {
  pid_t peer = start_peer(record_a_failure);
  hetra_event *event = publish();
  assert_process_succeeds(peer);
  assert_fails(hetra_event_synchronize(event), HETRA_ERROR_ABORTED, "the oven is cold");
  // A wait that lags far behind still hears of it.
  hetra_stream *stream = new_stream(), *lagging = new_stream();
  gate closed = 0;
  block_until_open(lagging, &closed);
  assert_ok(hetra_stream_wait_event(lagging, event));
  for (int i = 0; i < 3000; i++) {
    assert_ok(hetra_event_record(event, stream));
    assert_ok(hetra_event_synchronize(event));
  }
  open_gate(&closed);
  assert_fails(hetra_stream_synchronize(lagging), HETRA_ERROR_ABORTED, "the oven is cold");
  hetra_stream_release(lagging);
  hetra_event_release(event);
  hetra_stream_release(stream);
}

static void record_and_stall(void *unused) {
  (void)unused;
  hetra_event *event = publish();
  hetra_stream *stream = new_stream();
  assert_ok(hetra_stream_reset(stream));  // so that the worker has started by the fork
  gate closed = 0;
  block_until_open(stream, &closed);
  assert_ok(hetra_event_record(event, stream));
  // Neither a second object coming and going nor a child that lives on may confuse the waiter.
  hetra_event_release(subscribe());
  if (fork() == 0) {
    await_count(&shared->stage, 3);
    _exit(0);
  }
  shared->stage++;
  pause();
}

TEST(a_waiter_gets_an_error_when_the_recorder_dies_and_the_event_can_be_used_again) {
  pid_t peer = start_peer(record_and_stall);
  hetra_event *event = subscribe();
  hetra_stream *stream = new_stream();
  await_count(&shared->stage, 2);
  assert_false(event_is_done(event));
  assert_ok(hetra_stream_wait_event(stream, event));
  assert_int_equal(kill(peer, SIGKILL), 0);
  assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_PEER_DIED, FORMATTED("%d", peer));
  assert_fails(hetra_event_synchronize(event), HETRA_ERROR_PEER_DIED, FORMATTED("%d", peer));
  shared->stage++;
  kill_and_reap(peer);
  assert_ok(hetra_event_record(event, NULL));
  assert_true(event_is_done(event));
  hetra_event_release(event);
  hetra_stream_release(stream);
}

static void record_often(void *unused) {
  (void)unused;
  hetra_event *event = subscribe();
  for (int i = 0; i < 5000; i++) {
    // The other may be held up between beginning a version and finishing it.
    hetra_status status;
    while ((status = hetra_event_record(event, NULL)) == HETRA_ERROR_BUSY) sleep_for(1e-3);
    assert_ok(status);
    assert_ok(hetra_event_synchronize(event));
  }
  hetra_event_release(event);
}

TEST(two_processes_may_record_at_once) {
  pid_t peer = start_peer(record_often);
  hetra_event *event = publish();
  record_often(NULL);
  assert_process_succeeds(peer);
  assert_true(event_is_done(event));
  hetra_event_release(event);
}

TEST(too_many_unfinished_versions_are_refused_until_they_finish) {
  hetra_event *event = new_event(HETRA_EVENT_INTERPROCESS);
  hetra_stream *stream = new_stream();
  gate closed = 0;
  block_until_open(stream, &closed);
  for (int i = 0; i < 1024; i++) assert_ok(hetra_event_record(event, stream));
  assert_fails(hetra_event_record(event, stream), HETRA_ERROR_BUSY, "1024");
  open_gate(&closed);
  assert_ok(hetra_event_synchronize(event));
  assert_ok(hetra_event_record(event, stream));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_event_release(event);
  hetra_stream_release(stream);
}

TEST(a_released_event_leaves_nothing_and_its_handle_opens_no_successor) {
  shared = shared_zeroed(sizeof *shared);
  int descriptors = count_entries("/proc/self/fd");
  hetra_event *event = publish(), *opened = NULL;
  assert_true(mapped_memfd_bytes() > 0);
  hetra_event_release(event);
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
  assert_int_equal(mapped_memfd_bytes(), 0);
  hetra_event_handle stale = shared->handle;
  assert_fails(hetra_event_import(hetra_cpu(0), &stale, &opened), HETRA_ERROR_NOT_FOUND,
               "released");
  event = publish();
  assert_fails(hetra_event_import(hetra_cpu(0), &stale, &opened), HETRA_ERROR_NOT_FOUND,
               "released");
  assert_null(opened);
  hetra_event_release(event);
}

TEST(a_damaged_handle_a_private_event_and_the_wrong_back_end_are_refused) {
  shared = shared_zeroed(sizeof *shared);
  hetra_event *event = publish(), *plain = new_event(0), *opened;
  for (size_t i = 0; i < sizeof shared->handle; i++) {
    hetra_event_handle damaged = shared->handle;
    damaged.bytes[i] ^= 1;
    assert_invalid(hetra_event_import(hetra_cpu(0), &damaged, &opened), "damaged");
  }
  assert_invalid(hetra_event_export(plain, &shared->handle), "HETRA_EVENT_INTERPROCESS");
  hetra_backend table = mock_table("mock");
  mock_add_streams_and_events(&table);
  hetra_device mocked = mock_register(table, 0);
  assert_invalid(hetra_event_import(mocked, &shared->handle, &opened), "cpu", "mock:0");
  hetra_event_release(event);
  assert_ok(hetra_set_device(mocked));
  event = new_event(HETRA_EVENT_INTERPROCESS);
  assert_fails(hetra_event_record(event, NULL), HETRA_ERROR_UNSUPPORTED, "mock", "interprocess");
  hetra_event_release(event);
  hetra_event_release(plain);
}
