// Waits that Ctrl-C interrupts. A driver's wait cannot be, so the main thread hands a long one to a
// thread that it can abandon. Other threads run no signal handlers, and simply block.
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#include "threads.h"

#define SLICE_SECONDS 0.05
#define POLL_SECONDS 50e-6  // about what starting a thread costs

typedef struct helper {
  _Atomic int32_t references;
  sem_t done;  // publishes the status and the message
  hetra_status status;
  char message[1536];
  hetra_task task;
  max_align_t argument[];
} helper;

static double seconds_on(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static hetra_status interrupted(void) {
  return hetra_fail(HETRA_ERROR_INTERRUPTED, "the wait was interrupted");
}

static hetra_status run_task(hetra_task task, void *argument) {
  hetra_status status = task.run(argument);
  if (task.finish) task.finish(argument, status);
  return status;
}

static void release_helper(helper *job) {
  if (--job->references > 0) return;
  sem_destroy(&job->done);
  free(job);
}

static void *run_helper(void *pointer) {
  helper *job = pointer;
  job->status = run_task(job->task, job->argument);
  snprintf(job->message, sizeof job->message, "%s", hetra_error_message());
  sem_post(&job->done);
  release_helper(job);
  return NULL;
}

static helper *start_helper(hetra_task task, const void *argument, size_t size) {
  helper *job = malloc(sizeof *job + size);
  if (!job) return NULL;
  job->references = 2;
  job->task = task;
  memcpy(job->argument, argument, size);
  sem_init(&job->done, 0, 0);
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_helper, job) != 0) {
    free(job);
    return NULL;
  }
  pthread_detach(thread);
  return job;
}

static hetra_status await_helper(helper *job) {
  do {
    double until = seconds_on(CLOCK_REALTIME) + SLICE_SECONDS;
    struct timespec deadline = {(time_t)until, (long)((until - (double)(time_t)until) * 1e9)};
    if (sem_timedwait(&job->done, &deadline) != 0) continue;
    return job->status == HETRA_OK ? HETRA_OK : hetra_fail(job->status, "%s", job->message);
  } while (!py_interrupt(NULL));
  return interrupted();
}

static hetra_status wait_task(hetra_task task, void *argument, size_t size) {
  bool is_main_thread = syscall(SYS_gettid) == getpid();
  helper *job = is_main_thread ? start_helper(task, argument, size) : NULL;
  if (!job) return run_task(task, argument);
  hetra_status status = await_helper(job);
  release_helper(job);
  return status;
}

bool py_wait_task(hetra_task task, void *argument, size_t size) {
  return PY_UNLOCKED(wait_task(task, argument, size));
}

// A stream, or else an event.
typedef struct target {
  hetra_stream *stream;
  hetra_event *event;
} target;

static hetra_status synchronize(void *argument) {
  target *what = argument;
  return what->stream ? hetra_stream_synchronize(what->stream)
                      : hetra_event_synchronize(what->event);
}

static void release_target(void *argument, PY_UNUSED hetra_status outcome) {
  hetra_stream_release(((target *)argument)->stream);
  hetra_event_release(((target *)argument)->event);
}

static bool has_ended(target what) {
  bool done = true;
  hetra_status status =
      what.stream ? hetra_stream_query(what.stream, &done) : hetra_event_query(what.event, &done);
  return status != HETRA_OK || done;
}

static hetra_status wait_target(target what) {
  double deadline = seconds_on(CLOCK_MONOTONIC) + POLL_SECONDS;
  do {
    if (has_ended(what)) return synchronize(&what);
    sched_yield();
  } while (seconds_on(CLOCK_MONOTONIC) < deadline);
  hetra_stream_retain(what.stream);
  hetra_event_retain(what.event);
  return wait_task((hetra_task){synchronize, release_target}, &what, sizeof what);
}

bool py_stream_is_inline(hetra_stream *stream) {
  hetra_device device = hetra_stream_device(stream);
  hetra_stream *standard;
  if (hetra_default_stream(device, &standard) != HETRA_OK || stream != standard) return false;
  hetra_backend_info info = {sizeof info};
  return device.type == HETRA_DEVICE_CPU ||
         (hetra_backend_get_info(device.type, &info) == HETRA_OK && info.synchronous);
}

bool py_wait_stream(hetra_stream *stream) {
  hetra_stream_retain(stream);  // a signal handler may replace the current one
  bool succeeded = PY_UNLOCKED(wait_target((target){stream}));
  hetra_stream_release(stream);
  return succeeded;
}

bool py_wait_event(hetra_event *event) {
  return PY_UNLOCKED(wait_target((target){.event = event}));
}

bool py_stream_wait_event(hetra_stream *stream, hetra_event *event) {
  return py_stream_is_inline(stream) ? py_wait_event(event)
                                     : PY_UNLOCKED(hetra_stream_wait_event(stream, event));
}

bool py_stream_wait_stream(hetra_stream *stream, hetra_stream *other) {
  return py_stream_is_inline(stream) ? py_wait_stream(other)
                                     : PY_UNLOCKED(hetra_stream_wait_stream(stream, other));
}

static hetra_status await_tensor(void *tensor) {
  return hetra_view_synchronize(hetra_tensor_view(*(hetra_tensor **)tensor));
}

static void release_tensor(void *tensor, PY_UNUSED hetra_status outcome) {
  hetra_tensor_release(*(hetra_tensor **)tensor);
}

bool py_wait_tensor(hetra_tensor *tensor) {
  const hetra_view *view = hetra_tensor_view(tensor);
  hetra_stream *current;
  bool idle;
  if (!py_check(hetra_current_stream(view->device, &current)) || !py_wait_stream(current) ||
      !py_check(hetra_view_query(view, &idle))) {
    return false;
  }
  if (idle) return true;
  hetra_tensor_retain(tensor);
  return py_wait_task((hetra_task){await_tensor, release_tensor}, &tensor, sizeof(hetra_tensor *));
}

// It counts slices, which leave out time for which the process is suspended.
static hetra_status wait_future(hetra_future *future, double timeout) {
  double left = timeout;
  do {
    double slice = left < SLICE_SECONDS ? left : SLICE_SECONDS;
    hetra_status status = hetra_future_synchronize(future, slice, NULL);
    if (status != HETRA_ERROR_TIMEOUT) return status;
    bool done;  // the timeout may be the future's own failure
    HETRA_TRY(hetra_future_query(future, &done));
    if (done) return hetra_future_synchronize(future, 0, NULL);
    left -= slice;
    if (left <= 0) {
      return hetra_fail(HETRA_ERROR_TIMEOUT, "the future is still unfinished after %g s", timeout);
    }
  } while (!py_interrupt(NULL));
  return interrupted();
}

bool py_wait_future(hetra_future *future, double timeout_seconds) {
  return PY_UNLOCKED(wait_future(future, timeout_seconds));
}
