// Deals a rank's nodes into lanes, and places the events between them.
//
// Transfers keep the group's order. Computation is sorted by the last transfer that it needs, so
// whatever can run before a transfer is never stuck behind something that waits for it; that gives
// the overlap, and keeps the two lanes from waiting for each other.
#include <stdlib.h>

#include "base/os/heap.h"
#include "graph/dag.h"

// Transfers are numbered in their order, and a transfer's `after` and `before` are its own number.
typedef struct entry {
  int32_t node;
  bool is_transfer;
  int64_t precedence;
  int32_t after;   // the last transfer that it depends on, or -1
  int32_t before;  // the first that depends on it, or their count
} entry;

static int by_precedence(const void *left, const void *right) {
  const entry *a = left, *b = right;
  return (a->precedence > b->precedence) - (a->precedence < b->precedence);
}

static int by_lane_and_urgency(const void *left, const void *right) {
  const entry *a = left, *b = right;
  if (a->is_transfer != b->is_transfer) return a->is_transfer - b->is_transfer;
  if (a->after != b->after) return a->after - b->after;
  return a->before != b->before ? a->before - b->before : by_precedence(a, b);
}

// Sorts the entries, and points each node's `place` at its own.
static void sort(hetra_dag *dag, entry *entries, int (*order)(const void *, const void *)) {
  qsort(entries, (size_t)dag->node_count, sizeof *entries, order);
  for (int32_t i = 0; i < dag->node_count; i++) dag->nodes[entries[i].node].place = i;
}

// Returns the number of transfers.
static int32_t find_windows(hetra_dag *dag, entry *entries) {
  int32_t transfers = 0, count = (int32_t)dag->node_count;
  for (int32_t i = 0; i < count; i++) {
    entries[i] = (entry){i, hetra_node_is_transfer(&dag->nodes[i]), dag->nodes[i].precedence, -1};
  }
  sort(dag, entries, by_precedence);
  for (entry *each = entries; each < entries + count; each++) {
    HETRA_FOR_PREDECESSORS (other, dag, &dag->nodes[each->node]) {
      each->after = (int32_t)hetra_max(each->after, entries[dag->nodes[other].place].after);
    }
    if (each->is_transfer) each->after = transfers++;
  }
  for (int32_t i = 0; i < count; i++)
    entries[i].before = entries[i].is_transfer ? entries[i].after : transfers;
  for (int32_t i = count - 1; i >= 0; i--) {
    HETRA_FOR_PREDECESSORS (other, dag, &dag->nodes[entries[i].node]) {
      entry *earlier = &entries[dag->nodes[other].place];
      earlier->before = (int32_t)hetra_min(earlier->before, entries[i].before);
    }
  }
  return transfers;
}

// Merges the two sorted lists. A transfer follows the last computation that it needs, except that a
// receive, which could only block, is put off until something needs it or must come after it.
static void interleave(hetra_dag *dag, const entry *entries, int32_t transfer_count) {
  int32_t computations = (int32_t)dag->node_count - transfer_count;
  const entry *transfers = entries + computations;
  int32_t emitted = 0, possible = 0, length = 0;
  int32_t met = 0;  // how many of the edges into the transfer `possible` are known to be satisfied
  for (int32_t done = 0;; done++) {
    int32_t due = done < computations ? entries[done].after + 1 : transfer_count;
    for (; possible < transfer_count; possible++) {
      const hetra_dag_node *node = &dag->nodes[transfers[possible].node];
      for (; met < node->edge_count; met++) {
        int32_t place = dag->nodes[dag->edges[node->first_edge + met].from].place;
        if (place >= done && place < computations) break;
      }
      if (met < node->edge_count) break;
      met = 0;
      if (node->spec.kind != HETRA_NODE_RECEIVE) due = (int32_t)hetra_max(due, possible + 1);
    }
    while (emitted < due) dag->sequence[length++] = transfers[emitted++].node;
    if (done == computations) return;
    dag->sequence[length++] = entries[done].node;
  }
}

// A lane waits only for what it does not know to have finished, and so for the fewest events.
static void assign_lanes(hetra_dag *dag, bool overlap) {
  int32_t known[HETRA_LANES] = {-1, -1};
  for (int32_t i = 0; i < dag->node_count; i++) {
    hetra_dag_node *node = &dag->nodes[dag->sequence[i]];
    int32_t lane =
        overlap && hetra_node_is_transfer(node) ? HETRA_TRANSFER_LANE : HETRA_COMPUTE_LANE;
    node->lane = lane;
    node->place = dag->lane_length[lane]++;
    node->awaits = node->signals = -1;
    dag->lanes[lane][node->place] = dag->sequence[i];

    hetra_dag_node *awaited = NULL;
    HETRA_FOR_PREDECESSORS (other, dag, node) {
      if (dag->nodes[other].lane == lane || dag->nodes[other].place <= known[lane]) continue;
      awaited = &dag->nodes[other];
      known[lane] = awaited->place;
    }
    if (awaited) node->awaits = awaited->signals = dag->event_count++;
    node->knows = known[lane];
  }
}

hetra_status hetra_dag_schedule(hetra_dag *dag, bool overlap) {
  dag->sequence = HETRA_NEW_ARRAY(int32_t, dag->node_count);
  dag->lanes[0] = HETRA_NEW_ARRAY(int32_t, dag->node_count);
  dag->lanes[1] = HETRA_NEW_ARRAY(int32_t, dag->node_count);
  if (!dag->sequence || !dag->lanes[0] || !dag->lanes[1]) return HETRA_ERROR_OUT_OF_MEMORY;
  entry *entries = HETRA_NEW_ARRAY(entry, dag->node_count);
  if (!entries) return HETRA_ERROR_OUT_OF_MEMORY;

  int32_t transfers = find_windows(dag, entries);
  bool can_overlap = false;  // some transfer falls inside some computation's window
  for (int32_t i = 0; i < dag->node_count; i++)
    can_overlap |= entries[i].before - entries[i].after > 1;
  sort(dag, entries, by_lane_and_urgency);
  interleave(dag, entries, transfers);
  assign_lanes(dag, overlap && can_overlap);
  hetra_heap_free(entries);
  return HETRA_OK;
}
