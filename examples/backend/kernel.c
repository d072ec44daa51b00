// The toy's one kernel of its own. Hetra runs the others on the host, between copies.
#include <string.h>

#include "toy.h"

// By value, since the kernel and its views are gone by the time that the stream runs it.
typedef struct fill {
  hetra_view output;
  uint64_t bits;
} fill;

// Moves to the next index in row-major order, or returns false after the last.
static bool advance(const hetra_view *view, int64_t *index, int64_t *position) {
  for (int32_t dimension = view->rank - 1; dimension >= 0; dimension--) {
    *position += view->strides[dimension];
    if (++index[dimension] < view->shape[dimension]) return true;
    *position -= index[dimension] * view->strides[dimension];
    index[dimension] = 0;
  }
  return false;
}

static hetra_status run_fill(void *argument) {
  const fill *job = argument;
  char *first = toy_bytes(job->output.data) + job->output.offset;
  int64_t size = hetra_dtype_size(job->output.dtype), index[HETRA_MAX_RANK] = {0}, position = 0;
  do {
    memcpy(first + position * size, &job->bits, (size_t)size);
  } while (advance(&job->output, index, &position));
  return HETRA_OK;
}

// The table lists no other kind, so this is a fill.
hetra_status toy_kernel_launch(void *stream, const hetra_kernel *kernel) {
  fill job = {*kernel->generate.output, kernel->with.fill};
  return hetra_host_streams()->stream_submit(stream, (hetra_task){.run = run_fill}, &job,
                                             sizeof job);
}
