#include <hwloc.h>
#include <stdlib.h>

#include "launch/topology.h"

static int nearest_node(hwloc_topology_t topology, hwloc_obj_t thread) {
  if (hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) < 2) return NO_NODE;
  hwloc_obj_t holder = thread;
  while (holder && !holder->memory_first_child) holder = holder->parent;
  return holder ? hwloc_bitmap_first(holder->memory_first_child->nodeset) : NO_NODE;
}

static int compare_cpus(const void *first, const void *second) {
  const cpu *a = first, *b = second;
  if (a->node != b->node) return a->node - b->node;
  return a->core != b->core ? a->core - b->core : a->number - b->number;
}

void topology_describe(cpu *cpus, int count) {
  // A CPU that hwloc does not know is a core of its own, after the others.
  for (int i = 0; i < count; i++) cpus[i].core = MAX_CPUS + cpus[i].number;

  hwloc_topology_t topology = NULL;
  if (hwloc_topology_init(&topology) != 0) return;
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(topology) == 0) {
    for (int i = 0; i < count; i++) {
      hwloc_obj_t thread = hwloc_get_pu_obj_by_os_index(topology, (unsigned)cpus[i].number);
      if (!thread) continue;
      hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, thread);
      if (core) cpus[i].core = (int)core->logical_index;
      cpus[i].node = nearest_node(topology, thread);
    }
    qsort(cpus, (size_t)count, sizeof *cpus, compare_cpus);
  }
  hwloc_topology_destroy(topology);
}
