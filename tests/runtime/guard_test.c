#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

#define assert_current(label) \
  assert_string_equal(hetra_device_label(hetra_current_device()).text, label)

static hetra_device mock_device(int32_t index) {
  hetra_backend table = mock_table("mock");
  mock_add_streams_and_events(&table);
  if (!hetra_backend_is_present("mock")) mock_register(table, 0);
  hetra_device device = {.index = index};
  assert_ok(hetra_backend_find("mock", &device.type));
  return device;
}

static hetra_stream *current_stream(hetra_device device) {
  hetra_stream *stream = NULL;
  assert_ok(hetra_current_stream(device, &stream));
  return stream;
}

TEST(device_guards_nest_and_undo_what_was_set_inside_them) {
  hetra_device_guard outer = {0}, inner = {0};
  assert_ok(hetra_device_guard_enter(&outer, mock_device(1)));
  assert_ok(hetra_device_guard_enter(&inner, mock_device(2)));
  assert_current("mock:2");
  assert_ok(hetra_set_device(mock_device(0)));
  hetra_device_guard_leave(&inner);
  assert_current("mock:1");
  assert_ok(hetra_device_guard_enter(&outer, mock_device(2)));
  assert_current("mock:2");
  hetra_device_guard_leave(&outer);
  assert_current("cpu:0");
  FOR_EACH (starts, mock.starts) assert_int_equal(*starts, 0);
}

TEST(a_guard_that_was_not_entered_or_was_refused_does_nothing) {
  hetra_device_guard device = {0};
  hetra_stream_guard stream = {0};
  assert_fails(hetra_device_guard_enter(&device, mock_device(3)), HETRA_ERROR_NOT_FOUND, "mock:3");
  assert_ok(hetra_stream_guard_enter(&stream, NULL));
  assert_current("cpu:0");
  assert_ok(hetra_set_device(mock_device(1)));
  hetra_device_guard_leave(&device);
  hetra_stream_guard_leave(&stream);
  assert_current("mock:1");
}

TEST(a_guard_is_left_only_once) {
  hetra_device_guard guard = {0};
  assert_ok(hetra_device_guard_enter(&guard, mock_device(1)));
  hetra_device_guard_leave(&guard);
  assert_ok(hetra_set_device(mock_device(2)));
  hetra_device_guard_leave(&guard);
  assert_current("mock:2");
}

TEST(a_thread_still_follows_the_default_device_after_a_guard) {
  hetra_device_guard guard = {0};
  assert_ok(hetra_device_guard_enter(&guard, mock_device(1)));
  hetra_device_guard_leave(&guard);
  assert_ok(hetra_set_default_device(mock_device(2)));
  assert_current("mock:2");
}

TEST(stream_guards_nest_and_restore_both_the_stream_and_the_device) {
  hetra_stream *usual = current_stream(mock_device(1)), *first, *second;
  assert_ok(hetra_stream_create(mock_device(1), 0, &first));
  assert_ok(hetra_stream_create(mock_device(1), 0, &second));
  hetra_stream_guard outer = {0}, inner = {0};
  assert_ok(hetra_stream_guard_enter(&outer, first));
  assert_ok(hetra_stream_guard_enter(&inner, second));
  assert_current("mock:1");
  assert_ptr_equal(current_stream(mock_device(1)), second);
  assert_ok(hetra_set_stream(second));
  hetra_stream_guard_leave(&inner);
  assert_ptr_equal(current_stream(mock_device(1)), first);
  hetra_stream_guard_leave(&outer);
  assert_current("cpu:0");
  assert_ptr_equal(current_stream(mock_device(1)), usual);
  hetra_stream_release(first);
  hetra_stream_release(second);
}

static hetra_status fail_inside_scopes(hetra_stream *stream) {
  HETRA_SCOPED_STREAM_GUARD(on_stream);
  HETRA_TRY(hetra_stream_guard_enter(&on_stream, stream));
  HETRA_SCOPED_DEVICE_GUARD(on_device);
  HETRA_TRY(hetra_device_guard_enter(&on_device, mock_device(2)));
  assert_current("mock:2");
  assert_ptr_equal(current_stream(hetra_cpu(0)), stream);
  HETRA_TRY(give_up("early"));
  return HETRA_OK;
}

TEST(scoped_guards_are_left_on_an_early_return) {
  hetra_stream *usual = current_stream(hetra_cpu(0)), *stream = new_stream();
  assert_ok(hetra_set_device(mock_device(1)));
  assert_fails(fail_inside_scopes(stream), HETRA_ERROR_ABORTED, "early");
  assert_current("mock:1");
  assert_ptr_equal(current_stream(hetra_cpu(0)), usual);
  hetra_stream_release(stream);
}

TEST(exchanging_a_stream_keeps_it_alive_and_leaves_the_device_alone) {
  hetra_stream *usual = current_stream(mock_device(1)), *stream, *previous;
  assert_ok(hetra_stream_create(mock_device(1), 0, &stream));
  assert_ok(hetra_exchange_stream(stream, &previous));
  hetra_stream_release(stream);
  assert_ptr_equal(previous, usual);
  assert_current("cpu:0");
  assert_ptr_not_equal(current_stream(mock_device(2)), stream);
  assert_ok(hetra_exchange_stream(usual, &previous));
  assert_ptr_equal(previous, stream);
  assert_true(stream_is_idle(previous));
  hetra_stream_release(previous);
}

static void *set_own_stream(void *other) {
  assert_ptr_not_equal(current_stream(hetra_cpu(0)), other);
  hetra_stream *stream = new_stream();
  assert_ok(hetra_set_stream(stream));
  hetra_stream_release(stream);
  atomic_int ran = 0;
  assert_ok(hetra_stream_launch(NULL, increment, &ran));
  assert_ok(hetra_stream_synchronize(NULL));
  assert_int_equal(ran, 1);
  return NULL;
}

TEST(the_current_stream_belongs_to_the_thread) {
  hetra_stream *mine = new_stream();
  HETRA_SCOPED_STREAM_GUARD(guard);
  assert_ok(hetra_stream_guard_enter(&guard, mine));
  join_thread(start_thread(set_own_stream, mine));
  assert_ptr_equal(current_stream(hetra_cpu(0)), mine);
  hetra_stream_guard_leave(&guard);
  hetra_stream_release(mine);
}

static atomic_int *ran_at_exit;

static void use_guards_at_exit(void) {
  hetra_stream *stream = new_stream();
  assert_fails(fail_inside_scopes(stream), HETRA_ERROR_ABORTED, "early");
  assert_current("cpu:0");
  assert_ok(hetra_stream_launch(stream, increment, ran_at_exit));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

// The handler comes first, so it runs after any that the library might install.
static void exit_after_use(void *unused) {
  (void)unused;
  assert_int_equal(atexit(use_guards_at_exit), 0);
  use_guards_at_exit();
}

TEST(guards_and_streams_work_in_an_atexit_handler) {
  ran_at_exit = shared_zeroed(sizeof *ran_at_exit);
  assert_process_succeeds(start_process(exit_after_use, NULL));
  assert_int_equal(*ran_at_exit, 2);
}
