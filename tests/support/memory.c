#include "support/memory.h"

#include <sys/mman.h>

hetra_allocator *allocator_of(hetra_device device) {
  hetra_allocator *allocator = NULL;
  assert_ok(hetra_device_allocator(device, &allocator));
  return allocator;
}

hetra_allocation allocation_of(hetra_allocator *allocator, int64_t size, hetra_stream *stream) {
  hetra_allocation allocation = {0};
  assert_ok(hetra_allocate(allocator, size, stream, &allocation));
  return allocation;
}

int64_t statistic(hetra_allocator *allocator, const char *key) {
  int64_t value = 0;
  assert_ok(hetra_memory_statistic(allocator, key, &value));
  return value;
}

uintptr_t place_of(hetra_allocation allocation) {
  return (uintptr_t)allocation.data + (uintptr_t)allocation.offset;
}

struct paced_state paced = {.capacity = PACED_MEMORY};
static int protection;

static hetra_status device_properties(int32_t device, hetra_device_properties *properties) {
  snprintf(properties->name, sizeof properties->name, "paced number %d", device);
  properties->total_memory = PACED_MEMORY;
  return HETRA_OK;
}

static hetra_status device_start(int32_t device, void **default_stream) {
  mock.starts[device]++;
  *default_stream = &paced.default_stream;
  return HETRA_OK;
}

static hetra_status allocate_buffer(int32_t device, int64_t size, void **buffer) {
  assert_true(mock.starts[device] > 0);
  if (size > paced.capacity - paced.held) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "all gone");
  *buffer = mmap(NULL, (size_t)size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert_true(*buffer != MAP_FAILED);
  paced.held += size;
  return HETRA_OK;
}

static void free_buffer(int32_t device, void *buffer, int64_t size) {
  assert_true(mock.starts[device] > 0);
  assert_int_equal(munmap(buffer, (size_t)size), 0);
  paced.held -= size;
}

static hetra_status stream_create(int32_t device, int32_t priority, void **stream) {
  assert_true(mock.starts[device] > 0 && priority <= 0);
  *stream = paced.newest_stream = allocate(1, sizeof(paced_stream));
  return HETRA_OK;
}

static hetra_status stream_query(void *handle, bool *idle) {
  paced_stream *stream = handle;
  *idle = stream->finished == stream->queued;
  return HETRA_OK;
}

typedef struct paced_event {
  paced_stream *stream;
  int64_t point;
} paced_event;

static hetra_status event_create(int32_t device, uint32_t flags, void **event) {
  assert_true(mock.starts[device] > 0 && flags == 0);
  mock.live_events++;
  *event = allocate(1, sizeof(paced_event));
  return HETRA_OK;
}

static hetra_status event_record(void *event, void *handle) {
  paced_stream *stream = handle;
  *(paced_event *)event = (paced_event){stream, stream->queued};
  return HETRA_OK;
}

static hetra_status event_query(void *handle, bool *done) {
  paced_event *event = handle;
  *done = event->stream->finished >= event->point;
  return HETRA_OK;
}

hetra_backend paced_table(bool has_events, bool host_accessible) {
  hetra_backend table = mock_table("paced");
  if (has_events) {
    mock_add_streams_and_events(&table);
    table.event_create = event_create;
    table.event_record = event_record;
    table.event_query = event_query;
  }
  if (host_accessible) table.flags |= HETRA_BACKEND_HOST_ACCESSIBLE;
  protection = host_accessible ? PROT_READ | PROT_WRITE : PROT_NONE;
  table.device_properties = device_properties;
  table.device_start = device_start;
  table.allocate = allocate_buffer;
  table.free = free_buffer;
  table.stream_create = stream_create;
  table.stream_destroy = free;
  table.stream_query = stream_query;
  return table;
}
