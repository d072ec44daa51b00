#include "launch/placement.h"

#include <errno.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_NODES = 1024, WORD_BITS = sizeof(unsigned long) * CHAR_BIT };

// A unit is what ranks do not share: a core, or a hardware thread when cores are too few.
typedef struct machine {
  cpu cpus[MAX_CPUS];
  int cpu_count;
  int unit_starts[MAX_CPUS + 1];  // indexes of `cpus`
  int unit_count;
} machine;

static bool read_allowed_cpus(machine *host) {
  cpu_set_t allowed[MAX_CPUS / CPU_SETSIZE] = {0};
  if (sched_getaffinity(0, sizeof allowed, allowed) != 0) return false;
  host->cpu_count = 0;
  for (int number = 0; number < MAX_CPUS; number++) {
    if (!CPU_ISSET_S((size_t)number, sizeof allowed, allowed)) continue;
    host->cpus[host->cpu_count++] = (cpu){.number = number, .node = NO_NODE};
  }
  topology_describe(host->cpus, host->cpu_count);
  return true;
}

static void find_units(machine *host, bool whole_cores) {
  host->unit_count = 0;
  for (int i = 0; i < host->cpu_count; i++) {
    if (whole_cores && i > 0 && host->cpus[i].core == host->cpus[i - 1].core) continue;
    host->unit_starts[host->unit_count++] = i;
  }
  host->unit_starts[host->unit_count] = host->cpu_count;
}

static int node_of(const machine *host, int unit) {
  return host->cpus[host->unit_starts[unit]].node;
}

// The first unit after `unit` that is on another node.
static int end_of_node(const machine *host, int unit) {
  int end = unit + 1;
  while (end < host->unit_count && node_of(host, end) == node_of(host, unit)) end++;
  return end;
}

// Splits the units from `first` up to `end` evenly among `ranks`, which are no more.
static void split(const machine *host, int first, int end, int ranks, placement *places) {
  for (int rank = 0; rank < ranks; rank++) {
    int from = first + (end - first) * rank / ranks;
    int to = first + (end - first) * (rank + 1) / ranks;
    placement *place = &places[rank];
    place->bound = true;
    place->cores = to - from;
    place->node = end_of_node(host, from) >= to ? node_of(host, from) : NO_NODE;
    for (int i = host->unit_starts[from]; i < host->unit_starts[to]; i++) {
      CPU_SET_S((size_t)host->cpus[i].number, sizeof place->cpus, place->cpus);
    }
  }
}

// Nodes take ranks in proportion to their units, so that no rank straddles two.
static void split_by_node(const machine *host, int ranks, placement *places) {
  for (int first = 0, placed = 0; first < host->unit_count;) {
    int end = end_of_node(host, first);
    int due = (end * ranks + host->unit_count / 2) / host->unit_count;
    split(host, first, end, due - placed, places + placed);
    first = end;
    placed = due;
  }
}

bool placement_plan(int ranks, placement *places) {
  static machine host;
  for (int rank = 0; rank < ranks; rank++) places[rank] = (placement){.cores = 1, .node = NO_NODE};
  if (!read_allowed_cpus(&host)) return false;
  find_units(&host, true);
  if (host.unit_count < ranks) find_units(&host, false);
  if (host.unit_count < ranks) return true;

  int nodes = 0;
  for (int unit = 0; unit < host.unit_count; unit = end_of_node(&host, unit)) nodes++;
  if (ranks >= nodes) {
    split_by_node(&host, ranks, places);
  } else {
    split(&host, 0, host.unit_count, ranks, places);
  }
  return true;
}

int placement_bind_cpus(const placement *place) {
  return !place->bound || sched_setaffinity(0, sizeof place->cpus, place->cpus) == 0 ? 0 : errno;
}

int placement_bind_memory(const placement *place) {
  if (!place->bound || place->node == NO_NODE || place->node >= MAX_NODES) return 0;
  int inherited = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &inherited, NULL, 0UL, NULL, 0UL) != 0) return errno;
  if (inherited != MPOL_DEFAULT) return 0;  // the user chose one, as with numactl

  // Only preferred: a rank that outgrows its node should spill, not die.
  unsigned long nodes[MAX_NODES / WORD_BITS] = {0};
  nodes[place->node / WORD_BITS] = 1UL << place->node % WORD_BITS;
  return syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes, MAX_NODES + 1UL) == 0 ? 0 : errno;
}

static void append(placement_text *line, const char *before, int number) {
  size_t length = strlen(line->text);
  snprintf(line->text + length, sizeof line->text - length, "%s%d", before, number);
}

static bool has_cpu(const placement *place, int number) {
  return number >= 0 && CPU_ISSET_S((size_t)number, sizeof place->cpus, place->cpus);
}

placement_text placement_describe(const placement *place) {
  if (!place->bound) return (placement_text){"unbound"};
  placement_text line = {""};
  for (int number = 0; number < MAX_CPUS; number++) {
    if (!has_cpu(place, number)) continue;
    if (!has_cpu(place, number - 1)) {
      append(&line, *line.text ? "," : "CPUs ", number);
    } else if (!has_cpu(place, number + 1)) {
      append(&line, "-", number);
    }
  }
  if (place->node != NO_NODE) append(&line, ", NUMA node ", place->node);
  return line;
}
