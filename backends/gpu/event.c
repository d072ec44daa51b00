// Each record makes a completion: a fence for the device's work, and the stream's outcome once its
// jobs have got that far. A wait holds the completion and not the event, which gives events their
// versions.
#include <assert.h>
#include <stdlib.h>

#include "stream.h"

typedef struct completion {
  atomic_int references;
  driver_fence *fence;
  atomic_bool has_outcome;  // storing it publishes the outcome
  gpu_outcome outcome;
} completion;

typedef struct gpu_event {
  uint32_t flags;
  completion *newest;
} gpu_event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // guards every `newest`
static pthread_cond_t some_have_outcome = PTHREAD_COND_INITIALIZER;

static completion *hold_newest(void *event) {
  pthread_mutex_lock(&lock);
  completion *record = ((gpu_event *)event)->newest;
  assert(record);  // the core records an event before it asks anything of it
  record->references++;
  pthread_mutex_unlock(&lock);
  return record;
}

static void release(completion *record) {
  if (!record || --record->references > 0) return;
  if (record->fence) driver_fence_destroy(record->fence);
  free(record->outcome.message);
  free(record);
}

// ---- Parts of tasks, whose argument is a pointer to a completion

static hetra_status await_outcome(void *argument) {
  completion *record = *(completion **)argument;
  pthread_mutex_lock(&lock);
  while (!record->has_outcome) pthread_cond_wait(&some_have_outcome, &lock);
  pthread_mutex_unlock(&lock);
  return gpu_outcome_raise(&record->outcome);
}

static hetra_status await_completion(void *argument) {
  HETRA_TRY(driver_fence_wait((*(completion **)argument)->fence));
  return await_outcome(argument);
}

static void release_completion(void *argument, hetra_status status) {
  (void)status;
  release(*(completion **)argument);
}

static void set_outcome(void *argument, hetra_status status) {
  completion *record = *(completion **)argument;
  assert(!record->has_outcome);
  gpu_outcome_keep(&record->outcome, status);
  pthread_mutex_lock(&lock);
  record->has_outcome = true;
  pthread_cond_broadcast(&some_have_outcome);
  pthread_mutex_unlock(&lock);
  release(record);
}

// The job gets a reference of its own, and the caller has another.
static hetra_status add_job(gpu_stream *stream, gpu_placement placement, hetra_task task,
                            completion *record) {
  record->references++;
  hetra_status status = gpu_add_job(stream, placement, task, &record, sizeof(completion *));
  if (status != HETRA_OK) record->references--;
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

// A stream with no jobs knows its outcome already, and its worker is left asleep.
static hetra_status place(completion *record, uint32_t flags, gpu_stream *stream) {
  HETRA_TRY(driver_fence_record(stream->queue, flags, &record->fence));
  record->has_outcome = !gpu_has_jobs(stream) && !stream->failed;  // in this order: a job may fail
  if (record->has_outcome) return HETRA_OK;
  return add_job(stream, GPU_ALONE, (hetra_task){.finish = set_outcome}, record);
}

hetra_status gpu_event_record(void *handle, void *on) {
  gpu_event *event = handle;
  gpu_stream *stream = on;
  completion *record = malloc(sizeof *record);
  if (!record) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "the host has no memory for a record");
  *record = (completion){.references = 1};
  pthread_mutex_lock(&stream->order);
  hetra_status status = place(record, event->flags, stream);
  pthread_mutex_unlock(&stream->order);
  completion *unwanted = record;
  if (status == HETRA_OK) {
    pthread_mutex_lock(&lock);
    unwanted = event->newest;
    event->newest = record;
    pthread_mutex_unlock(&lock);
  }
  release(unwanted);
  return status;
}

hetra_status gpu_event_query(void *event, bool *done) {
  completion *record = hold_newest(event);
  *done = record->has_outcome;
  hetra_status status = *done ? driver_fence_query(record->fence, done) : HETRA_OK;
  if (status == HETRA_OK && *done) status = gpu_outcome_raise(&record->outcome);
  release(record);
  return status;
}

hetra_status gpu_event_synchronize(void *event) {
  completion *record = hold_newest(event);
  hetra_status status = await_completion(&record);
  release(record);
  return status;
}

static hetra_status follow(gpu_stream *stream, completion *record) {
  bool queued = true;
  HETRA_TRY(driver_queue_wait(stream->queue, record->fence, &queued));
  if (!queued)
    return add_job(stream, GPU_BETWEEN, (hetra_task){await_completion, release_completion}, record);
  if (record->has_outcome && record->outcome.status == HETRA_OK) return HETRA_OK;
  return add_job(stream, GPU_ALONE, (hetra_task){await_outcome, release_completion}, record);
}

hetra_status gpu_stream_wait_event(void *handle, void *event) {
  gpu_stream *stream = handle;
  completion *record = hold_newest(event);
  pthread_mutex_lock(&stream->order);
  hetra_status status = follow(stream, record);
  pthread_mutex_unlock(&stream->order);
  release(record);
  return status;
}

hetra_status gpu_event_elapsed(void *start, void *end, double *milliseconds) {
  completion *first = hold_newest(start), *second = hold_newest(end);
  hetra_status status = driver_fence_elapsed(first->fence, second->fence, milliseconds);
  release(first);
  release(second);
  return status;
}
