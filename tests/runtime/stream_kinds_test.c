// Priorities, the pool and native handles.
#include <errno.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

static int32_t priority_of(hetra_stream *stream) {
  int32_t priority = 99;
  assert_ok(hetra_stream_priority(stream, &priority));
  return priority;
}

static hetra_stream *from_pool(int32_t device, int32_t priority) {
  hetra_stream *stream = NULL;
  assert_ok(hetra_pool_stream(hetra_cpu(device), priority, &stream));
  return stream;
}

TEST(the_priority_range_is_the_back_ends_and_asking_starts_nothing) {
  int32_t least, most;
  assert_ok(hetra_stream_priority_range(hetra_cpu(0), &least, &most));
  assert_true(least == 0 && most == -1 && !hetra_device_is_started(hetra_cpu(0)));
  assert_ok(hetra_stream_priority_range(mock_register(mock_table("mock"), 0), &least, &most));
  assert_true(least == 0 && most == -2);
  assert_int_equal(priority_of(NULL), 0);
  assert_int_equal(priority_of(from_pool(0, INT32_MIN)), -1);
  assert_int_equal(priority_of(from_pool(0, 7)), 0);
}

// The kernel's sched_attr.
typedef struct scheduling {
  uint32_t size, policy;
  uint64_t flags;
  int32_t nice;
  uint32_t priority;
  uint64_t slice, deadline, period;
} scheduling;

static hetra_status read_scheduling(void *into) {
  if (syscall(SYS_sched_getattr, 0, into, sizeof(scheduling), 0) == 0) return HETRA_OK;
  skip_because("sched_getattr is refused here");
}

static scheduling scheduling_of(int32_t priority) {
  scheduling seen = {0};
  hetra_stream *stream = from_pool(0, priority);
  assert_ok(hetra_stream_launch(stream, read_scheduling, &seen));
  assert_ok(hetra_stream_synchronize(stream));
  return seen;
}

static hetra_status start_usual_worker(void *seen) {
  *(scheduling *)seen = scheduling_of(0);
  return HETRA_OK;
}

TEST(an_urgent_worker_gets_a_short_slice_without_privilege_and_does_not_pass_it_on) {
  assert_int_equal(setrlimit(RLIMIT_NICE, &(struct rlimit){0, 0}), 0);
  if (geteuid() == 0 && setuid(65534) != 0) skip_because("root cannot be given up here");
  scheduling usual = scheduling_of(0), urgent = scheduling_of(-1), started_by_urgent;
  if (!usual.slice) skip_because("this kernel has no slices of a thread's own");
  assert_true(urgent.slice == 100000 && usual.slice > urgent.slice && urgent.nice == usual.nice);
  hetra_stream *stream = from_pool(0, -1);
  assert_ok(hetra_stream_launch(stream, start_usual_worker, &started_by_urgent));
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(started_by_urgent.slice, usual.slice);
}

TEST(an_urgent_worker_is_less_nice_where_that_is_permitted) {
  if (setpriority(PRIO_PROCESS, 0, -5) != 0) skip_because("nice values cannot be lowered here");
  assert_int_equal(setpriority(PRIO_PROCESS, 0, 0), 0);
  assert_int_equal(scheduling_of(-1).nice, -5);
  assert_int_equal(scheduling_of(0).nice, 0);
}

TEST(a_refused_priority_warns_and_the_stream_works) {
  refuse_system_call(SYS_sched_setattr, EPERM);
  capture_standard_error();
  assert_int_equal(scheduling_of(-1).nice, scheduling_of(0).nice);
  assert_contains(captured_standard_error(), "priority");
}

TEST(the_pool_hands_out_its_streams_in_turn_for_each_device_and_priority) {
  setenv("HETRA_CPU_DEVICES", "2", 1);
  int threads = count_entries("/proc/self/task");
  hetra_stream *seen[3 * HETRA_STREAM_POOL_SIZE];
  for (int lap = 0; lap < 2; lap++) {
    for (size_t i = 0; i < COUNT_OF(seen); i++) {
      hetra_stream *stream = from_pool(i % 3 == 1, i % 3 == 2 ? -1 - lap : lap);
      assert_int_equal(hetra_stream_device(stream).index, i % 3 == 1);
      if (lap) assert_ptr_equal(stream, seen[i]);
      for (size_t earlier = 0; earlier < i; earlier++) assert_ptr_not_equal(stream, seen[earlier]);
      seen[i] = stream;
    }
  }
  assert_int_equal(count_entries("/proc/self/task"), threads);
}

static void *draw_a_lap(void *streams) {
  for (int i = 0; i < HETRA_STREAM_POOL_SIZE; i++) ((hetra_stream **)streams)[i] = from_pool(0, 0);
  return NULL;
}

TEST(racing_threads_share_one_pool_evenly) {
  hetra_stream *drawn[4 * HETRA_STREAM_POOL_SIZE];
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) {
    threads[i] = start_thread(draw_a_lap, drawn + i * HETRA_STREAM_POOL_SIZE);
  }
  FOR_EACH (thread, threads) join_thread(*thread);
  FOR_EACH (stream, drawn) {
    int uses = 0;
    FOR_EACH (other, drawn) uses += *other == *stream;
    assert_int_equal(uses, 4);
  }
}

TEST(a_wrapped_stream_shares_the_order_of_its_original_and_leaves_it_alone) {
  hetra_stream *original = new_stream(), *wrapped;
  void *native, *again;
  gate closed = 0;
  atomic_int ran = 0;
  assert_ok(hetra_stream_native(original, &native));
  assert_ok(hetra_stream_wrap(hetra_cpu(0), native, &wrapped));
  assert_ok(hetra_stream_native(wrapped, &again));
  assert_ptr_equal(again, native);
  block_until_open(original, &closed);
  assert_false(stream_is_idle(wrapped));
  assert_ok(hetra_stream_launch(wrapped, increment, &ran));
  hetra_stream_release(wrapped);
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(original));
  assert_ok(hetra_stream_launch(original, increment, &ran));
  assert_ok(hetra_stream_synchronize(original));
  assert_int_equal(ran, 2);
  hetra_stream_release(original);
}

TEST(the_default_streams_handle_gives_it_back_and_a_foreign_one_is_refused) {
  setenv("HETRA_CPU_DEVICES", "2", 1);
  hetra_stream *usual, *wrapped;
  void *native;
  assert_ok(hetra_default_stream(hetra_cpu(0), &usual));
  assert_ok(hetra_stream_native(NULL, &native));
  assert_ok(hetra_stream_wrap(hetra_cpu(0), native, &wrapped));
  assert_ptr_equal(wrapped, usual);
  assert_invalid(hetra_stream_wrap(hetra_cpu(0), &native, &wrapped), "native handle");
  assert_ok(hetra_stream_native(from_pool(0, 0), &native));
  assert_invalid(hetra_stream_wrap(hetra_cpu(1), native, &wrapped), "cpu:1");
  hetra_device mocked = mock_register(mock_table("mock"), 0);
  assert_fails(hetra_stream_wrap(mocked, native, &wrapped), HETRA_ERROR_UNSUPPORTED, "mock");
  assert_fails(hetra_pool_stream(mocked, 0, &wrapped), HETRA_ERROR_UNSUPPORTED, "mock");
}
