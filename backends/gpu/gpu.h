// Hetra's streams and events over a driver's queues and fences, for the OpenCL and CUDA back ends.
// Each compiles this folder into its module and defines the functions of driver.h.
//
// Device work goes straight to the queue. A host task is a fence and a wait-value there, and a job
// for the stream's worker, which waits for the fence, runs the task and signals the value. So a
// task may block, and the engine's own kernels on the queue are ordered with it.
//
// A failure skips later tasks, and device work that is submitted once it is known. Device work that
// is in the queue by then still runs. While a queue is capturing, tasks and pageable copies are
// refused, and so is waiting for it.
#ifndef HETRA_GPU_GPU_H
#define HETRA_GPU_GPU_H

#include "driver.h"

// Makes a table's stream, which owns the queue even if this fails.
hetra_status gpu_stream_create(int32_t device, driver_queue *queue, void **stream);
driver_queue *gpu_stream_queue(void *stream);

// Calls release(owner, object) now, or else as soon as no wait-value is pending.
typedef void (*gpu_release)(void *owner, void *object);
void gpu_release_when_safe(gpu_release release, void *owner, void *object);
// Waits until the releases so far have happened, or the time is up.
void gpu_await_releases(int seconds);

// The back-end table's slots.
hetra_status gpu_device_synchronize(int32_t device);
hetra_status gpu_device_utilization(int32_t device, int32_t *percent);  // blocks for 100 ms
hetra_status gpu_copy(void *handle, hetra_copy_kind kind, void *to, int64_t to_offset, void *from,
                      int64_t from_offset, int64_t size);
void gpu_stream_destroy(void *handle);
hetra_status gpu_stream_submit(void *handle, hetra_task task, void *argument, size_t size);
hetra_status gpu_stream_query(void *handle, bool *idle);
hetra_status gpu_stream_synchronize(void *stream);
hetra_status gpu_stream_reset(void *handle);
hetra_status gpu_event_create(int32_t device, uint32_t flags, void **event);
void gpu_event_destroy(void *event);
hetra_status gpu_event_record(void *handle, void *on);
hetra_status gpu_event_query(void *event, bool *done);
hetra_status gpu_event_synchronize(void *event);
hetra_status gpu_stream_wait_event(void *handle, void *event);
hetra_status gpu_event_elapsed(void *start, void *end, double *milliseconds);
hetra_status gpu_kernel_launch(void *handle, const hetra_kernel *kernel);

#endif
