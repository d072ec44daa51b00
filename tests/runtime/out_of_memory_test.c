// Fails the first allocation, then the second, and so on. AddressSanitizer finds what leaks.
#include "support/allocations.h"
#include "support/streams.h"
#include "support/system.h"

typedef struct objects {
  hetra_stream *stream, *other;
  hetra_event *event;
  hetra_tensor *tensor, *alias;
  atomic_int ran;
} objects;

static hetra_status use_everything(objects *made) {
  HETRA_TRY(hetra_stream_create(hetra_cpu(0), 0, &made->stream));
  HETRA_TRY(hetra_stream_create(hetra_cpu(0), 0, &made->other));
  HETRA_SCOPED_STREAM_GUARD(guard);
  HETRA_TRY(hetra_stream_guard_enter(&guard, made->stream));
  HETRA_TRY(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){8}, &made->tensor));
  HETRA_TRY(hetra_tensor_from_view(hetra_tensor_view(made->tensor), &made->alias));
  HETRA_TRY(hetra_view_record_stream(hetra_tensor_view(made->alias), made->other));
  HETRA_TRY(hetra_stream_launch(NULL, increment, &made->ran));
  HETRA_TRY(hetra_event_create(0, &made->event));
  HETRA_TRY(hetra_event_record(made->event, NULL));
  HETRA_TRY(hetra_stream_wait_event(made->other, made->event));
  hetra_stream_guard_leave(&guard);
  HETRA_TRY(hetra_stream_wait_stream(NULL, made->other));
  return hetra_stream_synchronize(NULL);
}

typedef struct attempt {
  int64_t successes;
  bool passed;
} attempt;

// In a thread of its own, so that what is allocated once per thread fails too.
static void *try_once(void *argument) {
  attempt *self = argument;
  objects made = {0};
  fail_allocation_after(self->successes);
  hetra_status status = use_everything(&made);
  self->passed = !allocation_did_fail();
  trying("to fail allocation %" PRId64, self->successes);
  hetra_allocator *allocator;
  int64_t retries = 0;
  if (self->passed || status == HETRA_OK) {
    assert_ok(status);
    // The allocator gets over a refused segment by asking again.
    assert_ok(hetra_device_allocator(hetra_cpu(0), &allocator));
    assert_ok(hetra_memory_statistic(allocator, "num_alloc_retries", &retries));
    assert_int_equal(retries, !self->passed);
    assert_int_equal(made.ran, 1);
  } else {
    assert_fails(status, HETRA_ERROR_OUT_OF_MEMORY, "memory");
  }
  hetra_event_release(made.event);
  hetra_tensor_release(made.tensor);
  hetra_tensor_release(made.alias);
  assert_ok(hetra_device_synchronize(hetra_cpu(0)));
  hetra_stream_release(made.stream);
  hetra_stream_release(made.other);
  assert_ok(hetra_device_allocator(hetra_cpu(0), &allocator));
  assert_ok(hetra_memory_empty_cache(allocator));
  assert_ok(hetra_memory_reset_accumulated(allocator));
  return NULL;
}

TEST(any_allocation_of_the_runtime_may_fail_cleanly) {
  attempt next = {0};
  for (; !next.passed; next.successes++) join_thread(start_thread(try_once, &next));
  assert_true(next.successes > 10);
}
