// Structs that begin with their own size, which may be that of an older or a newer header.
// A new field starts at or after the old sizeof, since a caller need not have zeroed the padding.
#ifndef HETRA_BASE_UTIL_SIZED_H
#define HETRA_BASE_UTIL_SIZED_H

#include "base/common.h"

// Each macro takes the struct's type and the field that was `last` in its first release. It refuses
// a caller's struct that ends before that field.

// Copies the caller's struct into ours, zeroing the fields that it lacks. A field that we lack is
// refused unless it is zero, so no setting is silently dropped.
#define HETRA_SIZED_READ(type, last, theirs, ours) \
  hetra_sized_read(#type, theirs, HETRA_SIZE_THROUGH(type, last), ours, sizeof(type))

// Like HETRA_SIZED_READ, but drops the fields that we lack: a module's newer slots are optional.
#define HETRA_SIZED_READ_KNOWN(type, last, theirs, ours) \
  hetra_sized_read_known(#type, theirs, HETRA_SIZE_THROUGH(type, last), ours, sizeof(type))

// Fills the caller's struct from ours, zeroing the fields that we lack.
#define HETRA_SIZED_WRITE(type, last, ours, theirs) \
  hetra_sized_write(#type, ours, sizeof(type), HETRA_SIZE_THROUGH(type, last), theirs)

#define HETRA_SIZE_THROUGH(type, field) \
  (offsetof(type, field) + sizeof(__typeof__(((type *)0)->field)))

HETRA_MUST_CHECK hetra_status hetra_sized_read_any(const char *name, const void *theirs,
                                                   size_t oldest, void *ours, size_t size);

// A struct of the current size is copied inline, since a one-token collective would notice a call.
static inline HETRA_MUST_CHECK hetra_status hetra_sized_read(const char *name, const void *theirs,
                                                             size_t oldest, void *ours,
                                                             size_t size) {
  if (HETRA_UNLIKELY(!theirs || memcmp(theirs, &size, sizeof size) != 0)) {
    return hetra_sized_read_any(name, theirs, oldest, ours, size);
  }
  memcpy(ours, theirs, size);
  return HETRA_OK;
}

HETRA_MUST_CHECK hetra_status hetra_sized_read_known(const char *name, const void *theirs,
                                                     size_t oldest, void *ours, size_t size);

HETRA_MUST_CHECK hetra_status hetra_sized_write(const char *name, const void *ours, size_t size,
                                                size_t oldest, void *theirs);

#endif
