// One order for all the ranks' nodes.
//
// Transfers that meet are merged into one vertex, as if each held all of its ranks until it was
// over. If what results has no cycle, then ranks that keep to any one topological order of it
// cannot deadlock, even with unbuffered sends. The order taken is by depth, the longest chain of
// nodes before each, which puts every transfer as early as its inputs allow.
#include "base/os/error.h"
#include "base/os/heap.h"
#include "graph/world.h"

typedef struct mark {
  int32_t depth;
  int32_t blocked;    // by this many edges from vertices not yet placed
  int32_t last_edge;  // 1 + the last edge that starts here; `earlier` chains the rest
  int32_t culprit;    // in a cycle, an edge that ends here and blocks it
} mark;

// Returns whether all were placed.
static bool find_depths(const hetra_world *world, mark *marks, int32_t *earlier, int32_t *queue) {
  int32_t total = world->first[world->ranks], placed = 0;
  for (int32_t i = 0; i < world->edge_count; i++) {
    mark *from = &marks[world->merged[world->edges[i].from]];
    earlier[i] = from->last_edge;
    from->last_edge = i + 1;
    marks[world->merged[world->edges[i].to]].blocked++;
  }
  for (int32_t i = 0; i < total; i++) {
    if (!marks[i].blocked) queue[placed++] = i;
  }
  for (int32_t next = 0; next < placed; next++) {
    const mark *from = &marks[queue[next]];
    for (int32_t edge = from->last_edge; edge; edge = earlier[edge - 1]) {
      int32_t to = world->merged[world->edges[edge - 1].to];
      marks[to].depth = (int32_t)hetra_max(marks[to].depth, from->depth + 1);
      if (--marks[to].blocked == 0) queue[placed++] = to;
    }
  }
  return placed == total;
}

static void name_vertex(const hetra_world *world, int32_t index, const char *joint, char *text) {
  const hetra_vertex *vertex = &world->vertices[index];
  hetra_append(text, HETRA_MESSAGE_SIZE, "%s\"%s\"", joint, vertex->name);
  if (world->ranks > 1) hetra_append(text, HETRA_MESSAGE_SIZE, " of rank %d", vertex->rank);
}

static hetra_status describe_cycle(const hetra_world *world, mark *marks) {
  int32_t at = 0;
  for (int32_t i = 0; i < world->edge_count; i++) {
    if (!marks[world->merged[world->edges[i].from]].blocked) continue;
    at = world->merged[world->edges[i].to];
    marks[at].culprit = i;
  }
  // Going back from any blocked vertex for as many steps as there are ends inside a cycle.
  for (int32_t i = 0; i < world->first[world->ranks]; i++) {
    at = world->merged[world->edges[marks[at].culprit].from];
  }
  char text[HETRA_MESSAGE_SIZE] = "";
  int32_t start = world->edges[marks[at].culprit].to;
  name_vertex(world, start, "", text);
  for (int32_t node = start;;) {
    int32_t needed = world->edges[marks[world->merged[node]].culprit].from;
    node = world->edges[marks[world->merged[needed]].culprit].to;
    name_vertex(world, needed, " needs ", text);
    if (node != needed) name_vertex(world, node, ", which meets ", text);
    if (node == start) break;
    hetra_append(text, sizeof text, ", which");
  }
  return HETRA_INVALID("the graph has a cycle: node %s", text);
}

static hetra_status sort_world(const hetra_world *world, hetra_dag *dag, mark *marks,
                               int32_t *scratch) {
  if (!find_depths(world, marks, scratch, scratch + world->edge_count))
    return describe_cycle(world, marks);
  int32_t first = world->first[hetra_dag_rank(dag)];
  for (int32_t i = 0; i < dag->node_count; i++) {
    int32_t vertex = world->merged[first + i];
    dag->nodes[i].precedence = (int64_t)marks[vertex].depth << 32 | vertex;
  }
  for (int32_t i = 0; i < world->first[world->ranks]; i++) {
    dag->any_transfers |= world->vertices[i].call.collective != 0;
  }
  return HETRA_OK;
}

hetra_status hetra_dag_order(hetra_dag *dag, hetra_status failed) {
  hetra_world world;
  hetra_status status = hetra_world_gather(dag, failed, &world);
  if (status == HETRA_OK) status = hetra_world_match(&world);
  if (status == HETRA_OK) {
    int32_t total = world.first[world.ranks];
    mark *marks = HETRA_NEW_ARRAY(mark, total);
    int32_t *scratch = HETRA_NEW_ARRAY(int32_t, world.edge_count + total);
    status = marks && scratch ? sort_world(&world, dag, marks, scratch) : HETRA_ERROR_OUT_OF_MEMORY;
    hetra_heap_free(scratch);
    hetra_heap_free(marks);
  }
  hetra_world_free(&world);
  return status;
}
