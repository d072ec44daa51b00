#include "check/work.h"

#include <stdlib.h>
#include <unistd.h>

void *allocate(size_t size) {
  void *memory = calloc(1, size + 1);
  expect(memory, "the host has no room for %zu bytes", size);
  return memory;
}

hetra_backend_info backend_of(hetra_device device) {
  hetra_backend_info info = {.struct_size = sizeof info};
  must(hetra_backend_get_info(device.type, &info));
  return info;
}

hetra_device_properties properties_of(hetra_device device) {
  hetra_device_properties properties = {.struct_size = sizeof properties};
  must(hetra_device_get_properties(device, &properties));
  return properties;
}

hetra_device sibling_of(hetra_device device) {
  int32_t count = hetra_device_count(device.type);
  if (count < 2) skip("the back end has one device");
  if (!backend_of(device).supports_set_device) skip("the back end cannot set a device");
  return (hetra_device){device.type, (device.index + 1) % count};
}

hetra_stream *default_stream(hetra_device device) {
  hetra_stream *stream;
  must(hetra_default_stream(device, &stream));
  return stream;
}

hetra_stream *current_stream(hetra_device device) {
  hetra_stream *stream;
  must(hetra_current_stream(device, &stream));
  return stream;
}

hetra_stream *new_stream(hetra_device device) {
  hetra_stream *stream;
  optional(hetra_stream_create(device, 0, &stream));
  return stream;
}

hetra_event *new_event(uint32_t flags) {
  hetra_event *event;
  must(hetra_event_create(flags, &event));
  return event;
}

hetra_event *recorded_event(uint32_t flags, hetra_stream *stream) {
  hetra_event *event = new_event(flags);
  optional(hetra_event_record(event, stream));
  return event;
}

bool is_idle(hetra_stream *stream) {
  bool idle;
  must(hetra_stream_query(stream, &idle));
  return idle;
}

bool is_done(hetra_event *event) {
  bool done;
  must(hetra_event_query(event, &done));
  return done;
}

void pause_briefly(void) { usleep(1000 * PAUSE_MILLISECONDS); }

static hetra_status run_pause(void *unused) {
  (void)unused;
  pause_briefly();
  return HETRA_OK;
}

void queue_pause(hetra_stream *stream) { must(hetra_stream_launch(stream, run_pause, NULL)); }

struct gate {
  atomic_bool open;
};

static _Thread_local bool queueing_gate;

static hetra_status wait_at_gate(void *argument) {
  gate *shut = argument;
  expect(!queueing_gate, "an asynchronous stream ran its work in the thread that queued it");
  while (!shut->open) usleep(200);
  return HETRA_OK;
}

gate *queue_gate(hetra_stream *stream) {
  gate *shut = allocate(sizeof *shut);
  queueing_gate = true;
  must(hetra_stream_launch(stream, wait_at_gate, shut));
  queueing_gate = false;
  return shut;
}

void open_gate(gate *shut) { shut->open = true; }

static hetra_status raise_flag(void *flag) {
  atomic_store((atomic_bool *)flag, true);
  return HETRA_OK;
}

const atomic_bool *queue_flag(hetra_stream *stream) {
  atomic_bool *flag = allocate(sizeof *flag);
  must(hetra_stream_launch(stream, raise_flag, flag));
  return flag;
}

hetra_status fail_on_purpose(void *unused) {
  (void)unused;
  return hetra_fail(FAILURE, FAILURE_WORDS);
}

void queue_failure(hetra_stream *stream) {
  must(hetra_stream_launch(stream, fail_on_purpose, NULL));
}
