// The input guard: what an operation does before and after its kernel.
//
//   HETRA_SCOPED_INPUT_GUARD(guard);
//   hetra_argument arguments[] = {{"x", &x, HETRA_ARGUMENT_DENSE},
//                                 {"y", &y, HETRA_ARGUMENT_DENSE | HETRA_ARGUMENT_OUTPUT}};
//   HETRA_TRY(hetra_input_guard_enter(&guard, 2, arguments, stream));
//   HETRA_TRY(queue_kernel(x, y, guard.stream));
//   return hetra_input_guard_commit(&guard);
#ifndef HETRA_INPUT_GUARD_H
#define HETRA_INPUT_GUARD_H

#include "hetra/function.h"
#include "hetra/guard.h"

HETRA_BEGIN_DECLARATIONS

enum {
  HETRA_ARGUMENT_DENSE = 1 << 0,   // the kernel needs it contiguous
  HETRA_ARGUMENT_OUTPUT = 1 << 1,  // the kernel writes it, and may read it too
};

typedef struct hetra_argument {
  const char *name;         // for messages
  const hetra_view **view;  // the address of the operation's pointer, which may itself be NULL
  uint32_t flags;
} hetra_argument;

// Zero it before its first use. It nests with the guards of hetra/guard.h.
typedef struct hetra_input_guard {
  hetra_stream *stream;  // on which to queue the kernel; the other fields are private
  hetra_stream_guard current;
  const hetra_view *outputs[HETRA_MAX_ARGUMENTS];
  hetra_tensor *copies[HETRA_MAX_ARGUMENTS];
} hetra_input_guard;

// Checks the views as Hetra's own operations do, makes their device and the stream current, and
// keeps their tensors' memory for that stream. Each pointer to a view that must be dense and is not
// is pointed at a dense copy, valid until the guard is left. On failure nothing has changed.
//
// CPU views may accompany those of one other device; copying one of those blocks. Any other mix of
// devices is refused.
HETRA_CALL hetra_status hetra_input_guard_enter(hetra_input_guard *guard, int32_t count,
                                                const hetra_argument *arguments,
                                                hetra_stream *stream);

// Queues the copying back of outputs, whose original views must still exist, bumps their versions,
// and leaves the guard, even if it fails.
HETRA_CALL hetra_status hetra_input_guard_commit(hetra_input_guard *guard);

// Restores the device and stream, and copies nothing back. Does nothing unless it is entered.
HETRA_API void hetra_input_guard_leave(hetra_input_guard *guard);

#define HETRA_SCOPED_INPUT_GUARD(name) \
  hetra_input_guard name               \
      __attribute__((cleanup(hetra_input_guard_leave))) = {NULL, {{0}, NULL, 0}, {NULL}, {NULL}}

HETRA_END_DECLARATIONS

#endif
