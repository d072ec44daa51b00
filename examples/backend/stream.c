// A stream is a queue of tasks and a thread that runs them. Copies, kernels and events are all
// tasks. One lock guards every stream, which a toy can afford.
#include <pthread.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "toy.h"

typedef struct job {
  struct job *next;
  uint64_t ticket;  // counts submissions to all streams
  hetra_task task;
  alignas(16) char argument[];
} job;

typedef struct toy_stream {
  struct toy_stream *next;
  int32_t device;
  pthread_t worker;
  job *first, *last;    // the first stays in the queue while it runs
  toy_outcome outcome;  // the first failure, which sticks
  bool destroyed;
} toy_stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static toy_stream *streams;  // with those that are destroyed but still have work
static uint64_t tickets;

toy_outcome toy_outcome_of(hetra_status status) {
  toy_outcome outcome = {.status = status};
  if (status != HETRA_OK) {
    snprintf(outcome.message, sizeof outcome.message, "%s", hetra_error_message());
  }
  return outcome;
}

hetra_status toy_raise(const toy_outcome *outcome) {
  return outcome->status == HETRA_OK ? HETRA_OK
                                     : hetra_fail(outcome->status, "%s", outcome->message);
}

// Called with the lock, which it lets go of meanwhile: a task may call back into Hetra.
static void run_first_job(toy_stream *stream) {
  job *current = stream->first;
  hetra_status status = toy_raise(&stream->outcome);
  bool runs = status == HETRA_OK && current->task.run;
  pthread_mutex_unlock(&lock);
  if (runs) status = current->task.run(current->argument);
  toy_outcome outcome = toy_outcome_of(status);
  if (current->task.finish) current->task.finish(current->argument, status);
  pthread_mutex_lock(&lock);
  if (runs) stream->outcome = outcome;
  stream->first = current->next;
  free(current);
  pthread_cond_broadcast(&changed);
}

static void *work(void *argument) {
  toy_stream *stream = argument;
  pthread_mutex_lock(&lock);
  while (stream->first || !stream->destroyed) {
    if (stream->first) {
      run_first_job(stream);
    } else {
      pthread_cond_wait(&changed, &lock);
    }
  }
  toy_stream **link = &streams;
  while (*link != stream) link = &(*link)->next;
  *link = stream->next;
  pthread_mutex_unlock(&lock);
  free(stream);
  return NULL;
}

hetra_status toy_stream_create(int32_t device, int32_t priority, void **stream) {
  (void)priority;  // always 0, since the table offers no other
  toy_stream *created = calloc(1, sizeof *created);
  if (!created) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory for a toy stream");
  pthread_mutex_lock(&lock);
  int error = pthread_create(&created->worker, NULL, work, created);
  if (!error) {
    pthread_detach(created->worker);
    created->device = device;
    created->next = streams;
    *stream = streams = created;
  }
  pthread_mutex_unlock(&lock);
  if (!error) return HETRA_OK;
  free(created);
  return hetra_fail(HETRA_ERROR_SYSTEM, "no thread for a toy stream: %s", strerror(error));
}

hetra_status toy_device_start(int32_t device, void **default_stream) {
  return toy_stream_create(device, 0, default_stream);
}

// The worker finishes what is queued, then frees the stream.
void toy_stream_destroy(void *handle) {
  toy_stream *stream = handle;
  pthread_mutex_lock(&lock);
  stream->destroyed = true;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

hetra_status toy_stream_submit(void *handle, hetra_task task, void *argument, size_t size) {
  toy_stream *stream = handle;
  job *added = malloc(sizeof *added + size);
  if (!added) {
    hetra_status status = hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to queue a toy's task");
    if (task.finish) task.finish(argument, status);
    return status;
  }
  if (size) memcpy(added->argument, argument, size);
  added->next = NULL;
  added->task = task;
  pthread_mutex_lock(&lock);
  added->ticket = ++tickets;
  *(stream->first ? &stream->last->next : &stream->first) = added;
  stream->last = added;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  return HETRA_OK;
}

hetra_status toy_stream_query(void *handle, bool *idle) {
  toy_stream *stream = handle;
  pthread_mutex_lock(&lock);
  *idle = !stream->first;
  hetra_status status = *idle ? toy_raise(&stream->outcome) : HETRA_OK;
  pthread_mutex_unlock(&lock);
  return status;
}

// Waits, with the lock, for the work queued so far on one stream, or on all of the device's if that
// is NULL. The list may change during a wait, so each ends by starting over.
static hetra_status drain(int32_t device, const toy_stream *only) {
  uint64_t newest = tickets;
  hetra_status status = HETRA_OK;
  for (toy_stream *stream = streams, *next; stream; stream = next) {
    next = stream->next;
    if (stream->device != device || (only && stream != only)) continue;
    if (pthread_equal(stream->worker, pthread_self())) {
      return hetra_fail(HETRA_ERROR_INVALID_STATE, "a toy stream's own work cannot wait for it");
    }
    if (stream->first && stream->first->ticket <= newest) {
      pthread_cond_wait(&changed, &lock);
      next = streams;
    } else if (status == HETRA_OK && !stream->destroyed) {
      status = toy_raise(&stream->outcome);
    }
  }
  return status;
}

hetra_status toy_stream_synchronize(void *handle) {
  toy_stream *stream = handle;
  pthread_mutex_lock(&lock);
  hetra_status status = drain(stream->device, stream);
  pthread_mutex_unlock(&lock);
  return status;
}

hetra_status toy_device_synchronize(int32_t device) {
  pthread_mutex_lock(&lock);
  hetra_status status = drain(device, NULL);
  pthread_mutex_unlock(&lock);
  return status;
}

hetra_status toy_stream_reset(void *handle) {
  toy_stream *stream = handle;
  pthread_mutex_lock(&lock);
  hetra_status status = drain(stream->device, stream);
  if (status == stream->outcome.status) status = stream->outcome.status = HETRA_OK;
  pthread_mutex_unlock(&lock);
  return status;
}
