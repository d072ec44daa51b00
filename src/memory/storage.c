#include "memory/storage.h"

#include "base/heap.h"

hetra_status hetra_storage_create(hetra_device device, int64_t size, hetra_storage **storage) {
  hetra_stream *stream;
  HETRA_TRY(hetra_current_stream(device, &stream));
  hetra_storage *created = HETRA_NEW(hetra_storage);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *created = (hetra_storage){.references = 1, .device = device, .size = size};
  hetra_status status =
      size ? stream->table->allocate(device.index, size, &created->data) : HETRA_OK;
  if (status != HETRA_OK) {
    hetra_heap_free(created);
    return status;
  }
  status = hetra_storage_use(created, stream);
  if (status == HETRA_OK) {
    *storage = created;
  } else {
    hetra_storage_release(created);
  }
  return status;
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

static hetra_status use_locked(hetra_storage *storage, hetra_stream *stream) {
  for (int64_t i = 0; i < storage->stream_count; i++) {
    if (storage->streams[i] == stream) return HETRA_OK;
  }
  for (int64_t i = storage->stream_count - 1; i >= 0; i--) {
    if (!hetra_stream_is_spent(storage->streams[i])) continue;
    hetra_stream_unhold(storage->streams[i]);
    storage->streams[i] = storage->streams[--storage->stream_count];
  }
  HETRA_TRY(hetra_heap_reserve(&storage->streams, &storage->stream_capacity,
                               storage->stream_count + 1, sizeof(hetra_stream *)));
  storage->streams[storage->stream_count++] = hetra_stream_hold(stream);
  return HETRA_OK;
}

hetra_status hetra_storage_use(hetra_storage *storage, hetra_stream *stream) {
  if (stream->is_inline) return HETRA_OK;
  hetra_lock_acquire(&storage->lock);
  hetra_status status = use_locked(storage, stream);
  hetra_lock_release(&storage->lock);
  return status;
}

static hetra_status do_nothing(void *argument) {
  (void)argument;
  return HETRA_OK;
}

// After the last release, `references` counts the streams that have yet to pass.
static void pass(void *argument, hetra_status outcome) {
  (void)outcome;
  hetra_storage *storage = *(hetra_storage **)argument;
  if (!hetra_reference_drop(&storage->references)) return;
  if (storage->deleter) {
    storage->deleter(storage->deleter_context);
  } else if (storage->size) {
    hetra_driver_of(storage->device)
        ->table.free(storage->device.index, storage->data, storage->size);
  }
  hetra_heap_free(storage->streams);
  hetra_heap_free(storage);
}

void hetra_storage_release(hetra_storage *storage) {
  if (!hetra_reference_drop(&storage->references)) return;
  atomic_store(&storage->references, storage->stream_count + 1);
  for (int64_t i = 0; i < storage->stream_count; i++) {
    hetra_stream *stream = storage->streams[i];
    hetra_task task = {do_nothing, pass};
    if (hetra_stream_submit(stream, task, &storage, sizeof(hetra_storage *)) != HETRA_OK) {
      hetra_ignore(hetra_stream_synchronize(stream));
    }
    hetra_stream_unhold(stream);
  }
  pass(&storage, HETRA_OK);
}
