#include "runtime/trace.h"

#include <stdio.h>

#include "base/os/error.h"
#include "base/os/fork.h"
#include "base/os/heap.h"
#include "hetra/trace.h"

static const hetra_slice event_wait = {.category = "wait", .name = "wait for event"};

// ---- Tracks

static hetra_track track_of(hetra_stream *stream) {
  if (stream->is_inline) return hetra_track_current();
  hetra_track track = atomic_load(&stream->track);
  if (track) return track;
  hetra_track fresh = hetra_track_create();
  // Named first, so that the name cannot replace one that another thread gives it.
  char name[64];
  snprintf(name, sizeof name, "%s %sstream", hetra_device_label(stream->device).text,
           stream->is_default ? "default " : "");
  hetra_track_name(fresh, name);
  return atomic_compare_exchange_strong(&stream->track, &track, fresh) ? fresh : track;
}

hetra_status hetra_trace_name_stream(hetra_stream *stream, const char *name) {
  if (!hetra_tracing()) return HETRA_OK;
  HETRA_TRY(hetra_stream_resolve(&stream));
  hetra_track_name(track_of(stream), name);
  return HETRA_OK;
}

// ---- Points

struct hetra_trace_point {
  hetra_references references;
  hetra_track track;
  uint32_t generation;
  _Atomic int64_t time;  // 0 until the stream gets there
};

hetra_trace_point *hetra_trace_point_retain(hetra_trace_point *point) {
  if (point) hetra_reference_add(&point->references);
  return point;
}

void hetra_trace_point_release(hetra_trace_point *point) {
  if (point && hetra_reference_drop(&point->references)) hetra_heap_free(point);
}

static void depart(hetra_trace_point *point) {
  static const hetra_slice slice = {.category = "event", .name = "record event"};
  atomic_store(&point->time, hetra_trace_departure(point->track, &slice));
}

// Takes over the reference.
static void arrive(hetra_track track, hetra_trace_point *point) {
  static const hetra_slice slice = {.category = "event", .name = "event reached"};
  int64_t time = point ? atomic_load(&point->time) : 0;
  if (time && point->generation == hetra_fork_generation()) {
    hetra_trace_arrival(track, &slice, point->track, time);
  }
  hetra_trace_point_release(point);
}

// ---- Marks: tasks that draw when an asynchronous stream gets to them. They do so as they finish,
// which they also do on a stream that has failed.

typedef struct mark {
  hetra_track track;
  hetra_trace_point *point;  // a reference, or NULL
  hetra_slice slice;
  // Longer than any name is drawn, so that this copy is never what cuts a character in two.
  char name[HETRA_TRACE_NAME_BYTES + 4];
} mark;

static hetra_status queue_mark(hetra_stream *stream, void (*draw)(void *, hetra_status),
                               const hetra_slice *slice, hetra_trace_point *point) {
  if (hetra_stream_capture(stream)) {  // a replay runs no host code, so it is not drawn
    hetra_trace_point_release(point);
    return HETRA_OK;
  }
  mark queued = {.track = track_of(stream), .point = point};
  size_t size = offsetof(mark, name);
  if (slice) {
    queued.slice = *slice;
    if (slice->name) memcpy(queued.name, slice->name, strnlen(slice->name, sizeof queued.name - 1));
    size += strlen(queued.name) + 1;
  }
  return stream->table->stream_submit(stream->native, (hetra_task){hetra_do_nothing, draw}, &queued,
                                      size);
}

static void draw_begin(void *argument, hetra_status outcome) {
  (void)outcome;
  mark *queued = argument;
  if (queued->slice.name) queued->slice.name = queued->name;
  hetra_slice_begin(queued->track, &queued->slice);
}

static void draw_end(void *argument, hetra_status outcome) {
  const mark *queued = argument;
  arrive(queued->track, queued->point);
  hetra_slice_end(queued->track, outcome);
}

static void draw_record(void *argument, hetra_status outcome) {
  (void)outcome;
  const mark *queued = argument;
  depart(queued->point);
  hetra_trace_point_release(queued->point);
}

// The slice is ended whatever happens, and the status and message are those of the work.
static hetra_status queue_between_marks(hetra_stream *stream, const hetra_slice *slice,
                                        hetra_queuer queue, const void *argument,
                                        hetra_trace_point *point) {
  hetra_status status = queue_mark(stream, draw_begin, slice, NULL);
  if (status == HETRA_OK) status = queue(stream, argument);
  hetra_failure *failure = status == HETRA_OK ? NULL : hetra_failure_capture(status);
  hetra_ignore(queue_mark(stream, draw_end, NULL, point));
  status = hetra_failure_raise(failure);
  hetra_failure_release(failure);
  return status;
}

// ---- Tasks

typedef struct traced_task {
  alignas(16) hetra_task task;
  const char *name;
  hetra_track track;
  hetra_status outcome;
  void *elsewhere;  // the task's argument, unless that follows this struct
  bool owns_elsewhere;
} traced_task;

static void *argument_of(traced_task *traced) {
  return traced->elsewhere ? traced->elsewhere : traced + 1;
}

static hetra_status run_user(void *argument) {
  traced_task *traced = argument;
  return hetra_call_user(traced->task.run, argument_of(traced));
}

static hetra_status run_as_slice(void *argument) {
  traced_task *traced = argument;
  if (!traced->name) return run_user(traced);
  return hetra_trace_call(&(hetra_slice){.category = "host", .name = traced->name}, run_user,
                          traced);
}

static hetra_status run_traced(void *argument) {
  return hetra_trace_call_on(((traced_task *)argument)->track, run_as_slice, argument);
}

static hetra_status finish_user(void *argument) {
  traced_task *traced = argument;
  traced->task.finish(argument_of(traced), traced->outcome);
  return HETRA_OK;
}

static void finish_traced(void *argument, hetra_status outcome) {
  traced_task *traced = argument;
  traced->outcome = outcome;
  if (traced->task.finish) hetra_ignore(hetra_trace_call_on(traced->track, finish_user, traced));
  if (traced->owns_elsewhere) hetra_heap_free(traced->elsewhere);
}

// Says where the argument lies, and returns how many of its bytes follow `traced`; or -1.
static int64_t place_argument(traced_task *traced, bool is_inline, void *argument, size_t size) {
  if (is_inline) {
    traced->elsewhere = argument;
    return 0;
  }
  if (sizeof *traced + size <= HETRA_MAX_TASK_ARGUMENT) {
    if (size) memcpy(traced + 1, argument, size);
    return (int64_t)size;
  }
  traced->elsewhere = hetra_heap_allocate(size, 16);
  if (!traced->elsewhere) return -1;
  traced->owns_elsewhere = true;
  memcpy(traced->elsewhere, argument, size);
  return 0;
}

hetra_status hetra_traced_submit(hetra_stream *stream, const char *name, hetra_task task,
                                 void *argument, size_t size) {
  union {
    traced_task traced;
    char bytes[HETRA_MAX_TASK_ARGUMENT];
  } packet;
  packet.traced = (traced_task){.task = task, .name = name, .track = track_of(stream)};
  int64_t carried = place_argument(&packet.traced, stream->is_inline, argument, size);
  if (carried < 0) return stream->table->stream_submit(stream->native, task, argument, size);
  return stream->table->stream_submit(stream->native, (hetra_task){run_traced, finish_traced},
                                      &packet, sizeof packet.traced + (size_t)carried);
}

typedef struct inline_work {
  hetra_stream *stream;
  hetra_queuer queue;
  const void *argument;
} inline_work;

static hetra_status do_inline(void *argument) {
  inline_work *work = argument;
  return work->queue(work->stream, work->argument);
}

hetra_status hetra_traced_work(hetra_stream *stream, const hetra_slice *slice, hetra_queuer queue,
                               const void *argument) {
  if (!stream->is_inline) return queue_between_marks(stream, slice, queue, argument, NULL);
  return hetra_trace_call(slice, do_inline, &(inline_work){stream, queue, argument});
}

static hetra_status synchronize(void *argument) {
  hetra_stream *stream = argument;
  return stream->table->stream_synchronize(stream->native);
}

hetra_status hetra_traced_synchronize(hetra_stream *stream) {
  if (stream->is_inline) return synchronize(stream);
  return hetra_trace_call(&(hetra_slice){.category = "wait", .name = "wait for stream"},
                          synchronize, stream);
}

// ---- Events

hetra_trace_point *hetra_trace_point_record(hetra_stream *stream) {
  hetra_trace_point *point = HETRA_NEW(hetra_trace_point);
  if (!point) return NULL;
  *point = (hetra_trace_point){
      .references = 1, .track = track_of(stream), .generation = hetra_fork_generation()};
  if (stream->is_inline) {
    depart(point);
  } else {
    hetra_ignore(queue_mark(stream, draw_record, NULL, hetra_trace_point_retain(point)));
  }
  return point;
}

static hetra_status queue_wait(hetra_stream *stream, const void *event) {
  return stream->table->stream_wait_event(stream->native, *(void *const *)event);
}

hetra_status hetra_traced_wait_event(hetra_stream *stream, void *event, hetra_trace_point *point) {
  return queue_between_marks(stream, &event_wait, queue_wait, &event, point);
}

typedef struct host_wait {
  const hetra_backend *table;
  void *event;
  hetra_trace_point *point;
} host_wait;

static hetra_status wait_on_host(void *argument) {
  host_wait *wait = argument;
  hetra_status status = wait->table->event_synchronize(wait->event);
  arrive(hetra_track_current(), wait->point);
  return status;
}

hetra_status hetra_traced_event_synchronize(const hetra_backend *table, void *event,
                                            hetra_trace_point *point) {
  return hetra_trace_call(&event_wait, wait_on_host, &(host_wait){table, event, point});
}

// ---- Ranges in stream order

hetra_status hetra_trace_stream_begin(hetra_stream *stream, const char *name) {
  if (!hetra_tracing()) return HETRA_OK;
  HETRA_TRY(hetra_stream_resolve(&stream));
  if (stream->is_inline) {
    hetra_trace_begin(name);
    return HETRA_OK;
  }
  hetra_status status =
      queue_mark(stream, draw_begin, &(hetra_slice){.category = "range", .name = name}, NULL);
  // After the mark is queued, so that no other thread's end can get ahead of it.
  atomic_fetch_add(&stream->open_ranges, 1);
  return status;
}

static bool take_open_range(hetra_stream *stream) {
  int32_t open = atomic_load(&stream->open_ranges);
  while (open > 0 && !atomic_compare_exchange_weak(&stream->open_ranges, &open, open - 1)) continue;
  return open > 0;
}

hetra_status hetra_trace_stream_end(hetra_stream *stream) {
  if (!hetra_tracing()) return HETRA_OK;
  HETRA_TRY(hetra_stream_resolve(&stream));
  if (stream->is_inline) {
    hetra_trace_end();
    return HETRA_OK;
  }
  return take_open_range(stream) ? queue_mark(stream, draw_end, NULL, NULL) : HETRA_OK;
}
