#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

TEST(the_cpu_is_built_in_and_describes_itself) {
  hetra_device_type type = -1;
  assert_ok(hetra_backend_find("cpu", &type));
  assert_int_equal(type, HETRA_DEVICE_CPU);
  hetra_backend_info info = {.struct_size = sizeof info};
  assert_ok(hetra_backend_get_info(type, &info));
  assert_string_equal(info.name, "cpu");
  assert_string_equal(info.version, hetra_version());
  assert_string_equal(info.communication_library, "shm");
  assert_true(info.synchronous && info.host_accessible);
  assert_int_equal(info.dlpack_type, 1);
}

TEST(a_registered_back_end_is_found_by_name_and_its_table_is_copied) {
  assert_false(hetra_backend_is_present("mock"));
  int32_t before = hetra_backend_count();
  hetra_backend table = mock_table("mock");
  hetra_device_type given = -1, found = -2;
  assert_ok(hetra_backend_register(&table, &given));
  memset(&table, 0, sizeof table);
  assert_true(hetra_backend_is_present("mock"));
  assert_ok(hetra_backend_find("mock", &found));
  assert_int_equal(found, given);
  assert_int_equal(hetra_backend_count(), before + 1);
  hetra_backend_info info = {.struct_size = sizeof info};
  assert_ok(hetra_backend_get_info(found, &info));
  assert_string_equal(info.version, "4.2");
  assert_string_equal(info.communication_library, "pigeon");
  assert_int_equal(info.dlpack_type, 12);
  assert_true(!info.synchronous && info.supports_set_device && !info.host_accessible);
}

TEST(a_missing_back_end_is_named_beside_those_present) {
  hetra_device_type type = 55;
  assert_fails(hetra_backend_find("abacus", &type), HETRA_ERROR_NOT_FOUND, "abacus", "cpu");
  assert_fails(hetra_backend_find("cp", &type), HETRA_ERROR_NOT_FOUND, "\"cp\"");
  assert_int_equal(type, 55);
  assert_false(hetra_backend_is_present(NULL));
  hetra_backend_info info = {.struct_size = sizeof info};
  assert_fails(hetra_backend_get_info(55, &info), HETRA_ERROR_NOT_FOUND, "55");
  assert_fails(hetra_backend_get_info(-1, &info), HETRA_ERROR_NOT_FOUND, "-1");
}

TEST(a_table_that_lacks_a_required_slot_is_refused_by_its_name) {
#define SLOT(name) \
  { #name, offsetof(hetra_backend, name) }
  const struct {
    const char *name;
    size_t offset;
  } slots[] = {SLOT(version),           SLOT(communication_library),
               SLOT(device_count),      SLOT(device_properties),
               SLOT(device_start),      SLOT(device_synchronize),
               SLOT(allocate),          SLOT(free),
               SLOT(stream_destroy),    SLOT(stream_submit),
               SLOT(stream_query),      SLOT(stream_synchronize),
               SLOT(event_destroy),     SLOT(event_record),
               SLOT(event_query),       SLOT(event_synchronize),
               SLOT(stream_wait_event), SLOT(copy),
               SLOT(stream_create),     SLOT(event_create)};
  FOR_EACH (slot, slots) {
    hetra_backend table = mock_table("mock");
    mock_add_streams_and_events(&table);
    memset((char *)&table + slot->offset, 0, sizeof(void *));
    assert_invalid(hetra_backend_register(&table, NULL), "mock", slot->name);
  }
  assert_false(hetra_backend_is_present("mock"));
}

TEST(an_optional_slot_is_refused_without_its_partner) {
  const struct {
    const char *name;
    size_t offset;
    const char *partner;
  } slots[] = {
#define PAIR(name, partner) {#name, offsetof(hetra_backend, name), #partner}
      PAIR(allocate_pinned, free_pinned), PAIR(free_pinned, allocate_pinned),
      PAIR(stream_wrap, stream_native),   PAIR(stream_native, stream_wrap),
      PAIR(event_export, event_import),   PAIR(event_import, event_export),
      PAIR(event_elapsed, event_create),  PAIR(kernels, kernel_launch)};
  FOR_EACH (slot, slots) {
    hetra_backend table = mock_table("mock");
    memset((char *)&table + slot->offset, 1, sizeof(void *));
    assert_invalid(hetra_backend_register(&table, NULL),
                   FORMATTED("lacks %s, which goes with %s", slot->partner, slot->name));
  }
  hetra_backend table = mock_table("mock");
  table.copy = NULL;
  table.flags |= HETRA_BACKEND_HOST_ACCESSIBLE;
  assert_ok(hetra_backend_register(&table, NULL));
}

TEST(a_table_with_a_bad_name_or_another_abi_is_refused) {
  const char *names[] = {NULL, "", "Mock", "mock:0", "a_name_of_more_than_31_characters"};
  FOR_EACH (name, names) {
    hetra_backend table = mock_table(*name);
    assert_invalid(hetra_backend_register(&table, NULL), "name");
  }
  hetra_backend table = mock_table("cpu");
  assert_fails(hetra_backend_register(&table, NULL), HETRA_ERROR_BUSY, "cpu", "already");
  table.abi = HETRA_BACKEND_ABI + 1;
  assert_fails(hetra_backend_register(&table, NULL), HETRA_ERROR_INCOMPATIBLE, "too new");
  table.abi = HETRA_BACKEND_ABI - 1;
  assert_fails(hetra_backend_register(&table, NULL), HETRA_ERROR_INCOMPATIBLE, "too old");
  assert_invalid(hetra_backend_register(NULL, NULL), "backend");
}

static const char *const contested[] = {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j"};

typedef struct contest {
  atomic_int ready, wins[COUNT_OF(contested)];
} contest;

static void *register_all(void *argument) {
  contest *shared = argument;
  size_t first = (size_t)shared->ready++;
  while (shared->ready < 4) sched_yield();
  for (size_t i = 0; i < COUNT_OF(contested); i++) {
    size_t at = (first / 2 + i) % COUNT_OF(contested);
    hetra_backend table = mock_table(contested[at]);
    hetra_device_type type = -1, found = -2;
    hetra_status status = hetra_backend_register(&table, &type);
    if (status != HETRA_OK) {
      assert_fails(status, HETRA_ERROR_BUSY, contested[at]);
      continue;
    }
    shared->wins[at]++;
    assert_ok(hetra_backend_find(contested[at], &found));
    assert_int_equal(found, type);
    assert_int_equal(hetra_device_count(type), MOCK_DEVICES);
  }
  return NULL;
}

static void race_to_register(void *unused) {
  (void)unused;
  contest shared = {0};
  pthread_t threads[4];
  FOR_EACH (thread, threads) *thread = start_thread(register_all, &shared);
  FOR_EACH (thread, threads) join_thread(*thread);
  for (size_t i = 0; i < COUNT_OF(contested); i++) {
    assert_int_equal(shared.wins[i], hetra_backend_is_present(contested[i]));
  }
  assert_int_equal(hetra_backend_count(), HETRA_MAX_DEVICE_TYPES);
}

TEST(racing_registrations_give_each_name_one_slot_until_none_is_left) {
  for (int round = 0; round < 20; round++) {
    assert_process_succeeds(start_process(race_to_register, NULL));
  }
}

TEST(an_absent_optional_slot_is_unsupported_by_the_named_back_end) {
  hetra_device device = mock_register(mock_table("bare"), 0);
  hetra_stream *stream = NULL;
  assert_fails(hetra_stream_create(device, 0, &stream), HETRA_ERROR_UNSUPPORTED, "bare", "streams");
  assert_null(stream);
  assert_ok(hetra_default_stream(device, &stream));
  assert_fails(hetra_stream_reset(stream), HETRA_ERROR_UNSUPPORTED, "bare");
  hetra_event *event = new_event(0);
  assert_fails(hetra_event_record(event, stream), HETRA_ERROR_UNSUPPORTED, "bare", "events");
  assert_int_equal(hetra_event_version(event), 0);
  hetra_event_release(event);

  float handles[2];
  hetra_view input = hetra_view_1d(&handles[0], HETRA_F32, 8), gamma = input;
  gamma.data = &handles[1];
  input.device = gamma.device = device;
  hetra_norm norm = {.struct_size = sizeof norm, .gamma = &gamma, .norm_out = &input};
  assert_fails(hetra_add_rms_norm(&input, &norm, NULL), HETRA_ERROR_UNSUPPORTED, "hold no data");
}
