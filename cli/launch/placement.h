// Shares the inherited CPUs out among the ranks.
#ifndef HETRA_CLI_LAUNCH_PLACEMENT_H
#define HETRA_CLI_LAUNCH_PLACEMENT_H

#include <sched.h>
#include <stdbool.h>

#include "launch/topology.h"

typedef struct placement {
  bool bound;
  int cores;  // this rank's share, bound or not; at least 1
  int node;   // the one that holds all of its CPUs, or NO_NODE
  cpu_set_t cpus[MAX_CPUS / CPU_SETSIZE];
} placement;

// Gives each rank whole cores if there are enough, or else hardware threads. With too few of those,
// ranks are left unbound: the scheduler can then use a CPU whenever its neighbour waits. If the
// affinity mask cannot be read, they are unbound too, and it returns false with errno set.
bool placement_plan(int ranks, placement *places);

// Binding acts on the calling process, and returns an errno or 0.
int placement_bind_cpus(const placement *place);
int placement_bind_memory(const placement *place);

typedef struct placement_text {
  char text[512];
} placement_text;

// "CPUs 0-3,8-11, NUMA node 0"
placement_text placement_describe(const placement *place);

#endif
