#include "memory/storage.h"

#include "base/os/error.h"
#include "base/os/heap.h"
#include "memory/allocator.h"

static hetra_status create(hetra_allocator *allocator, hetra_device device, int64_t size,
                           hetra_storage **storage) {
  hetra_allocation allocation;
  HETRA_TRY(hetra_allocate(allocator, size, NULL, &allocation));
  hetra_storage *created = HETRA_NEW(hetra_storage);
  if (!created) {
    hetra_free(&allocation);
    return HETRA_ERROR_OUT_OF_MEMORY;
  }
  *created = (hetra_storage){.references = 1,
                             .device = device,
                             .data = allocation.data,
                             .offset = allocation.offset,
                             .size = size,
                             .allocation = allocation};
  *storage = created;
  return HETRA_OK;
}

hetra_status hetra_storage_create(hetra_device device, int64_t size, hetra_storage **storage) {
  hetra_allocator *allocator;
  HETRA_TRY(hetra_device_allocator(device, &allocator));
  return create(allocator, device, size, storage);
}

hetra_status hetra_storage_create_pinned(hetra_device device, int64_t size,
                                         hetra_storage **storage) {
  hetra_allocator *allocator;
  HETRA_TRY(hetra_pinned_allocator(device, &allocator));
  return create(allocator, hetra_cpu(0), size, storage);
}

hetra_status hetra_storage_wrap(hetra_device device, void *data, int64_t size,
                                void (*deleter)(void *), void *context, hetra_storage **storage) {
  hetra_storage *created = HETRA_NEW(hetra_storage);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *created = (hetra_storage){.references = 1,
                             .device = device,
                             .data = data,
                             .size = size,
                             .deleter = deleter,
                             .deleter_context = context};
  *storage = created;
  return HETRA_OK;
}

hetra_storage *hetra_storage_retain(hetra_storage *storage) {
  hetra_reference_add(&storage->references);
  return storage;
}

hetra_status hetra_storage_use(hetra_storage *storage, hetra_stream *stream) {
  if (stream->is_inline) return HETRA_OK;
  if (storage->allocation.block)
    return hetra_allocation_record_stream(&storage->allocation, stream);
  // The owner of other memory keeps it for its own graphs, and may reuse it within them.
  return hetra_stream_capture(stream) ? HETRA_OK : hetra_uses_add(&storage->uses, stream, 0);
}

hetra_status hetra_storage_visit_streams(hetra_storage *storage,
                                         hetra_status (*visit)(hetra_stream *, void *),
                                         void *context) {
  hetra_block *block = storage->allocation.block;
  if (block) HETRA_TRY(visit(block->lane->stream, context));
  hetra_uses *uses = block ? &block->uses : &storage->uses;
  hetra_stream **streams = NULL;
  int64_t count = 0, capacity = 0;
  hetra_status status = HETRA_OK;
  hetra_object_lock_acquire(&uses->lock);
  for (hetra_fence *use = uses->first; use && status == HETRA_OK; use = use->next) {
    status = hetra_heap_reserve(&streams, &capacity, count + 1, sizeof(hetra_stream *));
    if (status == HETRA_OK) streams[count++] = hetra_stream_hold(use->stream);
  }
  hetra_object_lock_release(&uses->lock);
  for (int64_t i = 0; i < count; i++) {
    if (status == HETRA_OK) status = visit(streams[i], context);
    hetra_stream_unhold(streams[i]);
  }
  hetra_heap_free(streams);
  return status;
}

static hetra_status call_deleter(void *argument) {
  const hetra_storage *storage = argument;
  storage->deleter(storage->deleter_context);
  return HETRA_OK;
}

// After the last release, `references` counts the streams that have yet to pass. A deleter must run
// without anyone having to look, so those streams get a task rather than an event.
static void pass(void *argument, hetra_status outcome) {
  (void)outcome;
  hetra_storage *storage = *(hetra_storage **)argument;
  if (!hetra_reference_drop(&storage->references)) return;
  // As a host function, since it may be holding up a stream.
  if (storage->deleter) hetra_ignore(hetra_call_user(call_deleter, storage));
  hetra_heap_free(storage);
}

void hetra_storage_release(hetra_storage *storage) {
  if (!hetra_reference_drop(&storage->references)) return;
  if (storage->allocation.block) {
    hetra_free(&storage->allocation);
    hetra_heap_free(storage);
    return;
  }
  atomic_store(&storage->references, 1);
  for (hetra_fence *use = storage->uses.first; use; use = use->next) {
    hetra_reference_add(&storage->references);
    if (storage->deleter) hetra_stream_charge(use->stream, storage->data, storage->size);
    hetra_task task = {hetra_do_nothing, pass};
    if (hetra_stream_submit_named(use->stream, NULL, task, &storage, sizeof(hetra_storage *)) !=
        HETRA_OK) {
      hetra_ignore(hetra_stream_synchronize(use->stream));
    }
  }
  hetra_fences_destroy(storage->uses.first);
  pass(&storage, HETRA_OK);
}
