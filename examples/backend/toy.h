// The toy back end: two imaginary devices, whose memory the host cannot read.
// backend.c has the table; each function below is the slot of the same name.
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

// ---- kernel.c

hetra_status toy_kernel_launch(void *stream, const hetra_kernel *kernel);

#endif
