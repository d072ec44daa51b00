// When freed memory may be reused, on real streams.
#include "support/streams.h"
#include "support/allocations.h"
#include "support/memory.h"
#include "support/random.h"
#include "support/system.h"

static hetra_allocator *cpu(void) { return allocator_of(hetra_cpu(0)); }

static hetra_tensor *bytes_on_cpu(int64_t size) {
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_create(hetra_cpu(0), HETRA_U8, 1, &size, &tensor));
  return tensor;
}

static void *address_of(hetra_tensor *tensor) {
  return hetra_view_address(hetra_tensor_view(tensor));
}

// Whether the next request of that size gets the memory at `place`.
static bool is_reused(hetra_allocator *allocator, uintptr_t place, int64_t size,
                      hetra_stream *stream) {
  hetra_allocation next = allocation_of(allocator, size, stream);
  bool same = place_of(next) == place;
  hetra_free(&next);
  return same;
}

// Frees memory that `user` may still use, and says where it was.
static uintptr_t free_in_use(hetra_allocator *allocator, int64_t size, hetra_stream *user) {
  hetra_allocation memory = allocation_of(allocator, size, NULL);
  uintptr_t place = place_of(memory);
  assert_ok(hetra_allocation_record_stream(&memory, user));
  hetra_free(&memory);
  return place;
}

// Ends only once someone is waiting for memory; and uses the allocator, which must not be locked.
static hetra_status run_until_awaited(void *finished) {
  while (statistic(cpu(), "num_sync_all_streams") == 0) sleep_for(0.001);
  sleep_for(0.02);
  return increment(finished);
}

TEST(at_the_limit_a_request_waits_for_a_block_that_a_slow_stream_still_uses) {
  hetra_stream *slow = new_stream();
  atomic_int finished = 0;
  assert_ok(hetra_memory_set_limit(cpu(), 32 * MIB));
  assert_ok(hetra_stream_launch(slow, run_until_awaited, &finished));
  uintptr_t place = free_in_use(cpu(), 32 * MIB, slow);
  assert_true(is_reused(cpu(), place, 32 * MIB, NULL));
  assert_int_equal(finished, 1);
  assert_statistic(cpu(), "num_ooms", 0);
  assert_statistic(cpu(), "num_alloc_retries", 1);
  assert_statistic(cpu(), "num_device_alloc", 1);
  hetra_stream_release(slow);
}

TEST(a_request_waits_only_for_as_many_streams_as_it_needs) {
  hetra_stream *stuck = new_stream(), *slow = new_stream();
  gate held = 0;
  atomic_int finished = 0;
  assert_ok(hetra_memory_set_limit(cpu(), 24 * MIB));
  block_until_open(stuck, &held);
  assert_ok(hetra_stream_launch(slow, run_until_awaited, &finished));
  free_in_use(cpu(), 12 * MIB, stuck);
  assert_true(is_reused(cpu(), free_in_use(cpu(), 12 * MIB, slow), 12 * MIB, NULL));
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stuck));
  hetra_stream_release(stuck);
  hetra_stream_release(slow);
}

TEST(recording_a_stream_on_an_offset_view_keeps_the_whole_block_until_it_passes) {
  hetra_stream *stream = new_stream();
  gate before = 0, after = 0;
  atomic_int passed = 0;
  block_until_open(stream, &before);
  hetra_tensor *tensor = bytes_on_cpu(4096);
  uintptr_t place = (uintptr_t)address_of(tensor);
  hetra_view tail = *hetra_tensor_view(tensor);
  tail.offset += 3000;
  tail.shape[0] = 96;
  assert_ok(hetra_view_record_stream(&tail, stream));
  hetra_tensor_release(tensor);
  assert_ok(hetra_stream_launch(stream, increment, &passed));
  block_until_open(stream, &after);
  assert_statistic(cpu(), "allocated_bytes.all.current", 0);
  assert_statistic(cpu(), "active_bytes.all.current", 4096);
  assert_true(is_reused(cpu(), place + 4096, 4096, NULL));
  open_gate(&before);
  await_count(&passed, 1);
  assert_true(is_reused(cpu(), place, 4096, NULL));  // although later work still holds the stream
  open_gate(&after);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

TEST(host_memory_waits_even_for_its_own_stream) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  hetra_allocation memory = allocation_of(cpu(), 512, stream);
  uintptr_t place = place_of(memory);
  block_until_open(stream, &held);
  hetra_free(&memory);
  assert_false(is_reused(cpu(), place, 512, stream));
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  assert_true(is_reused(cpu(), place, 512, stream));
  hetra_stream_release(stream);
}

TEST(a_failed_stream_gives_its_blocks_back_and_keeps_its_failure_to_itself) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  assert_ok(hetra_stream_launch(stream, give_up, "the stream's own trouble"));
  uintptr_t place = free_in_use(cpu(), 512, stream);
  open_gate(&held);
  assert_fails(hetra_stream_synchronize(stream), HETRA_ERROR_ABORTED, "own trouble");
  hetra_status mine = hetra_fail(HETRA_ERROR_BUSY, "the caller's message");
  assert_int_equal(free_in_use(cpu(), 512, stream), place);
  assert_true(is_reused(cpu(), place, 512, NULL));
  assert_fails(mine, HETRA_ERROR_BUSY, "the caller's message");
  hetra_stream_release(stream);
}

TEST(the_cache_of_a_spent_stream_passes_to_the_next_that_needs_it) {
  for (int i = 0; i < 20; i++) {
    hetra_stream *stream = new_stream();
    hetra_allocation memory = allocation_of(cpu(), 12 * MIB, stream);
    hetra_free(&memory);
    hetra_stream_release(stream);
  }
  assert_statistic(cpu(), "num_device_alloc", 1);
}

static hetra_status need_what_this_stream_holds_up(void *stream) {
  free_in_use(cpu(), 12 * MIB, stream);
  hetra_allocation memory;
  assert_fails(hetra_allocate(cpu(), 12 * MIB, NULL, &memory), HETRA_ERROR_OUT_OF_MEMORY,
               "12.00 MiB pending");
  assert_fails(hetra_memory_empty_cache(cpu()), HETRA_ERROR_TIMEOUT, "host function");
  return HETRA_OK;
}

TEST(a_host_function_does_not_wait_for_ever_on_its_own_stream) {
  hetra_stream *stream = new_stream();
  assert_ok(hetra_memory_set_limit(cpu(), 12 * MIB));
  assert_ok(hetra_stream_launch(stream, need_what_this_stream_holds_up, stream));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

static void *finish_default_stream(void *allocator) {
  while (statistic(allocator, "num_sync_all_streams") == 0) sleep_for(0.001);
  sleep_for(0.02);
  assert_int_equal(paced.held, 2 * MIB);
  paced.default_stream.finished++;
  return NULL;
}

TEST(device_memory_is_reused_at_once_by_its_stream_but_goes_back_only_behind_it) {
  hetra_allocator *allocator = allocator_of(mock_register(paced_table(true, false), 0));
  hetra_allocation memory = allocation_of(allocator, 512, NULL);
  uintptr_t place = place_of(memory);
  paced.default_stream.queued++;
  hetra_free(&memory);
  assert_true(is_reused(allocator, place, 512, NULL));
  pthread_t device = start_thread(finish_default_stream, allocator);
  assert_ok(hetra_memory_empty_cache(allocator));
  assert_int_equal(paced.held, 0);
  join_thread(device);
}

TEST(pinned_memory_waits_for_the_stream_of_another_device) {
  hetra_device device = mock_register(paced_table(true, false), 1);
  hetra_allocator *pinned;
  hetra_stream *stream;
  hetra_tensor *tensor;
  assert_ok(hetra_tensor_create_pinned(device, HETRA_U8, 1, (int64_t[]){100}, &tensor));
  assert_ok(hetra_pinned_allocator(device, &pinned));
  assert_ok(hetra_default_stream(device, &stream));
  assert_true(hetra_device_equal(hetra_tensor_view(tensor)->device, hetra_cpu(0)));
  uintptr_t place = (uintptr_t)memset(address_of(tensor), 1, 100);
  paced.default_stream.queued++;
  assert_ok(hetra_view_record_stream(hetra_tensor_view(tensor), stream));
  hetra_tensor_release(tensor);
  assert_false(is_reused(pinned, place, 100, stream));
  paced.default_stream.finished++;
  assert_true(is_reused(pinned, place, 100, stream));
  assert_statistic(cpu(), "segment.all.allocated", 0);
  assert_true(mock.starts[0] == 0 && paced.held == 0);
}

TEST(a_free_that_cannot_record_its_event_still_waits_for_the_stream) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  hetra_allocation memory = allocation_of(cpu(), 512, NULL);
  uintptr_t place = place_of(memory);
  assert_ok(hetra_allocation_record_stream(&memory, stream));
  fail_allocation_after(0);
  hetra_free(&memory);
  assert_true(allocation_did_fail());
  assert_false(is_reused(cpu(), place, 512, NULL));
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  assert_true(is_reused(cpu(), place, 512, NULL));
  hetra_stream_release(stream);
}

// ---- Many threads

typedef struct stamp {
  uint64_t *words, value;
  int64_t count;
} stamp;

static hetra_status check_stamp(void *argument) {
  const stamp *expected = argument;
  for (int64_t i = 0; i < expected->count; i += 64) {
    if (expected->words[i] != expected->value) return give_up("the memory was reused too soon");
  }
  hetra_tensor_release(bytes_on_cpu(100));
  return HETRA_OK;
}

static hetra_stream *shared_streams[3];

static void *stamp_and_free(void *sequence) {
  generator random = seeded(*(uint64_t *)sequence);
  for (int i = 0; i < 2000; i++) {
    hetra_stream *own = shared_streams[random_between(&random, 0, 2)];
    hetra_stream *reader = shared_streams[random_between(&random, 1, 2)];
    int64_t count = random_between(&random, 1, 8192);
    hetra_allocation memory = allocation_of(cpu(), count * 8, own);
    stamp made = {memory.data, random_bits(&random), count};
    for (int64_t j = 0; j < count; j += 64) made.words[j] = made.value;
    assert_ok(hetra_stream_submit(reader, (hetra_task){check_stamp}, &made, sizeof made));
    if (reader != own) assert_ok(hetra_allocation_record_stream(&memory, reader));
    hetra_free(&memory);
    if (i % 200 == 0) assert_ok(hetra_memory_empty_cache(cpu()));
  }
  return NULL;
}

TEST(threads_that_share_streams_never_see_each_others_memory) {
  shared_streams[1] = new_stream();
  shared_streams[2] = new_stream();
  uint64_t sequences[] = {1, 2, 3};
  pthread_t threads[COUNT_OF(sequences)];
  for (size_t i = 0; i < COUNT_OF(threads); i++)
    threads[i] = start_thread(stamp_and_free, &sequences[i]);
  FOR_EACH (thread, threads) join_thread(*thread);
  assert_ok(hetra_device_synchronize(hetra_cpu(0)));
  assert_statistic(cpu(), "allocation.all.freed", 2 * 3 * 2000);
  assert_ok(hetra_memory_empty_cache(cpu()));
  assert_statistic(cpu(), "reserved_bytes.all.current", 0);
  FOR_EACH (stream, shared_streams) hetra_stream_release(*stream);
}

static void *churn(void *stop) {
  while (!*(atomic_int *)stop) assert_true(is_reused(cpu(), 0, 512, NULL) == false);
  return NULL;
}

static void allocate_in_child(void *unused) {
  (void)unused;
  hetra_allocation memory = allocation_of(cpu(), 4096, NULL);
  memset(memory.data, 1, 4096);
  hetra_free(&memory);
  assert_ok(hetra_memory_empty_cache(cpu()));
}

TEST(a_child_can_allocate_whatever_its_parents_threads_and_streams_were_doing) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  atomic_int stop = 0;
  block_until_open(stream, &held);
  free_in_use(cpu(), 512, stream);
  pthread_t thread = start_thread(churn, &stop);
  for (int i = 0; i < 20; i++) assert_process_succeeds(start_process(allocate_in_child, NULL));
  stop = 1;
  join_thread(thread);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

static hetra_status outlast_a_host_functions_backoff(void *unused) {
  (void)unused;
  while (statistic(cpu(), "num_sync_all_streams") == 0) sleep_for(0.001);
  sleep_for(1.2);
  return HETRA_OK;
}

static hetra_status take_the_whole_limit(const hetra_view *const *inputs, const void *options,
                                         hetra_tensor **outputs) {
  (void)inputs;
  (void)options;
  return hetra_tensor_create(hetra_cpu(0), HETRA_U8, 1, (int64_t[]){12 * MIB}, outputs);
}

TEST(a_checkpointed_function_waits_for_memory_as_long_as_its_caller_would) {
  hetra_stream *slow = new_stream();
  assert_ok(hetra_memory_set_limit(cpu(), 12 * MIB));
  assert_ok(hetra_stream_launch(slow, outlast_a_host_functions_backoff, NULL));
  free_in_use(cpu(), 12 * MIB, slow);
  hetra_invocation call = {sizeof call, take_the_whole_limit, .output_count = 1};
  hetra_tensor *output = NULL;
  hetra_checkpoint *checkpoint = NULL;
  assert_ok(hetra_checkpoint_create(&call, 0, NULL, &output, &checkpoint));
  hetra_checkpoint_release(checkpoint);
  hetra_tensor_release(output);
  hetra_stream_release(slow);
}

static void empty_the_cache(void *status) {
  *(atomic_int *)status = (int)hetra_memory_empty_cache(cpu());
}

TEST(a_deleter_does_not_wait_for_ever_on_the_stream_that_runs_it) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  atomic_int status = 0;
  block_until_open(stream, &held);
  hetra_view own = hetra_view_1d((float[]){0}, HETRA_F32, 1);
  hetra_tensor *wrapped = NULL;
  assert_ok(hetra_tensor_wrap(&own, 0, empty_the_cache, &status, &wrapped));
  assert_ok(hetra_view_record_stream(hetra_tensor_view(wrapped), stream));
  hetra_tensor_release(wrapped);
  free_in_use(cpu(), 512, stream);
  open_gate(&held);
  await_count(&status, HETRA_ERROR_TIMEOUT);
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(status, HETRA_ERROR_TIMEOUT);
  hetra_stream_release(stream);
}

static void empty_the_cache_on_finishing(void *argument, hetra_status outcome) {
  (void)outcome;
  empty_the_cache(*(atomic_int **)argument);
}

static hetra_status succeed(void *unused) {
  (void)unused;
  return HETRA_OK;
}

TEST(a_tasks_finish_does_not_wait_for_ever_on_its_own_stream) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  atomic_int status = 0, *address = &status;
  block_until_open(stream, &held);
  assert_ok(hetra_stream_submit(stream, (hetra_task){succeed, empty_the_cache_on_finishing},
                                &address, sizeof address));
  free_in_use(cpu(), 512, stream);
  open_gate(&held);
  await_count(&status, HETRA_ERROR_TIMEOUT);
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(status, HETRA_ERROR_TIMEOUT);
  hetra_stream_release(stream);
}

TEST(freeing_keeps_the_message_of_the_failure_that_is_being_cleaned_up) {
  hetra_tensor *tensor = bytes_on_cpu(64);
  hetra_stream *failed = new_stream();
  assert_ok(hetra_stream_launch(failed, give_up, "another stream's trouble"));
  assert_ok(hetra_view_record_stream(hetra_tensor_view(tensor), failed));
  assert_fails(hetra_stream_synchronize(failed), HETRA_ERROR_ABORTED, "trouble");
  assert_fails(give_up("the real cause"), HETRA_ERROR_ABORTED, "the real cause");
  hetra_tensor_release(tensor);
  assert_string_equal(hetra_error_message(), "the real cause");
  hetra_stream_release(failed);
}
