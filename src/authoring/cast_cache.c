#include "authoring/cast_cache.h"

#include "authoring/result.h"
#include "authoring/temporary.h"
#include "base/os/heap.h"

typedef struct cast_entry {
  struct cast_entry *next;
  hetra_view of;
  hetra_result result;
} cast_entry;

// Casts are grouped by storage under one reference, which shows when no one else has any.
typedef struct source {
  hetra_storage *storage;
  uint64_t stamp;
  cast_entry *casts;
} source;

static HETRA_THREAD_LOCAL struct {
  source *sources;
  int64_t count, capacity;
  hetra_thread_exit on_exit;
} cache;

static void drop_cast(cast_entry **link) {
  cast_entry *entry = *link;
  *link = entry->next;
  hetra_result_drop(&entry->result);
  hetra_heap_free(entry);
}

// The source leaves the list first, since the release may run a deleter that calls Hetra.
static void drop_source(int64_t index) {
  source dropped = cache.sources[index];
  cache.sources[index] = cache.sources[--cache.count];
  while (dropped.casts) drop_cast(&dropped.casts);
  hetra_storage_release(dropped.storage);
}

void hetra_cast_cache_clear(void) {
  while (cache.count > 0) drop_source(cache.count - 1);
  hetra_heap_free(cache.sources);
  cache.sources = NULL;
  cache.capacity = 0;
}

// Drops what can never hit again, so that a long scope does not pile up its activations. Relaxed:
// a count of one cannot rise, and a stale one only delays the drop.
static void sweep(void) {
  for (int64_t i = 0; i < cache.count;) {
    const hetra_storage *storage = cache.sources[i].storage;
    if (atomic_load_explicit(&storage->references, memory_order_relaxed) == 1 ||
        hetra_storage_stamp(storage) != cache.sources[i].stamp) {
      drop_source(i);
    } else {
      i++;
    }
  }
}

static source *find_source(const hetra_storage *storage, uint64_t stamp) {
  for (int64_t i = 0; i < cache.count; i++) {
    source *candidate = &cache.sources[i];
    if (candidate->storage == storage && candidate->stamp == stamp) return candidate;
  }
  return NULL;
}

static cast_entry *find(const hetra_view *view, uint64_t stamp, hetra_dtype dtype) {
  source *found = find_source(view->storage, stamp);
  if (!found) return NULL;
  for (cast_entry **link = &found->casts; *link; link = &(*link)->next) {
    cast_entry *entry = *link;
    if (hetra_tensor_view(entry->result.tensor)->dtype != dtype) continue;
    if (!hetra_view_is_identical(&entry->of, view)) continue;
    if (hetra_result_is_good(&entry->result)) return entry;
    drop_cast(link);
    break;
  }
  return NULL;
}

static hetra_status insert(const hetra_view *view, uint64_t stamp, hetra_tensor *cast,
                           hetra_stream *stream) {
  source *group = find_source(view->storage, stamp);
  if (!group) {
    HETRA_TRY(hetra_thread_on_exit(&cache.on_exit, hetra_cast_cache_clear));
    HETRA_TRY(hetra_heap_reserve(&cache.sources, &cache.capacity, cache.count + 1, sizeof *group));
    group = &cache.sources[cache.count++];
    *group = (source){hetra_storage_retain(view->storage), stamp, NULL};
  }
  cast_entry *entry = HETRA_NEW(cast_entry);
  if (!entry) return HETRA_ERROR_OUT_OF_MEMORY;
  *entry = (cast_entry){.next = group->casts, .of = *view};
  hetra_status status = hetra_result_keep(cast, stream, &entry->result);
  if (status == HETRA_OK) {
    group->casts = entry;
  } else {
    hetra_heap_free(entry);
  }
  return status;
}

hetra_status hetra_cast_cache_get(const hetra_view *view, hetra_dtype dtype, hetra_stream *stream,
                                  hetra_tensor **cast) {
  hetra_stream *own;
  HETRA_TRY(hetra_temporary_stream(view, stream, &own));
  uint64_t stamp = hetra_view_stamp(view);
  // A captured cast has not run, and a replay would not notice that a cached one had gone stale.
  if (!stamp || hetra_stream_capture(own)) return hetra_temporary_create(view, dtype, stream, cast);
  const cast_entry *entry = find(view, stamp, dtype);
  if (entry) {
    HETRA_TRY(hetra_result_use(&entry->result, own));
    if (stream && own != stream) HETRA_TRY(hetra_stream_synchronize(own));
    *cast = hetra_tensor_retain(entry->result.tensor);
    return HETRA_OK;
  }
  sweep();
  hetra_tensor *made;
  HETRA_TRY(hetra_temporary_create(view, dtype, stream, &made));
  hetra_status status = insert(view, stamp, made, own);
  if (status == HETRA_OK) {
    *cast = made;
  } else {
    hetra_tensor_release(made);
  }
  return status;
}
