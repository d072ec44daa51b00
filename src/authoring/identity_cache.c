#include "hetra/identity_cache.h"

#include "authoring/invocation.h"
#include "authoring/result.h"
#include "base/os/fork.h"
#include "base/os/heap.h"

#define DEFAULT_CAPACITY 4

// Entries are reference-counted, so that waiting for one and freeing one, which may run a deleter,
// need no lock.
typedef struct entry {
  hetra_references references;
  struct entry *next;
  hetra_kept_call call;
  uint64_t stamps[HETRA_MAX_ARGUMENTS];  // of its inputs
  hetra_result results[HETRA_MAX_ARGUMENTS];
} entry;

struct hetra_identity_cache {
  hetra_references references;
  int32_t capacity;
  hetra_object_lock lock;  // for the list
  entry *newest;           // the others follow in order of their last use
};

static void lock(hetra_identity_cache *cache) {
  // A list that a fork caught being changed cannot even be released.
  if (!hetra_object_lock_acquire(&cache->lock)) cache->newest = NULL;
}

static void release_entry(entry *kept) {
  if (!kept || !hetra_reference_drop(&kept->references)) return;
  for (int32_t i = 0; i < HETRA_MAX_ARGUMENTS; i++) hetra_result_drop(&kept->results[i]);
  hetra_kept_call_drop(&kept->call);
  hetra_heap_free(kept);
}

hetra_status hetra_identity_cache_create(int32_t capacity, hetra_identity_cache **cache) {
  HETRA_REQUIRE(cache);
  if (capacity < 0) return HETRA_INVALID("capacity is %d; it may not be negative", capacity);
  hetra_identity_cache *created = HETRA_NEW(hetra_identity_cache);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *created = (hetra_identity_cache){1, capacity ? capacity : DEFAULT_CAPACITY};
  *cache = created;
  return HETRA_OK;
}

hetra_identity_cache *hetra_identity_cache_retain(hetra_identity_cache *cache) {
  if (cache) hetra_reference_add(&cache->references);
  return cache;
}

void hetra_identity_cache_release(hetra_identity_cache *cache) {
  if (!cache || !hetra_reference_drop(&cache->references)) return;
  hetra_identity_cache_clear(cache);
  hetra_heap_free(cache);
}

void hetra_identity_cache_clear(hetra_identity_cache *cache) {
  if (!cache) return;
  lock(cache);
  entry *list = cache->newest;
  cache->newest = NULL;
  hetra_object_lock_release(&cache->lock);
  while (list) {
    entry *first = list;
    list = first->next;
    release_entry(first);
  }
}

// Unlinks the entry for this call, or else the one at `position`, if there is either.
static entry *unlink_locked(hetra_identity_cache *cache, const hetra_invocation *invocation,
                            int32_t position) {
  for (entry **link = &cache->newest; *link; link = &(*link)->next) {
    entry *candidate = *link;
    if (position-- != 0 && !hetra_kept_call_matches(&candidate->call, invocation)) continue;
    *link = candidate->next;
    return candidate;
  }
  return NULL;
}

static void push_locked(hetra_identity_cache *cache, entry *kept) {
  hetra_reference_add(&kept->references);
  kept->next = cache->newest;
  cache->newest = kept;
}

// A reference to the entry for this call, however stale, which becomes the newest.
static entry *find(hetra_identity_cache *cache, const hetra_invocation *invocation) {
  lock(cache);
  entry *found = unlink_locked(cache, invocation, cache->capacity);
  if (found) push_locked(cache, found);
  hetra_object_lock_release(&cache->lock);
  return found;
}

// Takes the place of a stale entry for the same call, or of the oldest if the cache is full.
static void insert(hetra_identity_cache *cache, entry *fresh) {
  lock(cache);
  entry *replaced = unlink_locked(cache, &fresh->call.invocation, cache->capacity - 1);
  push_locked(cache, fresh);
  hetra_object_lock_release(&cache->lock);
  release_entry(replaced);
}

static bool is_good(const entry *kept) {
  bool good = true;
  for (int32_t i = 0; good && i < kept->call.invocation.input_count; i++) {
    const hetra_view *input = kept->call.views[i];
    good = !input || (kept->stamps[i] && hetra_view_stamp(input) == kept->stamps[i]);
  }
  for (int32_t i = 0; good && i < kept->call.invocation.output_count; i++) {
    good = hetra_result_is_good(&kept->results[i]);
  }
  return good;
}

static hetra_status use(const entry *kept) {
  for (int32_t i = 0; i < kept->call.invocation.output_count; i++) {
    HETRA_TRY(hetra_result_use(&kept->results[i], NULL));
  }
  return HETRA_OK;
}

static hetra_status compute(hetra_identity_cache *cache, const hetra_invocation *invocation,
                            entry **computed) {
  entry *fresh = HETRA_NEW(entry);
  if (!fresh) return HETRA_ERROR_OUT_OF_MEMORY;
  fresh->references = 1;
  *computed = fresh;
  hetra_tensor *outputs[HETRA_MAX_ARGUMENTS];
  HETRA_TRY(hetra_kept_call_init(&fresh->call, invocation));
  for (int32_t i = 0; i < invocation->input_count; i++) {
    fresh->stamps[i] = hetra_view_stamp(invocation->inputs[i]);
  }
  HETRA_TRY(hetra_invocation_run(invocation, outputs));
  hetra_status status = HETRA_OK;
  for (int32_t i = 0; i < invocation->output_count; i++) {
    if (status == HETRA_OK) status = hetra_result_keep(outputs[i], NULL, &fresh->results[i]);
    hetra_tensor_release(outputs[i]);
  }
  if (status == HETRA_OK) insert(cache, fresh);
  return status;
}

static bool is_capturing(hetra_device device) {
  hetra_stream *stream;
  return hetra_device_is_started(device) && hetra_current_stream(device, &stream) == HETRA_OK &&
         hetra_stream_capture(stream);
}

// Captured work has not run, and a replay would not notice that a kept result had gone stale.
static bool can_keep(const hetra_invocation *invocation) {
  for (int32_t i = 0; i < invocation->input_count; i++) {
    const hetra_view *input = invocation->inputs[i];
    if (input && (!hetra_view_stamp(input) || is_capturing(input->device))) return false;
  }
  return !is_capturing(hetra_current_device());
}

hetra_status hetra_identity_cache_call(hetra_identity_cache *cache,
                                       const hetra_invocation *invocation, hetra_tensor **outputs) {
  HETRA_REQUIRE(cache);
  hetra_invocation ours;
  HETRA_TRY(hetra_invocation_read(invocation, outputs, &ours));
  if (!can_keep(&ours)) return hetra_invocation_run(&ours, outputs);
  entry *kept = find(cache, &ours);
  if (kept && !is_good(kept)) {
    release_entry(kept);
    kept = NULL;
  }
  hetra_status status = kept ? use(kept) : compute(cache, &ours, &kept);
  for (int32_t i = 0; status == HETRA_OK && i < ours.output_count; i++) {
    outputs[i] = hetra_tensor_retain(kept->results[i].tensor);
  }
  release_entry(kept);
  return status;
}
