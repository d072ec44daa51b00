// Tensors inside the core.
#ifndef HETRA_TENSOR_TENSOR_H
#define HETRA_TENSOR_TENSOR_H

#include "hetra/tensor.h"
#include "memory/storage.h"

// Relaxed: a reader who must see the write has been ordered after it by other means.
static inline void hetra_storage_bump_version(hetra_storage *storage) {
  atomic_fetch_add_explicit(&storage->version, 1, memory_order_relaxed);
}

// hetra_view_stamp. Relaxed, as the version is: a consumer's writes are ordered by other means too.
static inline uint64_t hetra_storage_stamp(const hetra_storage *storage) {
  uint64_t exports = atomic_load_explicit(&storage->exports_ended, memory_order_relaxed);
  if (storage->is_shared ||
      exports != atomic_load_explicit(&storage->exports_begun, memory_order_relaxed)) {
    return 0;
  }
  return 1 + exports + atomic_load_explicit(&storage->version, memory_order_relaxed);
}

// Whether two checked views are the same elements of the same memory, in the same arrangement.
bool hetra_view_is_identical(const hetra_view *a, const hetra_view *b);

// hetra_tensor_wrap, whose messages call the view `name`.
HETRA_MUST_CHECK hetra_status hetra_tensor_wrap_named(const char *name, const hetra_view *view,
                                                      uint32_t flags, void (*deleter)(void *),
                                                      void *context, hetra_tensor **tensor);

#endif
