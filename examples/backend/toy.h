// The toy back end: two imaginary devices, whose streams are threads and whose memory the host
// cannot read. backend.c has the table; each function below is the slot of the same name.
#ifndef TOY_H
#define TOY_H

#include <hetra/backend.h>

#define TOY_DEVICES 2
#define TOY_CAPACITY ((int64_t)1 << 30)  // bytes on each

// ---- memory.c

hetra_status toy_allocate(int32_t device, int64_t size, void **buffer);
void toy_free(int32_t device, void *buffer, int64_t size);
hetra_status toy_device_free_memory(int32_t device, int64_t *bytes);
hetra_status toy_copy(void *stream, hetra_copy_kind kind, void *to, int64_t to_offset, void *from,
                      int64_t from_offset, int64_t size);

// What the device itself sees of a buffer.
char *toy_bytes(void *buffer);

// ---- stream.c

hetra_status toy_device_start(int32_t device, void **default_stream);
hetra_status toy_device_synchronize(int32_t device);
hetra_status toy_stream_create(int32_t device, int32_t priority, void **stream);
void toy_stream_destroy(void *handle);
hetra_status toy_stream_submit(void *handle, hetra_task task, void *argument, size_t size);
hetra_status toy_stream_query(void *handle, bool *idle);
hetra_status toy_stream_synchronize(void *handle);
hetra_status toy_stream_reset(void *handle);

// A failure on its way to another thread.
typedef struct toy_outcome {
  hetra_status status;
  char message[512];
} toy_outcome;

// One takes this thread's message, and the other gives it to this thread.
toy_outcome toy_outcome_of(hetra_status status);
hetra_status toy_raise(const toy_outcome *outcome);

// ---- event.c

hetra_status toy_event_create(int32_t device, uint32_t flags, void **event);
void toy_event_destroy(void *handle);
hetra_status toy_event_record(void *handle, void *stream);
hetra_status toy_event_query(void *handle, bool *done);
hetra_status toy_event_synchronize(void *handle);
hetra_status toy_stream_wait_event(void *stream, void *handle);
hetra_status toy_event_elapsed(void *start, void *end, double *milliseconds);

// ---- kernel.c

hetra_status toy_kernel_launch(void *stream, const hetra_kernel *kernel);

#endif
