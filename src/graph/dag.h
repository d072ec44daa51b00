// A graph as plain data: what the builder collects, and what compiling works out.
//
// Compiling takes four passes over a copy. `check` finds each value's producer and the errors that
// one rank can see; `order` matches transfers across the ranks and sorts all of their nodes;
// `schedule` deals this rank's into lanes and places events; `pack` lays out the intermediates.
#ifndef HETRA_GRAPH_DAG_H
#define HETRA_GRAPH_DAG_H

#include "comm/wire/description.h"
#include "hetra/graph.h"

#define HETRA_NAME_SIZE 64

// A constant has no role of the public ones.
#define HETRA_VALUE_CONSTANT ((hetra_value_role)0)

// A lane is a list of nodes that one stream runs in order. Without overlap all are in the first.
enum { HETRA_COMPUTE_LANE, HETRA_TRANSFER_LANE, HETRA_LANES };

static inline const char *hetra_lane_name(int32_t lane) { return lane ? "transfers" : "compute"; }

typedef struct hetra_dag_value {
  char name[HETRA_NAME_SIZE];
  hetra_value_role role;
  hetra_view view;  // a constant's, with a reference to its storage; otherwise dense, with no data
  int64_t bytes;
  int32_t producer;  // check
  int64_t offset;    // pack
} hetra_dag_value;

typedef struct hetra_dag_node {
  char name[HETRA_NAME_SIZE];
  hetra_node spec;
  int32_t first_edge, edge_count;  // check: those that end here
  int64_t precedence;              // order: rises along every edge, and is the same on every rank
  // schedule
  int32_t lane, place;
  int32_t knows;    // the last place in the other lane that has finished when this starts, or -1
  int32_t awaits;   // the event that it waits for first, or -1
  int32_t signals;  // the event that is recorded after it, or -1
} hetra_dag_node;

typedef struct hetra_edge {
  int32_t from, to;
} hetra_edge;

typedef struct hetra_dag {
  hetra_device device;
  hetra_group *group;       // a reference, or NULL
  hetra_dag_value *values;  // value v is at v - 1
  hetra_dag_node *nodes;
  hetra_edge *edges;  // the dependencies that were added; after `check` all, sorted by their ends
  int64_t value_count, node_count, edge_count;
  int64_t value_capacity, node_capacity, edge_capacity;

  bool any_transfers;  // order: on any rank
  // schedule
  int32_t *sequence;  // the nodes, in an order that is safe to run or to submit
  int32_t *lanes[HETRA_LANES];
  int32_t lane_length[HETRA_LANES];
  int32_t event_count;
  int64_t arena_bytes;  // pack
} hetra_dag;

struct hetra_graph_builder {
  hetra_dag dag;
};

// Free `copy` whether or not this succeeds.
HETRA_MUST_CHECK hetra_status hetra_dag_copy(const hetra_dag *dag, hetra_dag *copy);
void hetra_dag_free(hetra_dag *dag);
HETRA_MUST_CHECK hetra_status hetra_dag_add_edge(hetra_dag *dag, int32_t from, int32_t to);

HETRA_MUST_CHECK hetra_status hetra_dag_check(hetra_dag *dag);
// Collective. A rank that has `failed` already still calls, so that all fail with its message.
HETRA_MUST_CHECK hetra_status hetra_dag_order(hetra_dag *dag, hetra_status failed);
// Collective likewise: fails on all ranks if it has `failed` on any.
HETRA_MUST_CHECK hetra_status hetra_dag_agree(const hetra_dag *dag, hetra_status failed);
HETRA_MUST_CHECK hetra_status hetra_dag_schedule(hetra_dag *dag, bool overlap);
HETRA_MUST_CHECK hetra_status hetra_dag_pack(hetra_dag *dag);

static inline int32_t hetra_dag_rank(const hetra_dag *dag) {
  return dag->group ? hetra_group_rank(dag->group) : 0;
}
static inline int32_t hetra_dag_ranks(const hetra_dag *dag) {
  return dag->group ? hetra_group_size(dag->group) : 1;
}

// NULL for no value.
static inline hetra_dag_value *hetra_dag_value_of(const hetra_dag *dag, hetra_value value) {
  return value ? &dag->values[value - 1] : NULL;
}

static inline bool hetra_node_is_transfer(const hetra_dag_node *node) {
  return node->spec.kind >= HETRA_NODE_ALL_REDUCE;
}

// What is the same for every node of a kind.
typedef struct hetra_kind {
  const char *name;
  int32_t least_inputs, most_inputs, least_outputs, most_outputs;
  hetra_collective collective;  // 0 for computation
} hetra_kind;

// NULL if it is not one.
const hetra_kind *hetra_kind_of(hetra_node_kind kind);

// Visits the node at the start of each edge that ends at `node`.
#define HETRA_FOR_PREDECESSORS(other, dag, node)          \
  for (int32_t edge_ = (node)->first_edge, other;         \
       edge_ < (node)->first_edge + (node)->edge_count && \
       ((other = (dag)->edges[edge_].from), true);        \
       edge_++)

#endif
