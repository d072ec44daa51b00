#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

TEST(the_cpu_reports_its_properties_without_starting) {
  int cpus = confine_to_cpus(1);
  hetra_device_properties properties = {.struct_size = sizeof properties};
  assert_ok(hetra_device_get_properties(hetra_cpu(0), &properties));
  assert_true(strlen(properties.name) > 0 && properties.total_memory > (1 << 26));
  assert_int_equal(properties.core_count, cpus);
  assert_false(hetra_device_is_started(hetra_cpu(0)));
}

TEST(a_label_parses_back_to_its_device) {
  hetra_device device = mock_register(mock_table("mock"), 2), parsed;
  assert_string_equal(hetra_device_label(device).text, "mock:2");
  assert_ok(hetra_device_parse("mock:2", &parsed));
  assert_true(hetra_device_equal(parsed, device));
  assert_ok(hetra_device_parse("cpu", &parsed));
  assert_true(hetra_device_equal(parsed, hetra_cpu(0)));
}

TEST(text_that_is_not_a_device_is_quoted) {
  hetra_device device = {5, 5};
  const char *malformed[] = {"cpu:",   "cpu:-1",  "cpu:x",          "cpu:0:0",
                             "cpu: 0", "cpu:0.5", "cpu:4294967296", "cpu:99999999999999999999"};
  FOR_EACH (text, malformed) assert_invalid(hetra_device_parse(*text, &device), *text);
  assert_fails(hetra_device_parse("cpu:63", &device), HETRA_ERROR_NOT_FOUND, "cpu:63");
  assert_fails(hetra_device_parse("abacus:0", &device), HETRA_ERROR_NOT_FOUND, "abacus");
  assert_int_equal(device.index, 5);
}

TEST(counting_never_fails_and_asks_the_driver_once) {
  mock.device_count = -7;
  hetra_device broken = mock_register(mock_table("broken"), 0);
  assert_int_equal(mock.countings, 0);
  assert_int_equal(hetra_device_count(broken.type), 0);
  assert_fails(hetra_set_device(broken), HETRA_ERROR_NOT_FOUND, "broken:0");
  assert_int_equal(mock.countings, 1);
  mock.device_count = 1000;
  assert_int_equal(hetra_device_count(mock_register(mock_table("many"), 0).type),
                   HETRA_MAX_DEVICES);
  assert_int_equal(hetra_device_count(-1), 0);
  assert_int_equal(hetra_device_count(HETRA_MAX_DEVICE_TYPES), 0);
}

TEST(a_device_starts_on_its_first_real_use_and_no_other_does) {
  hetra_device device = mock_register(mock_table("mock"), 1);
  hetra_device_properties properties = {.struct_size = sizeof properties};
  assert_ok(hetra_device_get_properties(device, &properties));
  assert_string_equal(properties.name, "mock number 1");
  assert_ok(hetra_set_device((hetra_device){device.type, 0}));
  assert_ok(hetra_device_synchronize(device));
  hetra_device_guard guard = {0};
  assert_ok(hetra_device_guard_enter(&guard, device));
  assert_false(hetra_device_is_started(device));
  assert_ok(hetra_stream_synchronize(NULL));
  assert_ok(hetra_stream_synchronize(NULL));
  hetra_device_guard_leave(&guard);
  assert_true(hetra_device_is_started(device));
  assert_true(mock.starts[0] == 0 && mock.starts[1] == 1 && mock.starts[2] == 0);
  assert_false(hetra_device_is_started(hetra_cpu(0)));
}

TEST(a_failed_start_is_reported_and_tried_again) {
  hetra_device device = mock_register(mock_table("mock"), 0);
  hetra_stream *stream;
  mock.start_fails = true;
  assert_fails(hetra_default_stream(device, &stream), HETRA_ERROR_SYSTEM, "asleep");
  assert_false(hetra_device_is_started(device));
  mock.start_fails = false;
  assert_ok(hetra_default_stream(device, &stream));
  assert_true(hetra_device_equal(hetra_stream_device(stream), device));
}

static void *use_device(void *device) {
  hetra_stream *stream;
  assert_ok(hetra_default_stream(*(hetra_device *)device, &stream));
  return NULL;
}

TEST(racing_first_uses_start_a_device_once) {
  hetra_device device = mock_register(mock_table("mock"), 2);
  pthread_t threads[8];
  FOR_EACH (thread, threads) *thread = start_thread(use_device, &device);
  FOR_EACH (thread, threads) join_thread(*thread);
  assert_int_equal(mock.countings, 1);
  assert_int_equal(mock.starts[2], 1);
}

static void *read_current_device(void *device) {
  *(hetra_device *)device = hetra_current_device();
  return NULL;
}

TEST(the_current_device_belongs_to_the_thread_and_starts_from_the_default) {
  hetra_device mine = mock_register(mock_table("mock"), 1), usual = {mine.type, 2}, seen;
  assert_ok(hetra_exchange_device(mine, &seen));
  assert_true(hetra_device_equal(seen, hetra_cpu(0)));
  join_thread(start_thread(read_current_device, &seen));
  assert_true(hetra_device_equal(seen, hetra_cpu(0)));
  assert_ok(hetra_set_default_device(usual));
  join_thread(start_thread(read_current_device, &seen));
  assert_true(hetra_device_equal(seen, usual));
  assert_true(hetra_device_equal(hetra_current_device(), mine));
  hetra_set_device_unchecked(hetra_cpu(0));
  assert_true(hetra_device_equal(hetra_current_device(), hetra_cpu(0)));
}

TEST(a_device_that_cannot_be_made_current_changes_nothing) {
  hetra_backend table = mock_table("fixed");
  table.flags = 0;
  hetra_device second = mock_register(table, 1);
  assert_fails(hetra_set_device(second), HETRA_ERROR_UNSUPPORTED, "fixed");
  assert_fails(hetra_set_default_device(second), HETRA_ERROR_UNSUPPORTED, "fixed");
  assert_fails(hetra_set_device(hetra_cpu(-1)), HETRA_ERROR_NOT_FOUND, "cpu:-1");
  assert_fails(hetra_set_device((hetra_device){99, 0}), HETRA_ERROR_NOT_FOUND, "99");
  assert_true(hetra_device_equal(hetra_current_device(), hetra_cpu(0)));
  assert_ok(hetra_set_device((hetra_device){second.type, 0}));
}

static hetra_status increment_late(void *counter) {
  sleep_for(0.02);
  return increment(counter);
}

TEST(synchronising_a_device_waits_for_all_of_its_streams_and_reports_a_failure) {
  hetra_stream *streams[] = {new_stream(), new_stream(), new_stream()};
  atomic_int done = 0;
  FOR_EACH (stream, streams) assert_ok(hetra_stream_launch(*stream, increment_late, &done));
  hetra_stream_release(streams[0]);
  assert_ok(hetra_device_synchronize(hetra_cpu(0)));
  assert_int_equal(done, 3);
  assert_ok(hetra_stream_launch(streams[1], increment_late, &done));
  assert_ok(hetra_stream_launch(streams[2], give_up, "no luck"));
  assert_fails(hetra_device_synchronize(hetra_cpu(0)), HETRA_ERROR_ABORTED, "no luck");
  assert_int_equal(done, 4);
  hetra_stream_release(streams[1]);
  hetra_stream_release(streams[2]);
}
