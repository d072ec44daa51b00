// Statistics by PyTorch's names, their resets, and peak scopes.
#include "base/os/error.h"
#include "base/os/heap.h"
#include "base/trace/trace.h"
#include "base/util/sized.h"
#include "memory/allocator.h"

typedef struct field {
  const char *name;
  size_t offset;  // in hetra_memory_statistics
  enum { NUMBER, COUNTER, FAMILY } shape;
  size_t tally;  // in hetra_tallies, unless it is a number
} field;

#define NUMBER_FIELD(name) \
  { #name, offsetof(hetra_memory_statistics, name), NUMBER, 0 }
#define TALLIED_FIELD(name, shape) \
  { #name, offsetof(hetra_memory_statistics, name), shape, offsetof(hetra_tallies, name) }

// In the order of their keys.
static const field fields[] = {
    TALLIED_FIELD(active, FAMILY),
    TALLIED_FIELD(active_bytes, FAMILY),
    TALLIED_FIELD(allocated_bytes, FAMILY),
    TALLIED_FIELD(allocation, FAMILY),
    TALLIED_FIELD(inactive_split, FAMILY),
    TALLIED_FIELD(inactive_split_bytes, FAMILY),
    NUMBER_FIELD(max_split_size),
    NUMBER_FIELD(num_alloc_retries),
    NUMBER_FIELD(num_device_alloc),
    NUMBER_FIELD(num_device_free),
    NUMBER_FIELD(num_oom_rejections),
    NUMBER_FIELD(num_ooms),
    NUMBER_FIELD(num_sync_all_streams),
    TALLIED_FIELD(oversize_allocations, COUNTER),
    TALLIED_FIELD(oversize_segments, COUNTER),
    TALLIED_FIELD(requested_bytes, FAMILY),
    TALLIED_FIELD(reserved_bytes, FAMILY),
    TALLIED_FIELD(segment, FAMILY),
};

#define FOR_EACH_FIELD(item) \
  for (const field *item = fields; item < fields + HETRA_COUNT_OF(fields); item++)

// ---- Reading

static int64_t wrapping_sum(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }

static hetra_memory_counter counter_of(const hetra_tally *tally, hetra_pool_kind kind) {
  int64_t current = tally->pools[kind].current, risen = tally->pools[kind].risen;
  return (hetra_memory_counter){current, tally->pools[kind].peak, risen,
                                wrapping_sum(risen, tally->pools[kind].at_reset - current)};
}

static hetra_memory_family family_of(const hetra_tally *tally) {
  hetra_memory_counter small = counter_of(tally, HETRA_SMALL_POOL);
  hetra_memory_counter large = counter_of(tally, HETRA_LARGE_POOL);
  hetra_memory_counter all = {small.current + large.current, tally->peak,
                              wrapping_sum(small.allocated, large.allocated),
                              wrapping_sum(small.freed, large.freed)};
  return (hetra_memory_family){all, small, large};
}

void hetra_statistics_read(const hetra_allocator *allocator, hetra_memory_statistics *statistics) {
  const hetra_tallies *tallies = &allocator->tallies;
  *statistics = (hetra_memory_statistics){
      .struct_size = sizeof *statistics,
      .num_alloc_retries = tallies->counts.retries,
      .num_ooms = tallies->counts.ooms,
      .num_oom_rejections = tallies->counts.rejections,
      .num_sync_all_streams = tallies->counts.syncs,
      .num_device_alloc = tallies->counts.device_allocations,
      .num_device_free = tallies->counts.device_frees,
      .max_split_size = allocator->max_split_size == INT64_MAX ? -1 : allocator->max_split_size,
      .limit = allocator->limit};
  FOR_EACH_FIELD(item) {
    if (item->shape == NUMBER) continue;
    hetra_memory_family family = family_of((const void *)((const char *)tallies + item->tally));
    memcpy((char *)statistics + item->offset, &family,
           item->shape == FAMILY ? sizeof family : sizeof family.all);
  }
  for (const hetra_memory_lane *lane = allocator->lanes; lane; lane = lane->next) {
    for (int kind = 0; kind < HETRA_POOLS; kind++) {
      statistics->largest_free_block =
          hetra_max(statistics->largest_free_block, hetra_pool_largest(&lane->pools[kind]));
    }
  }
}

void hetra_allocator_trace(const hetra_allocator *allocator) {
  hetra_trace_number levels[HETRA_TRACE_NUMBERS] = {
      {"allocated bytes", hetra_tally_current(&allocator->tallies.allocated_bytes)},
      {"reserved bytes", hetra_tally_current(&allocator->tallies.reserved_bytes)}};
  hetra_trace_count(hetra_allocator_name(allocator).text, levels);
}

static void read_now(hetra_allocator *allocator, hetra_memory_statistics *statistics) {
  hetra_fence *passed = hetra_allocator_lock(allocator);
  hetra_statistics_read(allocator, statistics);
  hetra_allocator_unlock(allocator, passed);
}

hetra_status hetra_memory_get_statistics(hetra_allocator *allocator,
                                         hetra_memory_statistics *statistics) {
  HETRA_REQUIRE(allocator);
  hetra_memory_statistics now;
  read_now(allocator, &now);
  return HETRA_SIZED_WRITE(hetra_memory_statistics, largest_free_block, &now, statistics);
}

// ---- Keys

typedef struct visitor {
  void (*visit)(void *context, const char *key, int64_t value);
  void *context;
} visitor;

static void visit_counter(visitor to, const char *name, const char *pool,
                          const hetra_memory_counter *counter) {
  static const char *const metrics[] = {"allocated", "current", "freed", "peak"};
  const int64_t values[] = {counter->allocated, counter->current, counter->freed, counter->peak};
  for (size_t i = 0; i < HETRA_COUNT_OF(metrics); i++) {
    char key[64] = "";
    hetra_append(key, sizeof key, "%s%s.%s", name, pool, metrics[i]);
    to.visit(to.context, key, values[i]);
  }
}

static void visit_field(visitor to, const field *item, const hetra_memory_statistics *statistics) {
  const void *place = (const char *)statistics + item->offset;
  if (item->shape == NUMBER) {
    to.visit(to.context, item->name, *(const int64_t *)place);
  } else if (item->shape == COUNTER) {
    visit_counter(to, item->name, "", place);
  } else {
    const hetra_memory_family *family = place;
    visit_counter(to, item->name, ".all", &family->all);
    visit_counter(to, item->name, ".large_pool", &family->large_pool);
    visit_counter(to, item->name, ".small_pool", &family->small_pool);
  }
}

hetra_status hetra_memory_each_statistic(hetra_allocator *allocator,
                                         void (*visit)(void *context, const char *key,
                                                       int64_t value),
                                         void *context) {
  HETRA_REQUIRE(allocator);
  HETRA_REQUIRE(visit);
  hetra_memory_statistics now;
  read_now(allocator, &now);
  FOR_EACH_FIELD(item) visit_field((visitor){visit, context}, item, &now);
  return HETRA_OK;
}

typedef struct lookup {
  const char *key;
  int64_t value;
  bool found;
} lookup;

static void match(void *context, const char *key, int64_t value) {
  lookup *wanted = context;
  if (strcmp(key, wanted->key) == 0) *wanted = (lookup){wanted->key, value, true};
}

hetra_status hetra_memory_statistic(hetra_allocator *allocator, const char *key, int64_t *value) {
  HETRA_REQUIRE(allocator);
  HETRA_REQUIRE(key);
  HETRA_REQUIRE(value);
  hetra_memory_statistics now;
  read_now(allocator, &now);
  lookup wanted = {.key = key};
  FOR_EACH_FIELD(item) {
    if (strncmp(key, item->name, strlen(item->name)) != 0) continue;
    visit_field((visitor){match, &wanted}, item, &now);
  }
  if (!wanted.found) {
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND,
                      "there is no memory statistic \"%s\"; a key is like allocated_bytes.all.peak",
                      key);
  }
  *value = wanted.value;
  return HETRA_OK;
}

// ---- Resets

static hetra_tally *tally_of(hetra_allocator *allocator, const field *item) {
  return (void *)((char *)&allocator->tallies + item->tally);
}

hetra_status hetra_memory_reset_peaks(hetra_allocator *allocator) {
  HETRA_REQUIRE(allocator);
  hetra_fence *passed = hetra_allocator_lock(allocator);
  FOR_EACH_FIELD(item) {
    if (item->shape == NUMBER) continue;
    hetra_tally *tally = tally_of(allocator, item);
    tally->peak = hetra_tally_current(tally);
    for (int kind = 0; kind < HETRA_POOLS; kind++) {
      tally->pools[kind].peak = tally->pools[kind].current;
    }
  }
  hetra_allocator_unlock(allocator, passed);
  return HETRA_OK;
}

hetra_status hetra_memory_reset_accumulated(hetra_allocator *allocator) {
  HETRA_REQUIRE(allocator);
  hetra_fence *passed = hetra_allocator_lock(allocator);
  FOR_EACH_FIELD(item) {
    if (item->shape == NUMBER) continue;
    hetra_tally *tally = tally_of(allocator, item);
    for (int kind = 0; kind < HETRA_POOLS; kind++) {
      tally->pools[kind].risen = 0;
      tally->pools[kind].at_reset = tally->pools[kind].current;
    }
  }
  memset(&allocator->tallies.counts, 0, sizeof allocator->tallies.counts);
  hetra_allocator_unlock(allocator, passed);
  return HETRA_OK;
}

// ---- Peak scopes

struct hetra_peak_scope {
  hetra_allocator *allocator;
  hetra_peak_scope *next;
  hetra_memory_peak start, highest;
};

static hetra_memory_peak level_of(const hetra_allocator *allocator) {
  return (hetra_memory_peak){hetra_tally_current(&allocator->tallies.allocated_bytes),
                             hetra_tally_current(&allocator->tallies.reserved_bytes)};
}

void hetra_peak_scopes_update(hetra_allocator *allocator) {
  hetra_memory_peak level = level_of(allocator);
  for (hetra_peak_scope *scope = allocator->scopes; scope; scope = scope->next) {
    hetra_memory_peak *highest = &scope->highest;
    highest->allocated_bytes = hetra_max(highest->allocated_bytes, level.allocated_bytes);
    highest->reserved_bytes = hetra_max(highest->reserved_bytes, level.reserved_bytes);
  }
}

hetra_status hetra_peak_scope_begin(hetra_allocator *allocator, hetra_peak_scope **scope) {
  HETRA_REQUIRE(allocator);
  HETRA_REQUIRE(scope);
  hetra_peak_scope *begun = HETRA_NEW(hetra_peak_scope);
  if (!begun) return HETRA_ERROR_OUT_OF_MEMORY;
  hetra_lock_acquire(&allocator->lock);
  hetra_memory_peak level = level_of(allocator);
  *begun = (hetra_peak_scope){allocator, allocator->scopes, level, level};
  allocator->scopes = begun;
  hetra_lock_release(&allocator->lock);
  *scope = begun;
  return HETRA_OK;
}

hetra_memory_peak hetra_peak_scope_end(hetra_peak_scope *scope) {
  if (!scope) return (hetra_memory_peak){0};
  hetra_lock_acquire(&scope->allocator->lock);
  hetra_peak_scope **link = &scope->allocator->scopes;
  while (*link != scope) link = &(*link)->next;
  *link = scope->next;
  hetra_lock_release(&scope->allocator->lock);
  hetra_memory_peak peak = {scope->highest.allocated_bytes - scope->start.allocated_bytes,
                            scope->highest.reserved_bytes - scope->start.reserved_bytes};
  hetra_heap_free(scope);
  return peak;
}
