// What a GPU's back end supplies to the code in this folder: a few thin calls into its driver.
//
// A queue is the driver's in-order stream, a fence is a point in one, and a wait-value is a point
// that the queue does not pass until the host signals it, as with cuStreamWaitValue32. Calls that
// add to one queue never overlap, but the others may come from any thread at any time.
//
// A driver may wait for the whole device, wait-values included, while it keeps every other call
// out. If so, these must not call it, since a stream's worker needs them between jobs: waiting for
// a job's fence, destroying any fence, and signalling a wait-value.
#ifndef HETRA_GPU_DRIVER_H
#define HETRA_GPU_DRIVER_H

#include <hetra/backend.h>

#include "kernels/plan.h"

typedef struct driver_queue driver_queue;
typedef struct driver_fence driver_fence;
typedef struct driver_wait_value driver_wait_value;

// ---- Queues

// Includes the queue's work so far that Hetra did not add. Does not block.
hetra_status driver_queue_query(driver_queue *queue, bool *idle);
// Does not wait, and leaves a wrapped handle alone.
void driver_queue_destroy(driver_queue *queue);
// Whether work is being recorded into a graph instead of run.
bool driver_queue_is_capturing(driver_queue *queue);

// As the table's slot, for host memory that driver_copies_directly accepts.
hetra_status driver_copy(driver_queue *queue, hetra_copy_kind kind, void *to, int64_t to_offset,
                         void *from, int64_t from_offset, int64_t size);
// Whether such a copy neither blocks nor touches the memory before the queue gets there.
bool driver_copies_directly(driver_queue *queue, const void *host, int64_t size);
// Memory that is never freed, and that every queue copies directly.
hetra_status driver_allocate_pinned(int64_t size, void **memory);

// `fault` is NULL unless the kernel can raise one. It is pinned, and by the time that the queue has
// passed the kernel it holds that fault, or else what it held before.
hetra_status driver_launch(driver_queue *queue, const hetra_kernel *kernel, hetra_gpu_fault *fault);

// ---- Fences

// A fence's flag: only a stream's worker will wait for the fence, perhaps for long.
#define DRIVER_FENCE_FOR_JOB (1U << 31)

// A new fence after the work so far, which is sure to start. `flags` are an event's, or
// DRIVER_FENCE_FOR_JOB.
hetra_status driver_fence_record(driver_queue *queue, uint32_t flags, driver_fence **fence);
// Does not wait, and leaves waits that are queued as they are.
void driver_fence_destroy(driver_fence *fence);
// Once a query or a wait finds the fence passed, the host sees what the work before it wrote.
hetra_status driver_fence_query(driver_fence *fence, bool *done);
hetra_status driver_fence_wait(driver_fence *fence);
hetra_status driver_fence_elapsed(driver_fence *start, driver_fence *end, double *milliseconds);
// Makes later work wait. Sets `queued` to false if only the host can wait for this fence.
hetra_status driver_queue_wait(driver_queue *queue, driver_fence *fence, bool *queued);

// ---- Wait-values

// Each is enqueued once and signalled once, in either order, even if the device has failed.
hetra_status driver_wait_value_create(driver_queue *queue, driver_wait_value **wait_value);
// Later work waits for this, the queue's newest wait-value. Other queues do not.
hetra_status driver_wait_value_enqueue(driver_queue *queue, driver_wait_value *wait_value);
// A queue's wait-values are signalled in their order.
void driver_wait_value_signal(driver_wait_value *wait_value);
// Drops a wait-value that will be neither enqueued nor signalled.
void driver_wait_value_discard(driver_wait_value *wait_value);

#endif
