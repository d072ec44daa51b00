#include "comm/group/buffers.h"

#include "base/os/heap.h"
#include "base/os/shared_memory.h"

typedef struct buffer {
  hetra_suballocation range;  // in whole grains
  void *segment;              // which it keeps mapped
  hetra_shared_heap *heap;
  char *data;
  uint32_t generation;  // of the process that allocated it
} buffer;

// Threads that race to store the group's copy of the pointer store the same.
static hetra_shared_heap *heap_of(hetra_group *group, int32_t rank) {
  hetra_shared_heap *heap = atomic_load(&group->heaps[rank]);
  if (HETRA_LIKELY(heap)) return heap;
  heap = hetra_shared_memory_heap(group->channel.segments[rank]);
  atomic_store(&group->heaps[rank], heap);
  return heap;
}

hetra_status hetra_buffer_address(hetra_group *group, int32_t rank, int64_t offset, int64_t bytes,
                                  char **address) {
  hetra_status status = hetra_shared_heap_address(heap_of(group, rank), offset, bytes, address);
  if (HETRA_LIKELY(status == HETRA_OK)) return status;
  return HETRA_FAIL(status, "rank %d cannot reach the workspace buffers of rank %d: %s",
                    group->channel.rank, rank, hetra_error_message());
}

int64_t hetra_buffer_offset(hetra_group *group, const void *address) {
  return hetra_shared_heap_offset(heap_of(group, group->channel.rank), address);
}

static hetra_status place(buffer *created, hetra_group *group, int64_t bytes) {
  hetra_suballocation *range = &created->range;
  int64_t used;
  range->size =
      hetra_round_up(hetra_min(bytes, HETRA_SHARED_HEAP_BYTES + 1), HETRA_SHARED_HEAP_GRAIN);
  if (!hetra_suballocate(&created->heap->allocator, HETRA_SHARED_HEAP_BYTES, range, &used)) {
    return HETRA_FAIL(HETRA_ERROR_OUT_OF_MEMORY,
                      "there is no room for a workspace buffer of %" PRId64
                      " bytes: a rank's buffers share %" PRId64 ", of which %" PRId64 " are in use",
                      bytes, HETRA_SHARED_HEAP_BYTES, used);
  }
  hetra_status status =
      hetra_buffer_address(group, group->channel.rank, range->offset, range->size, &created->data);
  if (status != HETRA_OK) hetra_suballocation_free(&created->heap->allocator, range);
  return status;
}

static void free_buffer(void *context) {
  buffer *self = context;
  // In a forked child the memory is still the parent's.
  if (self->generation == hetra_fork_generation()) {
    hetra_shared_memory_discard(self->data, self->range.size);
  }
  hetra_suballocation_free(&self->heap->allocator, &self->range);
  hetra_shared_memory_unmap(self->segment);
  hetra_heap_free(self);
}

hetra_status hetra_buffer_allocate(hetra_group *group, hetra_view view, int64_t bytes,
                                   hetra_tensor **tensor) {
  buffer *created = HETRA_NEW(buffer);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  created->segment = group->channel.segments[group->channel.rank];
  created->heap = heap_of(group, group->channel.rank);
  created->generation = hetra_fork_generation();
  hetra_status status = place(created, group, bytes);
  if (status != HETRA_OK) {
    hetra_heap_free(created);
    return status;
  }
  hetra_shared_memory_retain(created->segment);
  view.data = created->data;
  status = hetra_tensor_wrap(&view, 0, free_buffer, created, tensor);
  if (status != HETRA_OK) free_buffer(created);
  return status;
}
