// Futures by id, in a sorted array. Futures are released outside the lock, since that can run a
// tensor's deleter.
#include "base/os/fork.h"
#include "base/os/heap.h"
#include "hetra/future.h"

typedef struct entry {
  int64_t id;
  hetra_future *future;
} entry;

struct hetra_future_table {
  hetra_object_lock lock;
  entry *entries;
  int64_t count, capacity;
};

hetra_status hetra_future_table_create(hetra_future_table **table) {
  HETRA_REQUIRE(table);
  hetra_future_table *created = HETRA_NEW(hetra_future_table);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *table = created;
  return HETRA_OK;
}

// A table that a fork caught changing is abandoned to the parent.
static void lock(hetra_future_table *table) {
  if (hetra_object_lock_acquire(&table->lock)) return;
  table->entries = NULL;
  table->count = table->capacity = 0;
}

// Where the id is, or would go.
static int64_t position_of(const hetra_future_table *table, int64_t id) {
  int64_t low = 0, high = table->count;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (table->entries[middle].id < id) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// NULL if it is not there.
static hetra_future *extract(hetra_future_table *table, int64_t id) {
  if (table->count == 0) return NULL;
  int64_t at = position_of(table, id);
  if (at >= table->count || table->entries[at].id != id) return NULL;
  hetra_future *future = table->entries[at].future;
  memmove(&table->entries[at], &table->entries[at + 1],
          (size_t)(--table->count - at) * sizeof(entry));
  return future;
}

static hetra_future *take(hetra_future_table *table, int64_t id) {
  lock(table);
  hetra_future *future = extract(table, id);
  hetra_object_lock_release(&table->lock);
  return future;
}

hetra_status hetra_future_table_add(hetra_future_table *table, int64_t id, hetra_future *future) {
  HETRA_REQUIRE(table);
  HETRA_REQUIRE(future);
  lock(table);
  hetra_future *replaced = extract(table, id);
  hetra_status status =
      hetra_heap_reserve(&table->entries, &table->capacity, table->count + 1, sizeof(entry));
  if (status == HETRA_OK) {
    int64_t at = position_of(table, id);
    memmove(&table->entries[at + 1], &table->entries[at],
            (size_t)(table->count++ - at) * sizeof(entry));
    table->entries[at] = (entry){id, hetra_future_retain(future)};
  }
  hetra_object_lock_release(&table->lock);
  hetra_future_release(replaced);
  return status;
}

hetra_status hetra_future_table_take(hetra_future_table *table, int64_t id, hetra_future **future) {
  HETRA_REQUIRE(table);
  HETRA_REQUIRE(future);
  hetra_future *taken = take(table, id);
  if (!taken) {
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND,
                      "the table has no future %" PRId64
                      ": it was never added, or was waited for or dropped",
                      id);
  }
  *future = taken;
  return HETRA_OK;
}

hetra_status hetra_future_table_wait(hetra_future_table *table, int64_t id, hetra_stream *stream,
                                     hetra_tensor **value) {
  hetra_future *future;
  HETRA_TRY(hetra_future_table_take(table, id, &future));
  hetra_status status = hetra_future_wait(future, stream, value);
  if (status == HETRA_OK && value) hetra_tensor_retain(*value);
  // It is the wait that has failed, and the work may still be running.
  bool done;
  if (status != HETRA_OK && hetra_future_query(future, &done) == HETRA_OK) {
    hetra_ignore(hetra_future_table_add(table, id, future));
  }
  hetra_future_release(future);
  return status;
}

void hetra_future_table_remove(hetra_future_table *table, int64_t id) {
  if (table) hetra_future_release(take(table, id));
}

void hetra_future_table_clear(hetra_future_table *table) {
  while (table) {
    lock(table);
    hetra_future *future = table->count ? table->entries[--table->count].future : NULL;
    hetra_object_lock_release(&table->lock);
    if (!future) return;
    hetra_future_release(future);
  }
}

int64_t hetra_future_table_count(hetra_future_table *table) {
  if (!table) return 0;
  lock(table);
  int64_t count = table->count;
  hetra_object_lock_release(&table->lock);
  return count;
}

void hetra_future_table_destroy(hetra_future_table *table) {
  if (!table) return;
  hetra_future_table_clear(table);
  hetra_heap_free(table->entries);
  hetra_heap_free(table);
}
