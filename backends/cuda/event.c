// Events. Each has one of backends/gpu, `local`, and an interprocess one also has the driver's.
//
// `shared` knows every process's records. `local` carries the failure, if any, of this process's
// newest record.
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/stream.h"
#include "internal.h"

typedef struct cuda_event {
  void *local;
  atomic_bool is_recorded;  // storing it publishes the local record
  CUcontext context;
  CUevent shared;  // NULL unless it is an interprocess event
} cuda_event;

// Takes over `shared`, in the device's scope.
static hetra_status create(int32_t index, uint32_t flags, CUevent shared, void **event) {
  cuda_event *created = malloc(sizeof *created);
  void *local = NULL;
  hetra_status status =
      created ? gpu_event_create(index, flags, &local) : cuda_no_host_memory("an event");
  if (!created || status != HETRA_OK) {
    if (shared) cuEventDestroy(shared);
    free(created);
    return status;
  }
  *created = (cuda_event){local, false, cuda_devices[index].context, shared};
  *event = created;
  return HETRA_OK;
}

hetra_status cuda_event_create(int32_t index, uint32_t flags, void **event) {
  if (!(flags & HETRA_EVENT_INTERPROCESS)) return create(index, flags, NULL, event);
  CUDA_SCOPE(cuda_devices[index].context);
  CUevent shared;
  unsigned blocking = flags & HETRA_EVENT_BLOCKING ? CU_EVENT_BLOCKING_SYNC : 0;
  HETRA_TRY(
      CUDA(cuEventCreate, &shared, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING | blocking));
  return create(index, flags, shared, event);
}

void cuda_event_destroy(void *handle) {
  cuda_event *event = handle;
  if (event->shared) {
    CUDA_SCOPE(event->context);
    cuEventDestroy(event->shared);
  }
  gpu_event_destroy(event->local);
  free(event);
}

static hetra_status queue_shared(const cuda_event *event, void *stream, bool records) {
  if (!event->shared) return HETRA_OK;
  HETRA_TRY(gpu_refuse_capture(stream, "an interprocess event"));
  driver_queue *queue = gpu_stream_queue(stream);
  QUEUE_SCOPE(queue);
  return records ? CUDA(cuEventRecord, event->shared, queue->handle)
                 : CUDA(cuStreamWaitEvent, queue->handle, event->shared, CU_EVENT_WAIT_DEFAULT);
}

hetra_status cuda_event_record(void *handle, void *stream) {
  cuda_event *event = handle;
  HETRA_TRY(queue_shared(event, stream, true));
  HETRA_TRY(gpu_event_record(event->local, stream));
  event->is_recorded = true;
  return HETRA_OK;
}

hetra_status cuda_stream_wait_event(void *stream, void *handle) {
  cuda_event *event = handle;
  HETRA_TRY(queue_shared(event, stream, false));
  return event->is_recorded ? gpu_stream_wait_event(stream, event->local) : HETRA_OK;
}

hetra_status cuda_event_query(void *handle, bool *done) {
  cuda_event *event = handle;
  if (event->shared) {
    CUDA_SCOPE(event->context);
    HETRA_TRY(cuda_progress("cuEventQuery", cuEventQuery(event->shared), done));
    if (!*done || !event->is_recorded) return HETRA_OK;
  }
  return gpu_event_query(event->local, done);
}

hetra_status cuda_event_synchronize(void *handle) {
  cuda_event *event = handle;
  if (event->shared) {
    CUDA_SCOPE(event->context);
    HETRA_TRY(CUDA(cuEventSynchronize, event->shared));
  }
  return event->is_recorded ? gpu_event_synchronize(event->local) : HETRA_OK;
}

hetra_status cuda_event_elapsed(void *start, void *end, double *milliseconds) {
  return gpu_event_elapsed(((cuda_event *)start)->local, ((cuda_event *)end)->local, milliseconds);
}

static_assert(sizeof(CUipcEventHandle) <= HETRA_BACKEND_EVENT_HANDLE, "the driver's handle fits");

hetra_status cuda_event_export(void *event, void *handle) {
  const cuda_event *ours = event;
  CUDA_SCOPE(ours->context);
  CUipcEventHandle exported;
  HETRA_TRY(CUDA(cuIpcGetEventHandle, &exported, ours->shared));
  memcpy(handle, &exported, sizeof exported);
  return HETRA_OK;
}

hetra_status cuda_event_import(int32_t index, const void *handle, void **event) {
  CUDA_SCOPE(cuda_devices[index].context);
  CUipcEventHandle exported;
  CUevent shared;
  memcpy(&exported, handle, sizeof exported);
  hetra_status status = CUDA(cuIpcOpenEventHandle, &shared, exported);
  if (status == HETRA_OK) return create(index, 0, shared, event);
  return hetra_fail(status, "%s; the exporter must be another process that still holds the event",
                    hetra_error_message());
}
