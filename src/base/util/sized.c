#include "base/util/sized.h"

// No struct will grow this far: a larger size is an uninitialised field.
#define LARGEST_STRUCT 4096

static hetra_status size_of(const char *name, const void *theirs, size_t oldest, size_t *size) {
  if (!theirs) return HETRA_INVALID("the %s is NULL", name);
  memcpy(size, theirs, sizeof *size);
  if (*size >= oldest && *size <= LARGEST_STRUCT) return HETRA_OK;
  return HETRA_INVALID("%s.struct_size is %zu; set it to sizeof(%s)", name, *size, name);
}

static void copy_in(const void *theirs, size_t given, void *ours, size_t size) {
  if (given < size) memset(ours, 0, size);
  memcpy(ours, theirs, given < size ? given : size);
}

hetra_status hetra_sized_read_any(const char *name, const void *theirs, size_t oldest, void *ours,
                                  size_t size) {
  size_t given;
  HETRA_TRY(size_of(name, theirs, oldest, &given));
  for (size_t i = size; i < given; i++) {
    if (((const char *)theirs)[i] == 0) continue;
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                      "%s sets a field at byte %zu, which this older library does not know", name,
                      i);
  }
  copy_in(theirs, given, ours, size);
  return HETRA_OK;
}

hetra_status hetra_sized_read_known(const char *name, const void *theirs, size_t oldest, void *ours,
                                    size_t size) {
  size_t given;
  HETRA_TRY(size_of(name, theirs, oldest, &given));
  copy_in(theirs, given, ours, size);
  return HETRA_OK;
}

hetra_status hetra_sized_write(const char *name, const void *ours, size_t size, size_t oldest,
                               void *theirs) {
  size_t given;
  HETRA_TRY(size_of(name, theirs, oldest, &given));
  memset(theirs, 0, given);
  memcpy(theirs, ours, given < size ? given : size);
  memcpy(theirs, &given, sizeof given);
  return HETRA_OK;
}
