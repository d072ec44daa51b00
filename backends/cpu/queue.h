// The stream worker: an unbounded queue of tasks, and a thread that starts with the first. It is
// the CPU's asynchronous stream, and through hetra_host_streams() it serves every other back end.
//
// A forked child finds each queue empty, and failed if it had work left, which stays the parent's.
#ifndef HETRA_CPU_QUEUE_H
#define HETRA_CPU_QUEUE_H

#include "base/common.h"
#include "hetra/stream.h"

typedef struct hetra_queue hetra_queue;

// `device` is a CPU's index, or another back end's number as hetra_host_streams() defines it.
HETRA_MUST_CHECK hetra_status hetra_queue_create(int32_t device, bool urgent, hetra_queue **queue);

// Adds an owner, who must destroy it too. False if `address` is not a live queue of the device.
bool hetra_queue_share(int32_t device, const void *address);

// Does not wait for queued tasks, which still run.
void hetra_queue_destroy(hetra_queue *queue);

// As the back-end table describes them, except that a task's `run` may be NULL.
HETRA_MUST_CHECK hetra_status hetra_queue_submit(hetra_queue *queue, hetra_task task,
                                                 void *argument, size_t size);
// For a task that only waits, which is not utilisation.
HETRA_MUST_CHECK hetra_status hetra_queue_submit_wait(hetra_queue *queue, hetra_task task,
                                                      void *argument, size_t size);
HETRA_MUST_CHECK hetra_status hetra_queue_query(hetra_queue *queue, bool *idle);
HETRA_MUST_CHECK hetra_status hetra_queue_synchronize(hetra_queue *queue);
HETRA_MUST_CHECK hetra_status hetra_queue_reset(hetra_queue *queue);

// Waits for every queue of the device, destroyed ones with work left included.
HETRA_MUST_CHECK hetra_status hetra_queue_synchronize_all(int32_t device);

#endif
