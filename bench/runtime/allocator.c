// A cached allocate + free, with statistics on, beside glibc's and mimalloc's.
#include <dlfcn.h>
#include <inttypes.h>

#include "rounds.h"

// What an engine asks of malloc for a tensor. Hetra gives 512.
#define ALIGNMENT 64

typedef struct request {
  int64_t size;
  hetra_allocator *allocator;
  void *(*allocate)(size_t alignment, size_t size);
  void (*free)(void *memory);
} request;

static void require(bool holds, const char *complaint) {
  if (!holds) check(hetra_fail(HETRA_ERROR_SYSTEM, "%s", complaint));
}

static void run_ours(void *context, int64_t count) {
  const request *asked = context;
  for (int64_t i = 0; i < count; i++) {
    hetra_allocation memory;
    check(hetra_allocate(asked->allocator, asked->size, NULL, &memory));
    hetra_free(&memory);
  }
}

static void run_peer(void *context, int64_t count) {
  const request *asked = context;
  for (int64_t i = 0; i < count; i++) {
    void *volatile memory = asked->allocate(ALIGNMENT, (size_t)asked->size);
    require(memory, "the peer is out of memory");
    asked->free(memory);
  }
}

// A working set in which one block after another is replaced by one of a random size.
enum { LIVE = 64 };

typedef struct working_set {
  request source;
  uint64_t random;
  hetra_allocation ours[LIVE];
  void *theirs[LIVE];
} working_set;

// Each power of two from 4 KiB to 4 MiB is as likely as the next.
static int64_t draw(working_set *set, size_t *slot) {
  set->random = set->random * 6364136223846793005U + 1442695040888963407U;
  *slot = (set->random >> 58) % LIVE;
  int64_t least = INT64_C(4096) << (uint16_t)(set->random >> 42) % 10;
  return least + ((int64_t)(set->random >> 20) & (least - 1));
}

static void churn_ours(void *context, int64_t count) {
  working_set *set = context;
  for (int64_t i = 0; i < count; i++) {
    size_t slot;
    int64_t size = draw(set, &slot);
    hetra_free(&set->ours[slot]);
    check(hetra_allocate(set->source.allocator, size, NULL, &set->ours[slot]));
  }
}

static void churn_peer(void *context, int64_t count) {
  working_set *set = context;
  for (int64_t i = 0; i < count; i++) {
    size_t slot;
    int64_t size = draw(set, &slot) & -ALIGNMENT;
    set->source.free(set->theirs[slot]);
    set->theirs[slot] = set->source.allocate(ALIGNMENT, (size_t)size);
    require(set->theirs[slot], "the peer is out of memory");
  }
}

static void compare_mixed(request ours, request peer, const char *peer_name, double target) {
  working_set our_set = {ours}, peer_set = {peer};
  compare("allocate + free, 4 KiB to 4 MiB mixed", peer_name, (arm){churn_ours, &our_set},
          (arm){churn_peer, &peer_set}, target);
  for (size_t slot = 0; slot < LIVE; slot++) {
    hetra_free(&our_set.ours[slot]);
    peer.free(peer_set.theirs[slot]);
  }
}

// Privately, so that it does not replace malloc.
static request load_mimalloc(void) {
  void *library = dlopen("libmimalloc.so", RTLD_NOW | RTLD_LOCAL);
  require(library, "cannot load libmimalloc.so; install libmimalloc-dev");
  request loaded = {0};
  *(void **)&loaded.allocate = dlsym(library, "mi_aligned_alloc");
  *(void **)&loaded.free = dlsym(library, "mi_free");
  require(loaded.allocate && loaded.free, "libmimalloc.so lacks mi_aligned_alloc or mi_free");
  return loaded;
}

int main(void) {
  request ours = {0}, glibc = {.allocate = aligned_alloc, .free = free}, mimalloc = load_mimalloc();
  check(hetra_device_allocator(hetra_cpu(0), &ours.allocator));
  for (int64_t size = 4 << 10; size <= 64 << 20; size *= 4) {
    // From an empty cache, each request splits its segment and each free merges it again.
    check(hetra_memory_empty_cache(ours.allocator));
    ours.size = glibc.size = mimalloc.size = size;
    char name[64];
    bool large = size >= 1 << 20;
    snprintf(name, sizeof name, "allocate + free, %" PRId64 " %s", size >> (large ? 20 : 10),
             large ? "MiB" : "KiB");
    compare(name, "glibc", (arm){run_ours, &ours}, (arm){run_peer, &glibc}, 1);
    compare(name, "mimalloc", (arm){run_ours, &ours}, (arm){run_peer, &mimalloc}, 0);
  }
  int64_t segments;
  check(hetra_memory_statistic(ours.allocator, "num_device_alloc", &segments));
  require(segments == 8, "the allocations did not come from the cache");
  compare_mixed(ours, glibc, "glibc", 1);
  compare_mixed(ours, mimalloc, "mimalloc", 0);
  return 0;
}
