#include "hetra/event.h"

#include "base/heap.h"
#include "runtime/stream.h"

#define KNOWN_FLAGS (HETRA_EVENT_TIMING | HETRA_EVENT_BLOCKING)

struct hetra_event {
  hetra_references references;
  uint32_t flags;
  hetra_lock lock;  // orders records
  // Whoever reads a version above zero also sees the three fields below, which are then fixed.
  _Atomic uint64_t version;
  hetra_device device;
  const hetra_backend *table;
  void *native;
};

hetra_status hetra_event_create(uint32_t flags, hetra_event **event) {
  HETRA_REQUIRE(event);
  if (flags & ~(uint32_t)KNOWN_FLAGS) {
    return HETRA_INVALID("unknown event flags 0x%x", flags & ~(uint32_t)KNOWN_FLAGS);
  }
  hetra_event *created = HETRA_NEW(hetra_event);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *created = (hetra_event){.references = 1, .flags = flags};
  *event = created;
  return HETRA_OK;
}

hetra_event *hetra_event_retain(hetra_event *event) {
  if (event) hetra_reference_add(&event->references);
  return event;
}

void hetra_event_release(hetra_event *event) {
  if (!event || !hetra_reference_drop(&event->references)) return;
  if (event->table) event->table->event_destroy(event->native);
  hetra_heap_free(event);
}

static hetra_status bind_to(hetra_event *event, const hetra_stream *stream) {
  if (event->table) {
    if (hetra_device_equal(event->device, stream->device)) return HETRA_OK;
    return HETRA_INVALID("the event belongs to %s and cannot be recorded on %s",
                         hetra_device_label(event->device).text,
                         hetra_device_label(stream->device).text);
  }
  if (!stream->table->event_create) return HETRA_UNSUPPORTED(stream->table, "events");
  HETRA_TRY(stream->table->event_create(stream->device.index, event->flags, &event->native));
  event->device = stream->device;
  event->table = stream->table;
  return HETRA_OK;
}

hetra_status hetra_event_record(hetra_event *event, hetra_stream *stream) {
  HETRA_REQUIRE(event);
  HETRA_TRY(hetra_stream_resolve(&stream));
  hetra_lock_acquire(&event->lock);
  hetra_status status = bind_to(event, stream);
  if (status == HETRA_OK) status = event->table->event_record(event->native, stream->native);
  if (status == HETRA_OK) atomic_fetch_add(&event->version, 1);
  hetra_lock_release(&event->lock);
  return status;
}

uint64_t hetra_event_version(const hetra_event *event) {
  return event ? atomic_load(&event->version) : 0;
}

hetra_status hetra_event_query(hetra_event *event, bool *done) {
  HETRA_REQUIRE(event);
  HETRA_REQUIRE(done);
  if (hetra_event_version(event)) return event->table->event_query(event->native, done);
  *done = true;
  return HETRA_OK;
}

hetra_status hetra_event_synchronize(hetra_event *event) {
  HETRA_REQUIRE(event);
  return hetra_event_version(event) ? event->table->event_synchronize(event->native) : HETRA_OK;
}

static hetra_status check_timed(const char *name, hetra_event *event) {
  if (!(event->flags & HETRA_EVENT_TIMING)) {
    return HETRA_INVALID("the %s event was created without HETRA_EVENT_TIMING", name);
  }
  if (!hetra_event_version(event)) {
    return HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "the %s event has not been recorded", name);
  }
  bool done;
  HETRA_TRY(hetra_event_query(event, &done));
  if (done) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INVALID_STATE,
                    "the %s event has not finished; synchronise it first", name);
}

hetra_status hetra_event_elapsed(hetra_event *start, hetra_event *end, double *milliseconds) {
  HETRA_REQUIRE(start);
  HETRA_REQUIRE(end);
  HETRA_REQUIRE(milliseconds);
  HETRA_TRY(check_timed("start", start));
  HETRA_TRY(check_timed("end", end));
  if (!hetra_device_equal(start->device, end->device)) {
    return HETRA_INVALID("the start event is on %s but the end event is on %s",
                         hetra_device_label(start->device).text,
                         hetra_device_label(end->device).text);
  }
  if (!start->table->event_elapsed) return HETRA_UNSUPPORTED(start->table, "timing events");
  return start->table->event_elapsed(start->native, end->native, milliseconds);
}

hetra_status hetra_stream_wait_event(hetra_stream *stream, hetra_event *event) {
  HETRA_REQUIRE(event);
  if (!hetra_event_version(event)) return HETRA_OK;
  HETRA_TRY(hetra_stream_resolve(&stream));
  if (stream->table != event->table) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                      "a stream on %s cannot wait for an event of another back end, on %s; "
                      "synchronise the event instead",
                      hetra_device_label(stream->device).text,
                      hetra_device_label(event->device).text);
  }
  return stream->table->stream_wait_event(stream->native, event->native);
}

hetra_status hetra_stream_wait_stream(hetra_stream *stream, hetra_stream *other) {
  HETRA_TRY(hetra_stream_resolve(&stream));
  HETRA_TRY(hetra_stream_resolve(&other));
  if (stream == other) return HETRA_OK;
  hetra_event *event;
  HETRA_TRY(hetra_event_create(0, &event));
  hetra_status status = hetra_event_record(event, other);
  if (status == HETRA_OK) status = hetra_stream_wait_event(stream, event);
  hetra_event_release(event);
  return status;
}
