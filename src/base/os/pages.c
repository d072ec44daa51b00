#include "base/os/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/os/error.h"

#define MAX_NODES 1024
#define HUGE_PAGE ((size_t)2 << 20)

hetra_status hetra_pages_allocate(int64_t size, void **memory) {
  // Just one huge page is left alone: it would make the first small tensor cost all of it.
  size_t slack = size > (int64_t)HUGE_PAGE ? HUGE_PAGE : 0;
  char *pages =
      mmap(NULL, (size_t)size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return HETRA_FAIL_ERRNO("cannot map %" PRId64 " bytes", size);
  if (slack) {
    size_t before = -(uintptr_t)pages % HUGE_PAGE;
    if (before) munmap(pages, before);
    pages += before;
    munmap(pages + hetra_round_up(size, sysconf(_SC_PAGESIZE)), slack - before);
    madvise(pages, (size_t)size, MADV_HUGEPAGE);  // a kernel without them refuses, harmlessly
  }
  *memory = pages;
  return HETRA_OK;
}

void hetra_pages_free(void *memory, int64_t size) { munmap(memory, (size_t)size); }

void hetra_pages_prefer_node(void *memory, int64_t size, int32_t node) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  uint64_t nodes[MAX_NODES / 64] = {0};
  if (node < 0 || node >= MAX_NODES) {
    hetra_warn_once(&warned, "there is no NUMA node %d; memory stays unbound", node);
    return;
  }
  nodes[node / 64] = UINT64_C(1) << (node % 64);
  if (syscall(SYS_mbind, memory, size, MPOL_PREFERRED, nodes, MAX_NODES + 1, 0) != 0) {
    hetra_warn_once(&warned, "cannot bind memory to NUMA node %d (%m); it stays unbound", node);
  }
}

// Null unless the sanitizer's run-time library is in the program.
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *memory, size_t size);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *memory, size_t size);

bool hetra_pages_can_poison(void) { return __asan_poison_memory_region; }

void hetra_pages_poison(void *memory, int64_t size) {
  __asan_poison_memory_region(memory, (size_t)size);
}

void hetra_pages_unpoison(void *memory, int64_t size) {
  __asan_unpoison_memory_region(memory, (size_t)size);
}
