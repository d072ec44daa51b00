// A little of everything that a GPU's back end does, for something to fail in the middle of.
#ifndef HETRA_TESTS_MODULES_WORKLOAD_H
#define HETRA_TESTS_MODULES_WORKLOAD_H

#include "check/work.h"

// Stops at its first failure, and releases all that it made. With no failure, its output must be
// right. `expect_clear` is shown the result, and that of each wait on the way out.
hetra_status run_workload(hetra_device device, void (*expect_clear)(hetra_status));

// Gives the driver back whatever the device's allocators hold.
void empty_caches(hetra_device device);

// Some things happen on another thread, soon after their cause.
#define eventually(condition, ...) \
  for (int tries_ = 0; !(condition); tries_++, pause_briefly()) expect(tries_ < 500, __VA_ARGS__)

#endif
