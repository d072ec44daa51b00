#include "support/mock_backend.h"

#include "support/test.h"

struct mock_state mock = {.device_count = MOCK_DEVICES};

static int32_t device_count(void) {
  mock.countings++;
  return mock.device_count;
}

static hetra_status device_properties(int32_t device, hetra_device_properties *properties) {
  snprintf(properties->name, sizeof properties->name, "mock number %d", device);
  properties->core_count = 100 + device;
  return HETRA_OK;
}

static hetra_status device_start(int32_t device, void **default_stream) {
  if (mock.start_fails) return hetra_fail(HETRA_ERROR_SYSTEM, "the mock driver is asleep");
  mock.starts[device]++;
  *default_stream = &mock.starts[device];
  return HETRA_OK;
}

static hetra_status device_synchronize(int32_t device) {
  assert_true(mock.starts[device] > 0);
  return HETRA_OK;
}

// The handle is a single byte, so the sanitizers catch a host that treats it as the memory.
static hetra_status allocate_buffer(int32_t device, int64_t size, void **buffer) {
  assert_true(mock.starts[device] > 0 && size > 0);
  mock.live_buffers++;
  *buffer = allocate(1, 1);
  return HETRA_OK;
}

static void free_buffer(int32_t device, void *buffer, int64_t size) {
  assert_true(mock.starts[device] > 0 && size > 0);
  mock.live_buffers--;
  free(buffer);
}

static hetra_status refuse_copy(void *stream, hetra_copy_kind kind, void *to, int64_t to_offset,
                                void *from, int64_t from_offset, int64_t size) {
  assert_true(stream && kind && to && to_offset >= 0 && from && from_offset >= 0 && size > 0);
  return hetra_fail(HETRA_ERROR_UNSUPPORTED, "the mock's buffers hold no data");
}

static hetra_status stream_submit(void *stream, hetra_task task, void *argument, size_t size) {
  assert_true(stream && size <= HETRA_MAX_TASK_ARGUMENT);
  hetra_status status = task.run(argument);
  if (task.finish) task.finish(argument, status);
  return status;
}

static hetra_status query(void *handle, bool *done) {
  assert_non_null(handle);
  *done = true;
  return HETRA_OK;
}

static hetra_status synchronize(void *handle) {
  assert_non_null(handle);
  return HETRA_OK;
}

hetra_backend mock_table(const char *name) {
  return (hetra_backend){.struct_size = sizeof(hetra_backend),
                         .abi = HETRA_BACKEND_ABI,
                         .flags = HETRA_BACKEND_SET_DEVICE,
                         .name = name,
                         .version = "4.2",
                         .communication_library = "pigeon",
                         .dlpack_type = 12,
                         .most_urgent_priority = -2,
                         .device_count = device_count,
                         .device_properties = device_properties,
                         .device_start = device_start,
                         .device_synchronize = device_synchronize,
                         .allocate = allocate_buffer,
                         .free = free_buffer,
                         .copy = refuse_copy,
                         .stream_submit = stream_submit,
                         .stream_query = query,
                         .stream_synchronize = synchronize};
}

static hetra_status stream_create(int32_t device, int32_t priority, void **stream) {
  assert_true(mock.starts[device] > 0);
  mock.priority = priority;
  *stream = allocate(1, 1);
  return HETRA_OK;
}

static hetra_status event_create(int32_t device, uint32_t flags, void **event) {
  (void)flags;
  assert_true(mock.starts[device] > 0);
  mock.live_events++;
  *event = allocate(1, 1);
  return HETRA_OK;
}

static void event_destroy(void *event) {
  mock.live_events--;
  free(event);
}

static hetra_status pair_up(void *first, void *second) {
  assert_true(first && second);
  return HETRA_OK;
}

void mock_add_streams_and_events(hetra_backend *table) {
  table->stream_create = stream_create;
  table->stream_destroy = free;
  table->event_create = event_create;
  table->event_destroy = event_destroy;
  table->event_record = table->stream_wait_event = pair_up;
  table->event_query = query;
  table->event_synchronize = synchronize;
}

hetra_device mock_register(hetra_backend table, int32_t index) {
  hetra_device device = {.index = index};
  assert_ok(hetra_backend_register(&table, &device.type));
  return device;
}
