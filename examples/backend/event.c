// Each record makes a marker, which its stream finishes in turn. An event points at its newest
// marker, and a wait holds the marker and not the event: that is all there is to versions.
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "toy.h"

typedef struct marker {
  int references;
  bool done;
  toy_outcome outcome;  // this and the time are fixed once it is done
  double milliseconds;
} marker;

typedef struct toy_event {
  marker *newest;
} toy_event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;

static marker *hold_newest(void *handle) {
  pthread_mutex_lock(&lock);
  marker *mark = ((toy_event *)handle)->newest;
  mark->references++;
  pthread_mutex_unlock(&lock);
  return mark;
}

static void release(marker *mark) {
  pthread_mutex_lock(&lock);
  bool last = mark && --mark->references == 0;
  pthread_mutex_unlock(&lock);
  if (last) free(mark);
}

// ---- Parts of tasks, whose argument is a pointer to a marker

static hetra_status await_marker(void *argument) {
  marker *mark = *(marker **)argument;
  pthread_mutex_lock(&lock);
  while (!mark->done) pthread_cond_wait(&finished, &lock);
  pthread_mutex_unlock(&lock);
  return toy_raise(&mark->outcome);
}

static void release_marker(void *argument, hetra_status status) {
  (void)status;
  release(*(marker **)argument);
}

// A task's `finish` is called even on a failed stream, so the failure reaches whoever waits.
static void finish_marker(void *argument, hetra_status status) {
  marker *mark = *(marker **)argument;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  pthread_mutex_lock(&lock);
  mark->outcome = toy_outcome_of(status);
  mark->milliseconds = 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
  mark->done = true;
  pthread_cond_broadcast(&finished);
  pthread_mutex_unlock(&lock);
  release(mark);
}

// ---- The slots

hetra_status toy_event_create(int32_t device, uint32_t flags, void **event) {
  (void)device;
  (void)flags;  // every event keeps time, and every wait sleeps
  *event = calloc(1, sizeof(toy_event));
  return *event ? HETRA_OK : hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory for a toy event");
}

void toy_event_destroy(void *handle) {
  release(((toy_event *)handle)->newest);
  free(handle);
}

hetra_status toy_event_record(void *handle, void *stream) {
  toy_event *event = handle;
  marker *mark = calloc(1, sizeof *mark);
  if (!mark) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to record a toy event");
  mark->references = 2;  // the task's and the event's
  hetra_status status =
      toy_stream_submit(stream, (hetra_task){.finish = finish_marker}, &mark, sizeof(marker *));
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

hetra_status toy_event_query(void *handle, bool *done) {
  pthread_mutex_lock(&lock);
  const marker *mark = ((toy_event *)handle)->newest;
  *done = mark->done;
  hetra_status status = toy_raise(&mark->outcome);
  pthread_mutex_unlock(&lock);
  return status;
}

hetra_status toy_event_synchronize(void *handle) {
  marker *mark = hold_newest(handle);
  hetra_status status = await_marker(&mark);
  release(mark);
  return status;
}

hetra_status toy_stream_wait_event(void *stream, void *handle) {
  marker *mark = hold_newest(handle);
  return toy_stream_submit(stream, (hetra_task){await_marker, release_marker}, &mark,
                           sizeof(marker *));
}

hetra_status toy_event_elapsed(void *start, void *end, double *milliseconds) {
  pthread_mutex_lock(&lock);
  const marker *first = ((toy_event *)start)->newest, *second = ((toy_event *)end)->newest;
  *milliseconds = second->milliseconds - first->milliseconds;
  pthread_mutex_unlock(&lock);
  return HETRA_OK;
}
