// Calls of the user's own functions, written down so that an identity cache or a checkpoint can
// keep them.
#ifndef HETRA_FUNCTION_H
#define HETRA_FUNCTION_H

#include "hetra/tensor.h"

HETRA_BEGIN_DECLARATIONS

// The most views or tensors in one list of arguments.
#define HETRA_MAX_ARGUMENTS 16

// Queues its work on the thread's current streams, and gives a reference to each output. They begin
// as NULL and may stay so. To fail, return hetra_fail(...): outputs already set are then released.
typedef hetra_status (*hetra_function)(const hetra_view *const *inputs, const void *options,
                                       hetra_tensor **outputs);

typedef struct hetra_invocation {
  size_t struct_size;
  hetra_function function;
  const hetra_view *const *inputs;  // any of them may be NULL
  int32_t input_count;
  int32_t output_count;
  const void *options;  // whatever else it depends on; copied and compared as bytes
  size_t options_size;
} hetra_invocation;

HETRA_END_DECLARATIONS

#endif
