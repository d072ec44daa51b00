// How CPUs form cores and NUMA nodes. The build picks topology_hwloc.c or topology_flat.c.
#ifndef HETRA_CLI_LAUNCH_TOPOLOGY_H
#define HETRA_CLI_LAUNCH_TOPOLOGY_H

#define MAX_CPUS 8192  // the most that Linux can be built for
#define NO_NODE (-1)

typedef struct cpu {
  int number;  // the kernel's
  int core;    // equal for the hardware threads of one core
  int node;    // NO_NODE unless the machine has several
} cpu;

// Fills in `core` and `node` for each `number`, and sorts the list so that the CPUs of a core, and
// those of a node, are neighbours. A node that it cannot find out is left as it was.
void topology_describe(cpu *cpus, int count);

#endif
