#include <pthread.h>

#include "check/work.h"

static void need_to_be_current(hetra_device device) {
  if (device.index > 0 && !backend_of(device).supports_set_device) {
    skip("the back end cannot set a device");
  }
}

static void expect_current(hetra_device device) {
  expect(hetra_device_equal(hetra_current_device(), device), "%s is current instead of %s",
         hetra_device_label(hetra_current_device()).text, hetra_device_label(device).text);
}

static void a_device_guard_restores_and_starts_nothing(hetra_device device) {
  need_to_be_current(device);
  hetra_device before = hetra_current_device();
  hetra_device_guard outer = {0}, inner = {0};
  must(hetra_device_guard_enter(&outer, device));
  expect_current(device);
  must(hetra_device_guard_enter(&inner, before));
  expect_current(before);
  hetra_device_guard_leave(&inner);
  expect_current(device);
  hetra_device_guard_leave(&outer);
  expect_current(before);
  expect(!hetra_device_is_started(device), "a guard started the device");
}

static void a_stream_guard_directs_work_and_restores(hetra_device device) {
  need_to_be_current(device);
  hetra_device before = hetra_current_device();
  hetra_stream *stream = new_stream(device);
  hetra_stream_guard guard = {0};
  must(hetra_stream_guard_enter(&guard, stream));
  expect_current(device);
  gate *shut = queue_gate(NULL);
  hetra_stream_guard_leave(&guard);
  expect_current(before);
  expect(current_stream(device) == default_stream(device), "the default stream was not restored");
  expect(!is_idle(stream), "work did not go to the guard's stream");
  open_gate(shut);
  must(hetra_stream_synchronize(stream));
}

static void *look_from_another_thread(void *device) {
  expect_current(hetra_cpu(0));
  return current_stream(*(hetra_device *)device);
}

static void other_threads_see_no_change(hetra_device device) {
  need_to_be_current(device);
  HETRA_SCOPED_STREAM_GUARD(guard);
  must(hetra_stream_guard_enter(&guard, new_stream(device)));
  pthread_t thread;
  void *seen;
  expect(pthread_create(&thread, NULL, look_from_another_thread, &device) == 0, "no thread");
  pthread_join(thread, &seen);
  expect(seen == default_stream(device), "another thread's current stream changed");
}

static void work_in_a_guard_starts_no_other_device(hetra_device device) {
  hetra_device sibling = sibling_of(device);
  must(hetra_set_device(sibling));
  hetra_device_guard guard = {0};
  must(hetra_device_guard_enter(&guard, device));
  queue_flag(NULL);
  must(hetra_stream_synchronize(NULL));
  hetra_device_guard_leave(&guard);
  expect(hetra_device_is_started(device), "work did not start the device");
  expect(!hetra_device_is_started(sibling), "%s started too", hetra_device_label(sibling).text);
}

const check guard_checks[] = {
    CHECK(a_device_guard_restores_and_starts_nothing),
    CHECK(a_stream_guard_directs_work_and_restores),
    CHECK(other_threads_see_no_change),
    CHECK(work_in_a_guard_starts_no_other_device),
    {0},
};
