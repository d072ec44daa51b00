// Events. Each record makes a completion, to which later waits bind.
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "simulator.h"

// What the processes that have an interprocess event share.
typedef struct counters {
  _Atomic uint64_t recorded, reached;
} counters;

typedef struct page {
  int references, descriptor;
  counters *counters;
} page;

typedef struct completion {
  int references;
  bool is_reached;
  double milliseconds;
  page *page;  // if it is an interprocess event's, with its number there
  uint64_t number;
} completion;

struct CUevent_st {
  CUcontext context;
  unsigned flags;
  completion *newest;
  page *page;
  captured_point captured;
};

static void page_release(page *held) {
  if (!held || --held->references) return;
  munmap(held->counters, sizeof(counters));
  close(held->descriptor);
  free(held);
}

static completion *completion_create(page *shared, uint64_t number) {
  completion *made = zeroed(sizeof *made);
  *made = (completion){.references = 1, .page = shared, .number = number};
  if (shared) shared->references++;
  return made;
}

static void completion_release(completion *held) {
  if (!held || --held->references) return;
  page_release(held->page);
  free(held);
}

static bool is_reached(const void *argument) {
  const completion *point = argument;
  return !point ||
         (point->page ? point->page->counters->reached >= point->number : point->is_reached);
}

// A reference to the completion of the newest record by any process, or NULL if there has been
// none.
static completion *newest_completion(CUevent event) {
  if (event->page) return completion_create(event->page, event->page->counters->recorded);
  if (event->newest) event->newest->references++;
  return event->newest;
}

// ---- In a stream

typedef struct completion_work {
  work base;
  completion *completion;
} completion_work;

static void reach_completion(work *self) {
  completion *point = ((completion_work *)self)->completion;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  point->milliseconds = 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
  point->is_reached = true;
  if (point->page && !is_reached(point)) point->page->counters->reached = point->number;
  completion_release(point);
}

static bool wait_is_over(work *self) { return is_reached(((completion_work *)self)->completion); }
static void end_wait(work *self) { completion_release(((completion_work *)self)->completion); }

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  CALL(CONTEXT);
  TRY(stream_resolve(&hStream));
  if (hEvent->context != hStream->context) {
    return misuse(CUDA_ERROR_INVALID_HANDLE, "the event and the stream are of different contexts");
  }
  if (hEvent->page) TRY(capture_refuse_stream(hStream, "given an interprocess event"));
  completion_release(hEvent->newest);
  hEvent->newest = NULL;
  hEvent->captured = capture_point(hStream);
  if (hStream->capture) return CUDA_SUCCESS;
  hEvent->newest =
      completion_create(hEvent->page, hEvent->page ? ++hEvent->page->counters->recorded : 0);
  hEvent->newest->references++;
  completion_work record = {{.size = sizeof record, .retire = reach_completion}, hEvent->newest};
  return stream_add(hStream, &record.base);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
  CALL(CONTEXT);
  TRY(stream_resolve(&hStream));
  if (Flags) return misuse(CUDA_ERROR_NOT_SUPPORTED, "external waits are not simulated");
  if (hStream->capture || hEvent->captured.capture) return capture_wait(hStream, &hEvent->captured);
  if (settings.drop_event_waits) return CUDA_SUCCESS;
  completion_work wait = {{.size = sizeof wait, .is_ready = wait_is_over, .retire = end_wait},
                          newest_completion(hEvent)};
  return stream_add(hStream, &wait.base);
}

// ---- On the host

CUresult cuEventQuery(CUevent hEvent) {
  CALL(CONTEXT | UNSAFE);
  TRY(capture_refuse_point(&hEvent->captured));
  scheduler_nudge();
  TRY(hEvent->context->fault);
  completion *point = newest_completion(hEvent);
  bool done = is_reached(point);
  completion_release(point);
  return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent hEvent) {
  CALL(CONTEXT | UNSAFE);
  TRY(capture_refuse_point(&hEvent->captured));
  completion *point = newest_completion(hEvent);
  CUresult result = scheduler_run_until(hEvent->context, is_reached, point);
  completion_release(point);
  return result;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
  CALL(CONTEXT | UNSAFE);
  if (!hStart->newest || !hEnd->newest || (hStart->flags | hEnd->flags) & CU_EVENT_DISABLE_TIMING) {
    return misuse(CUDA_ERROR_INVALID_HANDLE, "timing needs two recorded timing events");
  }
  if (!is_reached(hStart->newest) || !is_reached(hEnd->newest)) return CUDA_ERROR_NOT_READY;
  *pMilliseconds = (float)(hEnd->newest->milliseconds - hStart->newest->milliseconds);
  return CUDA_SUCCESS;
}

// ---- Making and sharing

static CUevent event_create(unsigned flags, counters *shared, int descriptor) {
  CUevent event = zeroed(sizeof *event);
  *event = (struct CUevent_st){current_context(), flags};
  if (shared) *(event->page = zeroed(sizeof(page))) = (page){1, descriptor, shared};
  live[SIMULATED_EVENTS]++;
  return event;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
  CALL(CONTEXT);
  int descriptor = -1;
  counters *shared = NULL;
  if (Flags & CU_EVENT_INTERPROCESS) {
    if (!(Flags & CU_EVENT_DISABLE_TIMING)) {
      return misuse(CUDA_ERROR_INVALID_VALUE, "an interprocess event cannot keep time");
    }
    shared = shared_create(sizeof *shared, &descriptor);
    if (!shared) return CUDA_ERROR_OUT_OF_MEMORY;
  }
  *phEvent = event_create(Flags, shared, descriptor);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  CALL(CONTEXT | RELEASES);
  completion_release(hEvent->newest);
  page_release(hEvent->page);
  free(hEvent);
  live[SIMULATED_EVENTS]--;
  return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *pHandle, CUevent event) {
  CALL(CONTEXT);
  if (!event->page) return misuse(CUDA_ERROR_INVALID_HANDLE, "the event is not interprocess");
  shared_name name = shared_name_of(event->page->descriptor);
  memcpy(memset(pHandle, 0, sizeof *pHandle), &name, sizeof name);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *phEvent, CUipcEventHandle handle) {
  CALL(CONTEXT);
  shared_name name;
  memcpy(&name, &handle, sizeof name);
  if (name.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  int descriptor;
  counters *shared = shared_open(name, sizeof *shared, &descriptor);
  if (!shared) return CUDA_ERROR_MAP_FAILED;
  *phEvent = event_create(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING, shared, descriptor);
  return CUDA_SUCCESS;
}
