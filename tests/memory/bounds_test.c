// That memory grows no faster than what is live, however a program allocates and queues.
#include "support/memory.h"
#include "support/random.h"
#include "support/streams.h"
#include "support/system.h"

static hetra_allocator *cpu(void) { return allocator_of(hetra_cpu(0)); }

static void assert_within_bound(hetra_allocator *allocator) {
  int64_t reserved = statistic(allocator, "reserved_bytes.all.peak");
  int64_t live = statistic(allocator, "allocated_bytes.all.peak");
  assert_that(reserved <= 3 * live || reserved <= 64 * MIB,
              "%" PRId64 " MiB were reserved for %" PRId64 " MiB live", reserved / MIB, live / MIB);
}

// Each of the layers is replaced in turn by a longer one, with a small tensor kept beside it.
static void grow_caches(hetra_allocator *allocator, int layers, int64_t step) {
  hetra_allocation caches[8] = {0}, kept[8] = {0};
  generator random = seeded(0);
  for (int64_t size = step; size * layers <= 100 * MIB; size += step) {
    for (int layer = 0; layer < layers; layer++) {
      hetra_allocation longer = allocation_of(allocator, size, NULL);
      hetra_free(&caches[layer]);
      caches[layer] = longer;
      hetra_free(&kept[layer]);
      kept[layer] = allocation_of(allocator, random_between(&random, 1, 2 * MIB), NULL);
      assert_within_bound(allocator);
    }
  }
  FOR_EACH (cache, caches) hetra_free(cache);
  FOR_EACH (tensor, kept) hetra_free(tensor);
  assert_ok(hetra_memory_empty_cache(allocator));
  assert_ok(hetra_memory_reset_peaks(allocator));
}

TEST(buffers_that_grow_step_by_step_reserve_at_most_three_times_their_peak) {
  hetra_allocator *allocators[] = {cpu(), allocator_of(mock_register(paced_table(true, false), 0))};
  FOR_EACH (allocator, allocators) {
    for (int layers = 1; layers <= 8; layers *= 2) {
      grow_caches(*allocator, layers, MIB / 4);
      grow_caches(*allocator, layers, 3 * MIB);
    }
  }
}

TEST(streams_that_take_turns_do_not_each_keep_a_cache) {
  hetra_stream *streams[8];
  FOR_EACH (stream, streams) {
    *stream = new_stream();
    hetra_allocation memory = allocation_of(cpu(), 40 * MIB, *stream);
    hetra_free(&memory);
  }
  assert_within_bound(cpu());
  FOR_EACH (stream, streams) hetra_stream_release(*stream);
}

TEST(a_steady_program_keeps_its_cache_even_if_it_resets_the_peaks) {
  hetra_allocation memory = allocation_of(cpu(), 200 * MIB, NULL);
  hetra_free(&memory);
  memory = allocation_of(cpu(), 512, NULL);
  assert_ok(hetra_memory_reset_peaks(cpu()));
  hetra_allocation more[3];
  FOR_EACH (each, more) *each = allocation_of(cpu(), MIB, NULL);
  assert_statistic(cpu(), "num_device_free", 0);
  FOR_EACH (each, more) hetra_free(each);
  hetra_free(&memory);
}

static hetra_status dawdle(void *finished) {
  sleep_for(0.001);
  return increment(finished);
}

static void queue_temporary(hetra_stream *stream, int64_t size, atomic_int *finished) {
  hetra_allocation temporary = allocation_of(cpu(), size, stream);
  assert_ok(hetra_stream_launch(stream, dawdle, finished));
  hetra_free(&temporary);
}

TEST(a_host_that_runs_ahead_with_temporaries_is_held_back) {
  hetra_stream *stream = new_stream();
  atomic_int finished = 0;
  for (int i = 0; i < 100; i++) queue_temporary(stream, 24 * MIB, &finished);
  assert_ok(hetra_stream_synchronize(stream));
  assert_within_bound(cpu());
  hetra_stream_release(stream);
}

TEST(a_host_is_not_held_back_for_good_by_a_stream_that_waits_for_it) {
  hetra_stream *stream = new_stream();
  atomic_int finished = 0;
  gate closed = 0;
  block_until_open(stream, &closed);
  for (int i = 0; i < 3; i++) queue_temporary(stream, 24 * MIB, &finished);
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(finished, 3);
  hetra_stream_release(stream);
}

TEST(a_host_that_would_exhaust_the_machine_is_told_so) {
  setenv("HETRA_TIMEOUT", "0.05", 1);
  hetra_stream *stream = new_stream();
  gate closed = 0;
  block_until_open(stream, &closed);
  atomic_int ran = 0;
  hetra_stream_charge(stream, &closed, INT64_MAX);
  assert_ok(hetra_stream_launch(stream, increment, &ran));  // one buffer never holds the host back
  hetra_stream_charge(stream, &ran, INT64_MAX);
  assert_fails(hetra_stream_launch(stream, increment, &ran), HETRA_ERROR_OUT_OF_MEMORY,
               "queued work holds", "0.05 s");
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(stream));
  assert_ok(hetra_stream_launch(stream, increment, &ran));
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(ran, 2);
  hetra_stream_release(stream);
}

static void count_deletion(void *deleted) { ++*(atomic_int *)deleted; }

TEST(a_host_that_hands_its_own_buffers_to_a_slow_stream_is_held_back) {
  enum { SIZE = 32 << 20, COUNT = 60 };
  hetra_stream *stream = new_stream();
  atomic_int finished = 0, deleted = 0;
  char *memory = shared_zeroed(SIZE + COUNT);
  for (int i = 0; i < COUNT; i++) {
    hetra_view view = hetra_view_1d(memory + i, HETRA_U8, SIZE);
    hetra_tensor *tensor;
    assert_ok(hetra_tensor_wrap(&view, 0, count_deletion, &deleted, &tensor));
    assert_ok(hetra_stream_launch(stream, dawdle, &finished));
    assert_ok(hetra_view_record_stream(hetra_tensor_view(tensor), stream));
    hetra_tensor_release(tensor);
    assert_true(i - deleted <= 256 * MIB / SIZE + 2);
  }
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

static bool open_gate_and_go_on(void *closed) {
  open_gate(closed);
  return false;
}

// The hook opens the gate, and only a thread that is held back calls it.
TEST(a_queue_of_tasks_is_bounded_and_a_buffer_in_steady_use_counts_once) {
  hetra_stream *stream = new_stream();
  atomic_int ran = 0;
  gate closed = 0;
  hetra_memory_set_interrupt(open_gate_and_go_on, &closed);
  block_until_open(stream, &closed);
  int queued = 0;
  for (; !closed && queued < 300000; queued++) {
    assert_ok(hetra_stream_launch(stream, increment, &ran));
    hetra_stream_charge(stream, &ran, 60 * MIB);
  }
  assert_true(closed && queued > 1 << 17);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}
