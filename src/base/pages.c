#include "base/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

#define MAX_NODES 1024

hetra_status hetra_pages_allocate(int64_t size, void **memory) {
  void *pages =
      mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return HETRA_FAIL_ERRNO("cannot map %" PRId64 " bytes", size);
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
