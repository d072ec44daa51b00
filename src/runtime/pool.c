// Streams that are shared out in turn. Pools and their streams are made on demand and never freed,
// so they need no lock.
#include "base/os/fork.h"
#include "base/os/heap.h"
#include "runtime/stream.h"

typedef struct pool {
  struct pool *older;
  hetra_device device;
  int32_t priority;
  uint32_t generation;  // a child makes its own, since a busy stream fails in it
  _Atomic uint32_t turns;
  _Atomic(hetra_stream *) streams[HETRA_STREAM_POOL_SIZE];
} pool;

static _Atomic(pool *) pools;

static pool *find(pool *each, hetra_device device, int32_t priority) {
  for (; each && each->generation == hetra_fork_generation(); each = each->older) {
    if (hetra_device_equal(each->device, device) && each->priority == priority) return each;
  }
  return NULL;
}

// NULL if out of memory.
static pool *pool_for(hetra_device device, int32_t priority) {
  for (pool *newest = atomic_load(&pools), *found;;) {
    if ((found = find(newest, device, priority))) return found;
    pool *made = HETRA_NEW(pool);
    if (!made) return NULL;
    *made = (pool){newest, device, priority, hetra_fork_generation()};
    if (atomic_compare_exchange_strong(&pools, &newest, made)) return made;
    hetra_heap_free(made);
  }
}

hetra_status hetra_pool_stream(hetra_device device, int32_t priority, hetra_stream **stream) {
  HETRA_REQUIRE(stream);
  HETRA_TRY(hetra_device_check(device));
  pool *chosen = pool_for(device, hetra_clamp_priority(&hetra_driver_of(device)->table, priority));
  if (!chosen) return HETRA_ERROR_OUT_OF_MEMORY;
  uint32_t turn = atomic_fetch_add(&chosen->turns, 1) % HETRA_STREAM_POOL_SIZE;
  if (!atomic_load(&chosen->streams[turn])) {
    hetra_stream *made, *none = NULL;
    HETRA_TRY(hetra_stream_create(device, priority, &made));
    if (!atomic_compare_exchange_strong(&chosen->streams[turn], &none, made)) {
      hetra_stream_release(made);
    }
  }
  *stream = atomic_load(&chosen->streams[turn]);
  return HETRA_OK;
}
