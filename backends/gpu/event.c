// Each record makes a marker: a fence for the device's work, and the stream's outcome once its jobs
// have got that far. A wait holds the marker and not the event, which gives events their versions.
#include <stdlib.h>

#include "stream.h"

typedef struct marker {
  atomic_int references;
  driver_fence *fence;
  atomic_bool settled;  // storing it publishes the outcome
  gpu_outcome outcome;
} marker;

typedef struct gpu_event {
  uint32_t flags;
  marker *newest;
} gpu_event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // guards every `newest`
static pthread_cond_t some_settled = PTHREAD_COND_INITIALIZER;

static marker *hold_newest(void *event) {
  pthread_mutex_lock(&lock);
  marker *mark = ((gpu_event *)event)->newest;
  mark->references++;
  pthread_mutex_unlock(&lock);
  return mark;
}

static void release(marker *mark) {
  if (!mark || --mark->references > 0) return;
  if (mark->fence) driver_fence_destroy(mark->fence);
  free(mark->outcome.message);
  free(mark);
}

// ---- Parts of tasks, whose argument is a pointer to a marker

static hetra_status await_outcome(void *argument) {
  marker *mark = *(marker **)argument;
  pthread_mutex_lock(&lock);
  while (!mark->settled) pthread_cond_wait(&some_settled, &lock);
  pthread_mutex_unlock(&lock);
  return gpu_outcome_raise(&mark->outcome);
}

static hetra_status await_marker(void *argument) {
  HETRA_TRY(driver_fence_wait((*(marker **)argument)->fence));
  return await_outcome(argument);
}

static void release_marker(void *argument, hetra_status status) {
  (void)status;
  release(*(marker **)argument);
}

static void settle_marker(void *argument, hetra_status status) {
  marker *mark = *(marker **)argument;
  gpu_outcome_keep(&mark->outcome, status);
  pthread_mutex_lock(&lock);
  mark->settled = true;
  pthread_cond_broadcast(&some_settled);
  pthread_mutex_unlock(&lock);
  release(mark);
}

// The job gets a reference of its own, and the caller has another.
static hetra_status add_job(gpu_stream *stream, gpu_placement placement, hetra_task task,
                            marker *mark) {
  mark->references++;
  hetra_status status = gpu_add_job(stream, placement, task, &mark, sizeof(marker *));
  if (status != HETRA_OK) mark->references--;
  return status;
}

// ---- The slots

hetra_status gpu_event_create(int32_t device, uint32_t flags, void **event) {
  (void)device;
  gpu_event *created = malloc(sizeof *created);
  if (!created) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "the host has no memory for an event");
  *created = (gpu_event){flags};
  *event = created;
  return HETRA_OK;
}

void gpu_event_destroy(void *event) {
  release(((gpu_event *)event)->newest);
  free(event);
}

// A stream with no jobs knows its outcome already, and its thread is left asleep.
static hetra_status place(marker *mark, uint32_t flags, gpu_stream *stream) {
  HETRA_TRY(driver_fence_record(stream->queue, flags, &mark->fence));
  mark->settled = !gpu_has_jobs(stream) && !stream->failed;  // in this order: a job may fail
  if (mark->settled) return HETRA_OK;
  return add_job(stream, GPU_ALONE, (hetra_task){.finish = settle_marker}, mark);
}

hetra_status gpu_event_record(void *handle, void *on) {
  gpu_event *event = handle;
  gpu_stream *stream = on;
  marker *mark = malloc(sizeof *mark);
  if (!mark) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "the host has no memory for a record");
  *mark = (marker){.references = 1};
  pthread_mutex_lock(&stream->order);
  hetra_status status = place(mark, event->flags, stream);
  pthread_mutex_unlock(&stream->order);
  marker *unwanted = mark;
  if (status == HETRA_OK) {
    pthread_mutex_lock(&lock);
    unwanted = event->newest;
    event->newest = mark;
    pthread_mutex_unlock(&lock);
  }
  release(unwanted);
  return status;
}

hetra_status gpu_event_query(void *event, bool *done) {
  marker *mark = hold_newest(event);
  *done = mark->settled;
  hetra_status status = *done ? driver_fence_query(mark->fence, done) : HETRA_OK;
  if (status == HETRA_OK && *done) status = gpu_outcome_raise(&mark->outcome);
  release(mark);
  return status;
}

hetra_status gpu_event_synchronize(void *event) {
  marker *mark = hold_newest(event);
  hetra_status status = await_marker(&mark);
  release(mark);
  return status;
}

static hetra_status follow(gpu_stream *stream, marker *mark) {
  bool queued = true;
  HETRA_TRY(driver_queue_wait(stream->queue, mark->fence, &queued));
  if (!queued)
    return add_job(stream, GPU_BETWEEN, (hetra_task){await_marker, release_marker}, mark);
  if (mark->settled && mark->outcome.status == HETRA_OK) return HETRA_OK;
  return add_job(stream, GPU_ALONE, (hetra_task){await_outcome, release_marker}, mark);
}

hetra_status gpu_stream_wait_event(void *handle, void *event) {
  gpu_stream *stream = handle;
  marker *mark = hold_newest(event);
  pthread_mutex_lock(&stream->order);
  hetra_status status = follow(stream, mark);
  pthread_mutex_unlock(&stream->order);
  release(mark);
  return status;
}

hetra_status gpu_event_elapsed(void *start, void *end, double *milliseconds) {
  marker *first = hold_newest(start), *second = hold_newest(end);
  hetra_status status = driver_fence_elapsed(first->fence, second->fence, milliseconds);
  release(first);
  release(second);
  return status;
}
