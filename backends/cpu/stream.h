// The CPU's streams: a queue, or the inline stream, which runs work in the calling thread.
#ifndef HETRA_CPU_STREAM_H
#define HETRA_CPU_STREAM_H

#include "cpu/completion.h"
#include "hetra/stream.h"

typedef struct hetra_cpu_stream {
  int32_t device;
  struct hetra_queue *queue;  // NULL for the inline stream
} hetra_cpu_stream;

// The back-end table's slots.
hetra_status hetra_cpu_device_start(int32_t device, void **default_stream);
hetra_status hetra_cpu_stream_create(int32_t device, int32_t priority, void **stream);
void hetra_cpu_stream_destroy(void *handle);
hetra_status hetra_cpu_stream_submit(void *handle, hetra_task task, void *argument, size_t size);
hetra_status hetra_cpu_stream_query(void *handle, bool *idle);
hetra_status hetra_cpu_stream_synchronize(void *handle);
hetra_status hetra_cpu_stream_reset(void *handle);
hetra_status hetra_cpu_stream_wrap(int32_t device, void *native, void **stream);
void *hetra_cpu_stream_native(void *handle);

// Replaces *completion, which may be NULL, with one that finishes with the work queued so far.
HETRA_MUST_CHECK hetra_status hetra_cpu_stream_record(hetra_cpu_stream *stream,
                                                      hetra_completion **completion);

// Begins a version of the event that finishes with the work queued so far.
HETRA_MUST_CHECK hetra_status hetra_cpu_stream_record_shared(hetra_cpu_stream *stream,
                                                             hetra_shared_event *event);

// Later work on an asynchronous stream waits for the completion.
HETRA_MUST_CHECK hetra_status hetra_cpu_stream_wait(hetra_cpu_stream *stream,
                                                    hetra_completion *completion);

#endif
