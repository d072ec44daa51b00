#include "graph/world.h"

#include <stdio.h>

#include "base/os/heap.h"
#include "comm/group/call.h"
#include "hetra/collectives.h"
#include "hetra/fusion.h"

typedef struct graph_size {
  int32_t nodes, edges;
  int32_t status;
  char message[500];
} graph_size;

static hetra_vertex outline(const hetra_dag *dag, const hetra_dag_node *node, int32_t rank) {
  hetra_vertex vertex = {.rank = rank};
  memcpy(vertex.name, node->name, sizeof vertex.name);
  const hetra_node *spec = &node->spec;
  hetra_collective collective = hetra_kind_of(spec->kind)->collective;
  const hetra_dag_value *data =
      hetra_dag_value_of(dag, spec->inputs[0] ? spec->inputs[0] : spec->outputs[0]);
  vertex.call.collective = (uint8_t)collective;
  if (collective && data) vertex.call = hetra_description_of(collective, &data->view);
  if (spec->kind == HETRA_NODE_ALL_REDUCE_NORM)
    vertex.call.pattern = HETRA_PATTERN_RESIDUAL_RMS_NORM;
  if (spec->kind == HETRA_NODE_BROADCAST || hetra_is_message(collective))
    vertex.call.root = spec->peer;
  if (hetra_is_message(collective)) vertex.tag = spec->tag;
  return vertex;
}

// In place, with `size` bytes for each rank.
static hetra_status all_gather(const hetra_dag *dag, void *all, size_t size) {
  if (!dag->group) return HETRA_OK;
  hetra_stream *stream;
  HETRA_TRY(hetra_host_stream(dag->device, &stream));
  char *own = (char *)all + (size_t)hetra_group_rank(dag->group) * size;
  hetra_view input = hetra_view_1d(own, HETRA_U8, (int64_t)size);
  hetra_view output = hetra_view_2d(all, HETRA_U8, hetra_group_size(dag->group), (int64_t)size);
  input.device = output.device = stream->device;
  return hetra_all_gather(dag->group, &input, &output, stream);
}

// Each rank's part is padded to the largest, and is moved down over the padding afterwards.
static hetra_status gather_parts(const hetra_dag *dag, const graph_size *counts,
                                 hetra_world *world) {
  int32_t rank = hetra_dag_rank(dag);
  int64_t nodes = 0, edges = 0;
  for (int32_t i = 0; i < world->ranks; i++) {
    world->first[i + 1] = world->first[i] + counts[i].nodes;
    nodes = hetra_max(nodes, counts[i].nodes);
    edges = hetra_max(edges, counts[i].edges);
  }
  world->vertices = HETRA_NEW_ARRAY(hetra_vertex, world->ranks * nodes);
  world->edges = HETRA_NEW_ARRAY(hetra_edge, world->ranks * edges);
  world->merged = HETRA_NEW_ARRAY(int32_t, world->first[world->ranks]);
  if (!world->vertices || !world->edges || !world->merged) return HETRA_ERROR_OUT_OF_MEMORY;

  for (int64_t i = 0; i < dag->node_count; i++) {
    world->vertices[rank * nodes + i] = outline(dag, &dag->nodes[i], rank);
  }
  for (int64_t i = 0, first = world->first[rank]; i < dag->edge_count; i++) {
    world->edges[rank * edges + i] =
        (hetra_edge){(int32_t)first + dag->edges[i].from, (int32_t)first + dag->edges[i].to};
  }
  HETRA_TRY(all_gather(dag, world->vertices, (size_t)nodes * sizeof(hetra_vertex)));
  HETRA_TRY(all_gather(dag, world->edges, (size_t)edges * sizeof(hetra_edge)));
  for (int32_t i = 0; i < world->ranks; i++) {
    memmove(&world->vertices[world->first[i]], &world->vertices[i * nodes],
            (size_t)counts[i].nodes * sizeof(hetra_vertex));
    memmove(&world->edges[world->edge_count], &world->edges[i * edges],
            (size_t)counts[i].edges * sizeof(hetra_edge));
    world->edge_count += counts[i].edges;
  }
  return HETRA_OK;
}

static hetra_status gather_sizes(const hetra_dag *dag, hetra_status failed, graph_size *counts) {
  graph_size own = {(int32_t)dag->node_count, (int32_t)dag->edge_count, (int32_t)failed};
  if (failed) snprintf(own.message, sizeof own.message, "%s", hetra_error_message());
  counts[hetra_dag_rank(dag)] = own;
  HETRA_TRY(all_gather(dag, counts, sizeof own));
  for (int32_t rank = 0; rank < hetra_dag_ranks(dag); rank++) {
    if (!counts[rank].status) continue;
    hetra_status status = (hetra_status)counts[rank].status;
    return dag->group ? HETRA_FAIL(status, "in rank %d's graph, %s", rank, counts[rank].message)
                      : HETRA_FAIL(status, "%s", counts[rank].message);
  }
  return HETRA_OK;
}

hetra_status hetra_dag_agree(const hetra_dag *dag, hetra_status failed) {
  graph_size counts[HETRA_MAX_GROUP_SIZE];
  return gather_sizes(dag, failed, counts);
}

hetra_status hetra_world_gather(const hetra_dag *dag, hetra_status failed, hetra_world *world) {
  *world = (hetra_world){.ranks = hetra_dag_ranks(dag)};
  graph_size counts[HETRA_MAX_GROUP_SIZE] = {0};
  HETRA_TRY(gather_sizes(dag, failed, counts));
  return gather_parts(dag, counts, world);
}

void hetra_world_free(hetra_world *world) {
  hetra_heap_free(world->merged);
  hetra_heap_free(world->edges);
  hetra_heap_free(world->vertices);
}
