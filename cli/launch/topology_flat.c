#include "launch/topology.h"

// Without hwloc, every CPU passes for a core.
void topology_describe(cpu *cpus, int count) {
  for (int i = 0; i < count; i++) cpus[i].core = cpus[i].number;
}
