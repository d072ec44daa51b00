// Leak checks: what a process holds, and what processes have left behind them.
#ifndef HETRA_TESTS_LEAK_CHECK_H
#define HETRA_TESTS_LEAK_CHECK_H

#include <stdint.h>

typedef struct resource_usage {
  int64_t descriptors, threads;
  // The rest are 0 under a sanitizer or an emulator, whose own they would be.
  int64_t mappings;
  int64_t heap;                           // bytes that malloc has given out
  int64_t private_memory, shared_memory;  // resident bytes
} resource_usage;

resource_usage measure_usage(void);

// Fails if a figure has risen by more than its allowance. Returns the rises.
resource_usage assert_no_leak(resource_usage before, resource_usage allowance);

// Gives this process and its children an empty /dev/shm and /tmp, and makes it the parent of their
// orphans. Where the system refuses a folder, it says so and leaves that one unwatched.
void watch_for_leftovers(void);

// Fails if there is a file in either folder, or a child process, dead or alive.
void assert_nothing_is_left(void);

#endif
