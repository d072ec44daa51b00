#include "support/allocations.h"

#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>

// Relaxed, so that counting hides no race from ThreadSanitizer.
static _Atomic int64_t count;
static _Thread_local int64_t countdown;  // the allocation that takes it to zero fails

int64_t allocation_count(void) { return atomic_load_explicit(&count, memory_order_relaxed); }

void fail_allocation_after(int64_t successes) { countdown = successes + 1; }

bool allocation_did_fail(void) {
  bool failed = countdown == 0;
  countdown = 0;
  return failed;
}

static bool permitted(void) {
  atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
  if (countdown == 0 || --countdown > 0) return true;
  errno = ENOMEM;
  return false;
}

#define WRAP(result, name, parameters, arguments, failure) \
  result __real_##name parameters;                         \
  result __wrap_##name parameters;                         \
  result __wrap_##name parameters { return permitted() ? __real_##name arguments : failure; }

WRAP(void *, malloc, (size_t size), (size), NULL)
WRAP(void *, calloc, (size_t items, size_t size), (items, size), NULL)
WRAP(void *, realloc, (void *old, size_t size), (old, size), NULL)
WRAP(void *, reallocarray, (void *old, size_t items, size_t size), (old, items, size), NULL)
WRAP(void *, aligned_alloc, (size_t alignment, size_t size), (alignment, size), NULL)
WRAP(int, posix_memalign, (void **out, size_t alignment, size_t size), (out, alignment, size),
     ENOMEM)
WRAP(void *, mmap, (void *at, size_t size, int access, int flags, int file, off_t offset),
     (at, size, access, flags, file, offset), MAP_FAILED)
