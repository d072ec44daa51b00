// Guards: set the thread's device or stream for a scope, and put the old one back.
//
//   HETRA_SCOPED_DEVICE_GUARD(guard);
//   HETRA_TRY(hetra_device_guard_enter(&guard, device));
//
// Guards nest, and are left in reverse order on the thread that entered them. Leaving a zeroed
// guard does nothing, so a guard is made optional by entering it under a condition.
#ifndef HETRA_GUARD_H
#define HETRA_GUARD_H

#include "hetra/stream.h"

HETRA_BEGIN_DECLARATIONS

// The fields of both are private.
typedef struct hetra_device_guard {
  uint64_t saved;
} hetra_device_guard;

typedef struct hetra_stream_guard {
  hetra_device_guard device;
  void *slot;
  uintptr_t saved;
} hetra_stream_guard;

// Neither entering nor leaving starts a device. Entering an entered guard changes the device again,
// and leaving still restores the first.
HETRA_CALL hetra_status hetra_device_guard_enter(hetra_device_guard *guard, hetra_device device);
HETRA_API void hetra_device_guard_leave(hetra_device_guard *guard);

// Makes the stream and its device current; NULL changes nothing. The guard borrows `stream`: keep a
// reference until it is left.
HETRA_CALL hetra_status hetra_stream_guard_enter(hetra_stream_guard *guard, hetra_stream *stream);
HETRA_API void hetra_stream_guard_leave(hetra_stream_guard *guard);

// Declare a zeroed guard that is left when its scope ends.
#define HETRA_SCOPED_DEVICE_GUARD(name) \
  hetra_device_guard name __attribute__((cleanup(hetra_device_guard_leave))) = {0}
#define HETRA_SCOPED_STREAM_GUARD(name) \
  hetra_stream_guard name __attribute__((cleanup(hetra_stream_guard_leave))) = {{0}, NULL, 0}

HETRA_END_DECLARATIONS

#endif
