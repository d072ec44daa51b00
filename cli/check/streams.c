#include <pthread.h>

#include "check/work.h"

enum { TASKS = 2000, THREADS = 4 };

typedef struct turn {
  int *counter;  // plain, since a stream's tasks never run at once
  int number;
} turn;

static hetra_status take_turn(void *argument) {
  const turn *mine = argument;
  expect(*mine->counter == mine->number, "task %d ran after %d others", mine->number,
         *mine->counter);
  ++*mine->counter;
  return HETRA_OK;
}

static void *expect_order(void *stream) {
  int *counter = allocate(sizeof *counter);
  for (turn next = {counter, 0}; next.number < TASKS; next.number++) {
    must(hetra_stream_submit(stream, (hetra_task){.run = take_turn}, &next, sizeof next));
  }
  must(hetra_stream_synchronize(stream));
  expect(*counter == TASKS, "only %d of %d tasks had run after synchronising", *counter, TASKS);
  return NULL;
}

static void the_default_stream_keeps_order(hetra_device device) {
  expect_order(default_stream(device));
}

static void a_new_stream_keeps_order(hetra_device device) {
  hetra_stream *stream = new_stream(device);
  queue_pause(stream);
  expect_order(stream);
}

static void threads_can_share_a_stream(hetra_device device) {
  hetra_stream *stream = new_stream(device);
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) {
    expect(pthread_create(&threads[i], NULL, expect_order, stream) == 0, "no thread");
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void expect_asynchrony(hetra_stream *stream) {
  expect(is_idle(stream), "a stream with no work is not idle");
  gate *shut = queue_gate(stream);
  queue_pause(stream);
  const atomic_bool *passed = queue_flag(stream);
  pause_briefly();
  expect(!is_idle(stream), "a stream with unfinished work is idle");
  expect(!*passed, "a task overtook the one before it");
  open_gate(shut);
  must(hetra_stream_synchronize(stream));
  expect(*passed, "synchronising returned before the work had run");
  expect(is_idle(stream), "the stream is not idle after synchronising");
}

static void the_default_stream_is_as_synchronous_as_it_says(hetra_device device) {
  hetra_stream *stream = default_stream(device);
  if (!backend_of(device).synchronous) {
    expect_asynchrony(stream);
    return;
  }
  queue_pause(stream);
  expect(*queue_flag(stream), "submission returned before the work had run");
  must_fail(hetra_stream_launch(stream, fail_on_purpose, NULL), FAILURE, FAILURE_WORDS);
}

static void a_new_stream_is_asynchronous(hetra_device device) {
  expect_asynchrony(new_stream(device));
}

static void a_blocked_stream_holds_up_no_other(hetra_device device) {
  hetra_stream *blocked = new_stream(device), *other = new_stream(device);
  gate *shut = queue_gate(blocked);
  expect_order(other);
  open_gate(shut);
  must(hetra_stream_synchronize(blocked));
}

typedef struct payload {
  atomic_int *finishes;
  hetra_status expected;
  unsigned char filling[HETRA_MAX_TASK_ARGUMENT - 16];
} payload;

static hetra_status inspect_payload(void *argument) {
  const payload *received = argument;
  expect((uintptr_t)argument % 16 == 0, "a task's argument is not aligned to 16 bytes");
  for (size_t i = 0; i < sizeof received->filling; i++) {
    expect(received->filling[i] == i % 251, "a task's argument was not copied whole");
  }
  return HETRA_OK;
}

static void finish_payload(void *argument, hetra_status outcome) {
  const payload *received = argument;
  expect(outcome == received->expected, "a task finished with \"%s\" instead of \"%s\"",
         hetra_status_name(outcome), hetra_status_name(received->expected));
  ++*received->finishes;
}

static atomic_int *queue_payload(hetra_stream *stream, hetra_status expected) {
  static _Alignas(16) payload sent;
  atomic_int *finishes = allocate(sizeof *finishes);
  sent = (payload){finishes, expected, {0}};
  for (size_t i = 0; i < sizeof sent.filling; i++) sent.filling[i] = (unsigned char)(i % 251);
  must(hetra_stream_submit(stream, (hetra_task){inspect_payload, finish_payload}, &sent,
                           sizeof sent));
  memset(sent.filling, 0, sizeof sent.filling);
  return finishes;
}

static void a_task_is_copied_and_finished_once(hetra_device device) {
  hetra_stream *stream = new_stream(device);
  gate *shut = queue_gate(stream);
  atomic_int *finishes = queue_payload(stream, HETRA_OK);
  open_gate(shut);
  must(hetra_stream_synchronize(stream));
  expect(*finishes == 1, "a task was finished %d times", *finishes);
}

static void a_failure_sticks_and_skips_later_work(hetra_device device) {
  hetra_stream *stream = new_stream(device), *other = new_stream(device);
  gate *shut = queue_gate(stream);
  queue_failure(stream);
  const atomic_bool *ran = queue_flag(stream);
  atomic_int *finishes = queue_payload(stream, FAILURE);
  open_gate(shut);
  bool idle;
  must_fail(hetra_stream_synchronize(stream), FAILURE, FAILURE_WORDS);
  must_fail(hetra_stream_synchronize(stream), FAILURE, FAILURE_WORDS);
  must_fail(hetra_stream_query(stream, &idle), FAILURE, FAILURE_WORDS);
  expect(!*ran, "work ran after a failure");
  expect(*finishes == 1, "a skipped task was finished %d times", *finishes);
  expect_order(other);
}

static void a_reset_forgets_a_failure(hetra_device device) {
  hetra_stream *stream = new_stream(device);
  queue_pause(stream);
  queue_failure(stream);
  optional(hetra_stream_reset(stream));
  expect_order(stream);
}

static void queued_work_outlives_its_stream(hetra_device device) {
  hetra_stream *stream = new_stream(device);
  gate *shut = queue_gate(stream);
  queue_pause(stream);
  const atomic_bool *ran = queue_flag(stream);
  hetra_stream_release(stream);
  open_gate(shut);
  must(hetra_device_synchronize(device));
  expect(*ran, "a released stream's work was dropped, or the device did not wait for it");
}

static void any_priority_gives_a_working_stream(hetra_device device) {
  static const int32_t priorities[] = {INT32_MIN, -1, INT32_MAX};
  for (size_t i = 0; i < COUNT_OF(priorities); i++) {
    hetra_stream *stream;
    trying("priority %d", priorities[i]);
    optional(hetra_stream_create(device, priorities[i], &stream));
    expect_order(stream);
    hetra_stream_release(stream);
  }
}

static void the_pool_goes_round_its_streams(hetra_device device) {
  hetra_stream *streams[HETRA_STREAM_POOL_SIZE + 1];
  for (size_t i = 0; i < COUNT_OF(streams); i++) {
    optional(hetra_pool_stream(device, 0, &streams[i]));
    for (size_t earlier = 0; earlier < i; earlier++) {
      expect((streams[i] == streams[earlier]) == (i - earlier == HETRA_STREAM_POOL_SIZE),
             "turns %zu and %zu at the pool do not follow a cycle of %d", earlier, i,
             HETRA_STREAM_POOL_SIZE);
    }
    const atomic_bool *ran = queue_flag(streams[i]);
    must(hetra_stream_synchronize(streams[i]));
    expect(*ran, "synchronising returned before the work had run");
  }
}

static void a_wrapped_handle_is_the_same_queue(hetra_device device) {
  hetra_stream *stream = new_stream(device), *wrapper;
  void *native;
  optional(hetra_stream_native(stream, &native));
  must(hetra_stream_wrap(device, native, &wrapper));
  queue_pause(stream);
  const atomic_bool *ran = queue_flag(stream);
  must(hetra_stream_synchronize(wrapper));
  expect(*ran, "the wrapper did not wait for the stream's work");
  hetra_stream_release(wrapper);
  expect_order(stream);
}

const check stream_checks[] = {
    CHECK(the_default_stream_keeps_order),
    CHECK(the_default_stream_is_as_synchronous_as_it_says),
    CHECK(a_new_stream_keeps_order),
    CHECK(a_new_stream_is_asynchronous),
    CHECK(threads_can_share_a_stream),
    CHECK(a_blocked_stream_holds_up_no_other),
    CHECK(a_task_is_copied_and_finished_once),
    CHECK(a_failure_sticks_and_skips_later_work),
    CHECK(a_reset_forgets_a_failure),
    CHECK(queued_work_outlives_its_stream),
    CHECK(any_priority_gives_a_working_stream),
    CHECK(the_pool_goes_round_its_streams),
    CHECK(a_wrapped_handle_is_the_same_queue),
    {0},
};
