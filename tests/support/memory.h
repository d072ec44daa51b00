// Shorthand for the allocator, and a back end whose streams move only when a test says so.
#ifndef HETRA_TESTS_MEMORY_H
#define HETRA_TESTS_MEMORY_H

#include "support/mock_backend.h"
#include "support/test.h"

#define KIB INT64_C(1024)
#define MIB (KIB * KIB)

hetra_allocator *allocator_of(hetra_device device);
hetra_allocation allocation_of(hetra_allocator *allocator, int64_t size, hetra_stream *stream);
int64_t statistic(hetra_allocator *allocator, const char *key);

// Distinct for distinct memory, on the CPU and on a paced back end.
uintptr_t place_of(hetra_allocation allocation);

#define assert_statistic(allocator, key, expected)                                       \
  assert_that(statistic(allocator, key) == (expected), "%s is %" PRId64 ", not %s", key, \
              statistic(allocator, key), #expected)

// A stream is two counts: of the work that was queued, and of what has finished.
typedef struct paced_stream {
  _Atomic int64_t queued, finished;
} paced_stream;

#define PACED_MEMORY (1024 * MIB)

extern struct paced_state {
  int64_t capacity;             // that the driver will give; at first PACED_MEMORY
  _Atomic int64_t held;         // bytes that it has given
  paced_stream default_stream;  // of every device
  paced_stream *newest_stream;
} paced;

// Touching its memory faults, unless it is host accessible.
hetra_backend paced_table(bool has_events, bool host_accessible);

#endif
