// The linker sends the calls that the library and the tests make to malloc, its relatives and mmap
// through here.
#ifndef HETRA_TESTS_ALLOCATIONS_H
#define HETRA_TESTS_ALLOCATIONS_H

#include <stdbool.h>
#include <stdint.h>

// By all threads of this process so far.
int64_t allocation_count(void);

// Lets this thread make `successes` more allocations and fails the one after.
void fail_allocation_after(int64_t successes);

// Cancels that. Returns whether the failure had happened.
bool allocation_did_fail(void);

#endif
