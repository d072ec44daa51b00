// The machine's NUMA nodes.
#ifndef HETRA_BASE_OS_NUMA_H
#define HETRA_BASE_OS_NUMA_H

#include "base/os/machine.h"

typedef struct hetra_numa_node {
  int32_t number;
  uint64_t cpus[HETRA_MAX_CPUS / 64];  // those that the process may use
} hetra_numa_node;

// Lists the nodes on which the process may run, and returns how many. That is zero if the machine
// has one node or will not say, since there is then nothing to prefer.
int32_t hetra_numa_nodes(hetra_numa_node *nodes, int32_t capacity);

// Keeps the share's CPUs that are on the node or, if there are none, gives it all of the node's.
void hetra_cpu_share_narrow(hetra_cpu_share *share, const hetra_numa_node *node);

// Narrows the calling thread, which must be the library's own. A refusal is only worth one warning.
void hetra_thread_prefer_node(const hetra_numa_node *node);

#endif
