#include <unistd.h>

#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"
#include "support/tensors.h"

static atomic_int runs;
static hetra_identity_cache *cache;

// Gives a copy of its first input, and fails if the option is negative.
static hetra_status duplicate(const hetra_view *const *inputs, const void *options,
                              hetra_tensor **outputs) {
  runs++;
  HETRA_TRY(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, inputs[0]->shape, &outputs[0]));
  if (*(const int *)options < 0) return give_up("a negative option");
  return hetra_copy(inputs[0], hetra_tensor_view(outputs[0]), NULL);
}

static hetra_status call(const hetra_view *input, int option, hetra_tensor **output) {
  hetra_invocation invocation = {
      sizeof invocation, duplicate,    (const hetra_view *[]){input, NULL}, 2, 1,
      &option,           sizeof option};
  return hetra_identity_cache_call(cache, &invocation, output);
}

static bool hits(const hetra_view *input, int option) {
  int before = runs;
  hetra_tensor *output = NULL;
  assert_ok(call(input, option, &output));
  assert_true(first_value(hetra_tensor_view(output)) == first_value(input));
  hetra_tensor_release(output);
  return runs == before;
}

static hetra_tensor *begin(int32_t capacity) {
  assert_ok(hetra_identity_cache_create(capacity, &cache));
  return constant_tensor(HETRA_F32, 4, 1);
}

static void end(hetra_tensor *tensor) {
  hetra_tensor_release(tensor);
  hetra_identity_cache_release(cache);
}

TEST(it_keeps_the_four_results_that_were_used_last) {
  hetra_tensor *tensor = begin(0);
  const hetra_view *x = hetra_tensor_view(tensor);
  for (int option = 0; option < 4; option++) assert_false(hits(x, option));
  assert_true(hits(x, 0));
  assert_false(hits(x, 4));
  assert_true(hits(x, 0) && hits(x, 2) && hits(x, 3) && hits(x, 4));
  assert_false(hits(x, 1));
  hetra_identity_cache_clear(cache);
  assert_false(hits(x, 1));
  end(tensor);
}

TEST(another_tensor_view_or_autocast_state_misses) {
  hetra_tensor *tensor = begin(8), *equal = constant_tensor(HETRA_F32, 4, 1);
  hetra_view x = *hetra_tensor_view(tensor), half, alternate;
  hetra_view own = hetra_view_1d(hetra_view_address(&x), HETRA_F32, 4);
  assert_ok(hetra_view_slice(&x, 0, 0, 2, 1, &half));
  assert_ok(hetra_view_slice(&x, 0, 0, 4, 2, &alternate));
  assert_false(hits(hetra_tensor_view(tensor), 0));
  assert_true(hits(&x, 0));
  assert_false(hits(hetra_tensor_view(equal), 0) || hits(&half, 0) || hits(&alternate, 0));
  assert_false(hits(&own, 0));
  assert_false(hits(&own, 0));
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  assert_ok(hetra_autocast_guard_enter(&guard, (hetra_autocast_state){true, HETRA_F16}));
  assert_false(hits(&x, 0));
  hetra_tensor_release(equal);
  end(tensor);
}

TEST(a_write_to_an_input_or_an_output_misses_and_evicts_no_other) {
  hetra_tensor *tensor = begin(2), *other = constant_tensor(HETRA_F32, 4, 7), *output = NULL;
  const hetra_view *x = hetra_tensor_view(tensor);
  assert_false(hits(hetra_tensor_view(other), 0) || hits(x, 0));
  assert_ok(hetra_fill(2, x, NULL));
  assert_false(hits(x, 0));
  assert_true(hits(x, 0));
  assert_ok(call(x, 0, &output));
  assert_ok(hetra_fill(-1, hetra_tensor_view(output), NULL));
  assert_false(hits(x, 0));
  assert_true(hits(hetra_tensor_view(other), 0));
  hetra_tensor_release(output);
  hetra_tensor_release(other);
  end(tensor);
}

TEST(memory_that_another_library_can_write_is_not_trusted) {
  hetra_tensor *tensor = begin(0), *output = NULL;
  const hetra_view *x = hetra_tensor_view(tensor);
  assert_ok(call(x, 0, &output));
  overwrite_as_consumer(output, 5);
  assert_false(hits(x, 0));
  assert_true(hits(x, 0));
  overwrite_as_consumer(tensor, 2);
  assert_false(hits(x, 0));

  hetra_tensor *alias = import_alias(tensor);
  for (int i = 0; i < 2; i++) {
    *(float *)hetra_view_address(x) += 1;
    assert_false(hits(x, 0) || hits(hetra_tensor_view(alias), 0));
  }
  hetra_tensor_release(alias);
  assert_false(hits(x, 0));
  assert_true(hits(x, 0));
  hetra_tensor_release(output);
  end(tensor);
}

TEST(a_tensor_at_a_freed_arguments_address_misses) {
  hetra_tensor *tensor = begin(0);
  float memory = 0;
  atomic_int deletions = 0;
  hetra_view own = hetra_view_1d(&memory, HETRA_F32, 1);
  for (int i = 0; i < 10; i++) {
    hetra_tensor *allocated = constant_tensor(HETRA_F32, 4, i), *wrapped = NULL;
    memory = (float)i;
    assert_ok(hetra_tensor_wrap(&own, 0, count_deletion, &deletions, &wrapped));
    assert_false(hits(hetra_tensor_view(allocated), 0) || hits(hetra_tensor_view(wrapped), 0));
    hetra_tensor_release(allocated);
    hetra_tensor_release(wrapped);
  }
  assert_int_equal(deletions, 8);
  end(tensor);
  assert_int_equal(deletions, 10);
}

TEST(a_failure_is_passed_on_and_not_kept) {
  hetra_tensor *tensor = begin(0), *output = NULL;
  for (int i = 1; i <= 2; i++) {
    assert_fails(call(hetra_tensor_view(tensor), -1, &output), HETRA_ERROR_ABORTED, "negative");
    assert_true(runs == i && !output);
  }
  assert_invalid(call(&(hetra_view){0}, 0, &output), "input 0", "dtype");
  assert_invalid(call(hetra_tensor_view(tensor), 0, NULL), "outputs");
  hetra_invocation bad = {sizeof bad};
  assert_invalid(hetra_identity_cache_call(cache, &bad, NULL), "function");
  bad = (hetra_invocation){sizeof bad, duplicate, .input_count = 17};
  assert_invalid(hetra_identity_cache_call(cache, &bad, NULL), "17 inputs");
  bad = (hetra_invocation){sizeof bad, duplicate, .options_size = 4};
  assert_invalid(hetra_identity_cache_call(cache, &bad, NULL), "options");
  assert_invalid(hetra_identity_cache_create(-1, &cache), "-1");
  end(tensor);
}

TEST(a_hit_on_another_stream_waits_for_the_result) {
  hetra_tensor *tensor = begin(0), *first = NULL, *second = NULL;
  hetra_stream *stream = new_stream(), *hitting = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  HETRA_SCOPED_STREAM_GUARD(guard);
  assert_ok(hetra_stream_guard_enter(&guard, stream));
  assert_ok(call(hetra_tensor_view(tensor), 0, &first));
  assert_ok(hetra_stream_guard_enter(&guard, hitting));
  assert_ok(call(hetra_tensor_view(tensor), 0, &second));
  hetra_stream_guard_leave(&guard);
  assert_true(first == second && !stream_is_idle(hitting));
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(hitting));
  assert_true(first_value(hetra_tensor_view(second)) == 1);
  hetra_tensor_release(first);
  hetra_tensor_release(second);
  hetra_stream_release(stream);
  hetra_stream_release(hitting);
  end(tensor);
}

static void *call_often(void *tensor) {
  for (int i = 0; i < 2000; i++) hits(hetra_tensor_view(tensor), i / 2 % 3);
  return NULL;
}

TEST(threads_may_share_a_cache) {
  hetra_tensor *tensor = begin(2);
  pthread_t other = start_thread(call_often, tensor);
  call_often(tensor);
  join_thread(other);
  assert_true(runs > 0 && runs < 4000);
  end(tensor);
}

static atomic_int stop;

static void *clear_until_stopped(void *unused) {
  while (!stop) hetra_identity_cache_clear(cache);
  return unused;
}

static void call_in_child(void *tensor) {
  alarm(20);
  hits(hetra_tensor_view(tensor), 0);
  assert_true(hits(hetra_tensor_view(tensor), 0));
}

TEST(a_child_can_use_a_cache_that_another_thread_was_using_at_the_fork) {
  hetra_tensor *tensor = begin(0);
  pthread_t other = start_thread(clear_until_stopped, NULL);
  for (int i = 0; i < 30; i++) assert_process_succeeds(start_process(call_in_child, tensor));
  stop = 1;
  join_thread(other);
  end(tensor);
}

static uint64_t capture;

static uint64_t stream_capture(void *stream) { return stream ? capture : 0; }
static bool capture_is_alive(uint64_t number) { return number == capture; }

TEST(a_call_that_is_being_captured_is_neither_found_nor_kept) {
  hetra_backend table = mock_table("mock");
  table.stream_capture = stream_capture;
  table.capture_is_alive = capture_is_alive;
  assert_ok(hetra_set_device(mock_register(table, 0)));
  assert_ok(hetra_stream_synchronize(NULL));
  hetra_tensor *tensor = begin(0);
  const hetra_view *x = hetra_tensor_view(tensor);
  assert_false(hits(x, 0));
  capture = 1;
  assert_false(hits(x, 0));
  assert_false(hits(x, 1));
  capture = 0;
  assert_false(hits(x, 1));
  assert_true(hits(x, 0));
  end(tensor);
}
