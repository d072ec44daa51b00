// A working back end with two devices, asynchronous streams and no kernels. Its buffers are handles
// to memory that only its own copies reach, and only from a stream of the same device.
#ifndef HETRA_TESTS_REMOTE_BACKEND_H
#define HETRA_TESTS_REMOTE_BACKEND_H

#include <stdatomic.h>

#include "hetra/backend.h"

extern struct remote_state { _Atomic int64_t copies, kernels, host_tasks, bytes_written; } remote;

hetra_backend remote_table(void);

// Adds a copy kernel, which cannot cast.
void remote_add_copy_kernel(hetra_backend *table);

// A buffer around the test's own memory. Free it with free().
void *remote_buffer(hetra_device device, void *memory, size_t size);

#endif
