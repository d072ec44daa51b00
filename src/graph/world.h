// Every rank's graph in outline, as one numbered list of vertices. Each rank builds the same one,
// and so comes to the same order or the same error with no further communication.
#ifndef HETRA_GRAPH_WORLD_H
#define HETRA_GRAPH_WORLD_H

#include "graph/dag.h"

typedef struct hetra_vertex {
  char name[HETRA_NAME_SIZE];
  hetra_description call;  // all zeros for computation; `root` is a send's or a receive's peer
  int32_t rank, tag;
} hetra_vertex;

typedef struct hetra_world {
  int32_t ranks;
  int32_t first[HETRA_MAX_GROUP_SIZE + 1];  // each rank's first vertex, and then the total
  hetra_vertex *vertices;
  hetra_edge *edges;
  int32_t edge_count;
  int32_t *merged;  // for each vertex, the one that stands for it and the transfers that it meets
} hetra_world;

// Collective; see hetra_dag_order. Free the world whether or not it succeeds.
HETRA_MUST_CHECK hetra_status hetra_world_gather(const hetra_dag *dag, hetra_status failed,
                                                 hetra_world *world);
void hetra_world_free(hetra_world *world);

// Fills `merged`, or names a transfer that meets nothing or the wrong thing.
HETRA_MUST_CHECK hetra_status hetra_world_match(hetra_world *world);

#endif
