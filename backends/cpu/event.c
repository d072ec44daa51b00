#include "cpu/event.h"

#include "base/heap.h"
#include "base/thread.h"
#include "base/wait.h"
#include "cpu/stream.h"

// An event is a pointer to its newest marker. Whoever binds to a version takes a reference to that.
typedef struct cpu_event {
  hetra_lock lock;
  hetra_marker *newest;
  bool blocking;
} cpu_event;

hetra_status hetra_cpu_event_create(int32_t device, uint32_t flags, void **event) {
  (void)device;
  cpu_event *created = HETRA_NEW(cpu_event);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  created->blocking = flags & HETRA_EVENT_BLOCKING;
  *event = created;
  return HETRA_OK;
}

void hetra_cpu_event_destroy(void *handle) {
  hetra_marker_release(((cpu_event *)handle)->newest);
  hetra_heap_free(handle);
}

hetra_status hetra_cpu_event_record(void *handle, void *stream) {
  cpu_event *event = handle;
  hetra_lock_acquire(&event->lock);
  hetra_status status = hetra_cpu_stream_mark(stream, &event->newest);
  hetra_lock_release(&event->lock);
  return status;
}

static hetra_marker *take_newest(cpu_event *event) {
  hetra_lock_acquire(&event->lock);
  hetra_marker *marker = hetra_marker_retain(event->newest);
  hetra_lock_release(&event->lock);
  return marker;
}

hetra_status hetra_cpu_event_query(void *handle, bool *done) {
  cpu_event *event = handle;
  hetra_lock_acquire(&event->lock);
  hetra_status status = hetra_marker_query(event->newest, done);
  hetra_lock_release(&event->lock);
  return status;
}

hetra_status hetra_cpu_event_synchronize(void *handle) {
  cpu_event *event = handle;
  hetra_marker *marker = take_newest(event);
  hetra_status status = hetra_marker_wait(marker, event->blocking ? 0 : hetra_local_spin());
  hetra_marker_release(marker);
  return status;
}

hetra_status hetra_cpu_stream_wait_event(void *stream, void *handle) {
  hetra_marker *marker = take_newest(handle);
  hetra_status status = hetra_cpu_stream_wait(stream, marker);
  hetra_marker_release(marker);
  return status;
}

static hetra_status time_of(cpu_event *event, int64_t *time) {
  hetra_marker *marker = take_newest(event);
  // The core saw it finished, so this waits only if another thread has just recorded it again.
  hetra_status status = hetra_marker_wait(marker, 0);
  *time = hetra_marker_time(marker);
  hetra_marker_release(marker);
  return status;
}

hetra_status hetra_cpu_event_elapsed(void *start, void *end, double *milliseconds) {
  int64_t from, to;
  HETRA_TRY(time_of(start, &from));
  HETRA_TRY(time_of(end, &to));
  *milliseconds = hetra_seconds(to - from) * 1e3;
  return HETRA_OK;
}
