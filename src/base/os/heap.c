#include "base/os/heap.h"

#include <stdlib.h>

#include "base/os/error.h"

static void *exhausted(size_t size) {
  hetra_shortage_note();
  hetra_set_message("out of host memory for %zu bytes of bookkeeping", size);
  return NULL;
}

void *hetra_heap_allocate(size_t size, size_t alignment) {
  assert(alignment && !(alignment & (alignment - 1)));
  void *memory = alignment <= alignof(max_align_t)
                     ? malloc(size)
                     : aligned_alloc(alignment, (size + alignment - 1) & ~(alignment - 1));
  return memory ? memset(memory, 0, size) : exhausted(size);
}

void hetra_heap_free(void *memory) { free(memory); }

hetra_status hetra_heap_reserve(void *items, int64_t *capacity, int64_t count, size_t item_size) {
  if (count <= *capacity) return HETRA_OK;
  int64_t wanted = hetra_max(count, hetra_max(4, *capacity * 2));
  void *memory;
  memcpy(&memory, items, sizeof memory);
  memory = reallocarray(memory, (size_t)wanted, item_size);
  if (!memory) {
    exhausted((size_t)wanted * item_size);
    return HETRA_ERROR_OUT_OF_MEMORY;
  }
  memcpy(items, &memory, sizeof memory);
  *capacity = wanted;
  return HETRA_OK;
}
