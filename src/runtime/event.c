#include "runtime/event.h"

#include "base/os/heap.h"
#include "runtime/trace.h"

#define KNOWN_FLAGS                                                       \
  (HETRA_EVENT_TIMING | HETRA_EVENT_BLOCKING | HETRA_EVENT_INTERPROCESS | \
   HETRA_EVENT_BACKEND_DEFAULT)

static hetra_status check_flags(uint32_t flags) {
  if (flags & ~(uint32_t)KNOWN_FLAGS) {
    return HETRA_INVALID("unknown event flags 0x%x", flags & ~(uint32_t)KNOWN_FLAGS);
  }
  if ((flags & HETRA_EVENT_BACKEND_DEFAULT) && flags != HETRA_EVENT_BACKEND_DEFAULT) {
    return HETRA_INVALID("HETRA_EVENT_BACKEND_DEFAULT cannot be combined with other flags");
  }
  if ((flags & HETRA_EVENT_INTERPROCESS) && (flags & HETRA_EVENT_TIMING)) {
    return HETRA_INVALID("HETRA_EVENT_INTERPROCESS cannot be combined with HETRA_EVENT_TIMING");
  }
  return HETRA_OK;
}

hetra_status hetra_event_create(uint32_t flags, hetra_event **event) {
  HETRA_REQUIRE(event);
  HETRA_TRY(check_flags(flags));
  hetra_event *created = HETRA_NEW(hetra_event);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *created =
      (hetra_event){.references = 1, .flags = flags, .lock.generation = hetra_fork_generation()};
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
  if (event->point) hetra_trace_point_release(event->point);
  hetra_heap_free(event);
}

hetra_status hetra_event_bind(hetra_event *event, hetra_device device) {
  if (event->table) {
    if (hetra_device_equal(event->device, device)) return HETRA_OK;
    return HETRA_INVALID("the event belongs to %s and cannot be recorded on %s",
                         hetra_device_label(event->device).text, hetra_device_label(device).text);
  }
  const hetra_backend *table = &hetra_driver_of(device)->table;
  uint32_t flags = event->flags;
  if (!table->event_create) return HETRA_UNSUPPORTED(table, "events");
  if ((flags & HETRA_EVENT_INTERPROCESS) && !table->event_export) {
    return HETRA_UNSUPPORTED(table, "interprocess events");
  }
  if ((flags & HETRA_EVENT_BACKEND_DEFAULT) && table->event_elapsed) flags |= HETRA_EVENT_TIMING;
  HETRA_TRY(table->event_create(device.index, flags, &event->native));
  event->device = device;
  event->table = table;
  return HETRA_OK;
}

// Another process may have recorded an interprocess event, which only its back end would know.
static bool may_have_version(const hetra_event *event) {
  return atomic_load(&event->version) ||
         ((event->flags & HETRA_EVENT_INTERPROCESS) && event->table);
}

// Locked.
static HETRA_COLD void trace_record(hetra_event *event, hetra_stream *stream) {
  hetra_trace_point *older = event->point;
  event->point = hetra_trace_point_record(stream);
  hetra_trace_point_release(older);
}

static HETRA_COLD hetra_trace_point *newest_point(hetra_event *event) {
  hetra_object_lock_acquire(&event->lock);
  hetra_trace_point *point = hetra_trace_point_retain(event->point);
  hetra_object_lock_release(&event->lock);
  return point;
}

hetra_status hetra_event_record(hetra_event *event, hetra_stream *stream) {
  HETRA_REQUIRE(event);
  HETRA_TRY(hetra_stream_resolve(&stream));
  HETRA_TRY(hetra_stream_admit(stream));
  hetra_object_lock_acquire(&event->lock);
  hetra_status status = hetra_event_bind(event, stream->device);
  if (hetra_tracing() && status == HETRA_OK) trace_record(event, stream);
  if (status == HETRA_OK) status = event->table->event_record(event->native, stream->native);
  if (status == HETRA_OK) atomic_fetch_add(&event->version, 1);
  hetra_object_lock_release(&event->lock);
  return status;
}

uint64_t hetra_event_version(const hetra_event *event) {
  return event ? atomic_load(&event->version) : 0;
}

bool hetra_event_device(hetra_event *event, hetra_device *device) {
  if (!event || !device) return false;
  hetra_object_lock_acquire(&event->lock);
  bool bound = event->table;
  if (bound) *device = event->device;
  hetra_object_lock_release(&event->lock);
  return bound;
}

hetra_status hetra_event_query(hetra_event *event, bool *done) {
  HETRA_REQUIRE(event);
  HETRA_REQUIRE(done);
  if (may_have_version(event)) return event->table->event_query(event->native, done);
  *done = true;
  return HETRA_OK;
}

hetra_status hetra_event_synchronize(hetra_event *event) {
  HETRA_REQUIRE(event);
  if (!may_have_version(event)) return HETRA_OK;
  if (hetra_tracing()) {
    return hetra_traced_event_synchronize(event->table, event->native, newest_point(event));
  }
  return event->table->event_synchronize(event->native);
}

static hetra_status check_timed(const char *name, hetra_event *event) {
  if (!(event->flags & (HETRA_EVENT_TIMING | HETRA_EVENT_BACKEND_DEFAULT))) {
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
  if (!may_have_version(event)) return HETRA_OK;
  HETRA_TRY(hetra_stream_resolve(&stream));
  if (stream->is_inline) return hetra_event_synchronize(event);
  if (stream->table != event->table) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                      "a stream on %s cannot wait for an event of another back end, on %s; "
                      "synchronise the event instead",
                      hetra_device_label(stream->device).text,
                      hetra_device_label(event->device).text);
  }
  HETRA_TRY(hetra_stream_admit(stream));
  if (hetra_tracing()) return hetra_traced_wait_event(stream, event->native, newest_point(event));
  return stream->table->stream_wait_event(stream->native, event->native);
}

hetra_status hetra_stream_wait_stream(hetra_stream *stream, hetra_stream *other) {
  HETRA_TRY(hetra_stream_resolve(&stream));
  HETRA_TRY(hetra_stream_resolve(&other));
  if (stream == other) return HETRA_OK;
  if (stream->is_inline) return hetra_stream_synchronize(other);
  hetra_event *event;
  HETRA_TRY(hetra_event_create(0, &event));
  hetra_status status = hetra_event_record(event, other);
  if (status == HETRA_OK) status = hetra_stream_wait_event(stream, event);
  hetra_event_release(event);
  return status;
}
