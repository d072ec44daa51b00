// Structs that begin with their own size, which may be that of an older or a newer header.
// A new field starts at or after the old sizeof, since a caller need not have zeroed the padding.
#ifndef HETRA_BASE_UTIL_SIZED_H
#define HETRA_BASE_UTIL_SIZED_H

#include "base/common.h"

// The size of `type` when `field` was its last: the smallest that a caller can ever have had.
#define HETRA_SIZE_THROUGH(type, field) \
  (offsetof(type, field) + sizeof(__typeof__(((type *)0)->field)))

HETRA_MUST_CHECK hetra_status hetra_sized_read_any(const char *name, const void *theirs,
                                                   size_t oldest, void *ours, size_t size);

// Copies the caller's struct into ours, zeroing the fields that it lacks. A field that we lack is
// refused unless it is zero, so no setting is silently dropped.
static inline HETRA_MUST_CHECK hetra_status hetra_sized_read(const char *name, const void *theirs,
                                                             size_t oldest, void *ours,
                                                             size_t size) {
  if (HETRA_UNLIKELY(!theirs || memcmp(theirs, &size, sizeof size) != 0)) {
    return hetra_sized_read_any(name, theirs, oldest, ours, size);
  }
  memcpy(ours, theirs, size);
  return HETRA_OK;
}

// The same, but drops the fields that we lack.
HETRA_MUST_CHECK hetra_status hetra_sized_read_known(const char *name, const void *theirs,
                                                     size_t oldest, void *ours, size_t size);

// Fills the caller's struct from ours, zeroing the fields that we lack.
HETRA_MUST_CHECK hetra_status hetra_sized_write(const char *name, const void *ours, size_t size,
                                                size_t oldest, void *theirs);

#endif
