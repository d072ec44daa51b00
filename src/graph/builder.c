#include <stdio.h>

#include "base/os/heap.h"
#include "base/util/sized.h"
#include "graph/dag.h"
#include "memory/storage.h"
#include "tensor/view.h"

// So that the nodes and edges of a whole group can be numbered in 32 bits.
#define MAX_ITEMS (1 << 20)

const hetra_kind *hetra_kind_of(hetra_node_kind kind) {
  static const hetra_kind kinds[] = {
      [HETRA_NODE_FUNCTION] = {"function", 0, HETRA_MAX_NODE_VALUES, 0, HETRA_MAX_NODE_VALUES},
      [HETRA_NODE_COPY] = {"copy", 1, 1, 1, 1},
      [HETRA_NODE_ADD_RMS_NORM] = {"add + RMSNorm", 2, 3, 1, 2},
      [HETRA_NODE_ALL_REDUCE] = {"all-reduce", 1, 1, 1, 1, HETRA_COLLECTIVE_ALL_REDUCE},
      [HETRA_NODE_ALL_REDUCE_NORM] = {"all-reduce + RMSNorm", 2, 3, 1, 2,
                                      HETRA_COLLECTIVE_ALL_REDUCE},
      [HETRA_NODE_ALL_GATHER] = {"all-gather", 1, 1, 1, 1, HETRA_COLLECTIVE_ALL_GATHER},
      [HETRA_NODE_BROADCAST] = {"broadcast", 0, 1, 1, 1, HETRA_COLLECTIVE_BROADCAST},
      [HETRA_NODE_BARRIER] = {"barrier", 0, 0, 0, 0, HETRA_COLLECTIVE_BARRIER},
      [HETRA_NODE_SEND] = {"send", 1, 1, 0, 0, HETRA_COLLECTIVE_SEND},
      [HETRA_NODE_RECEIVE] = {"receive", 0, 0, 1, 1, HETRA_COLLECTIVE_RECEIVE},
  };
  return (size_t)kind < HETRA_COUNT_OF(kinds) && kinds[kind].name ? &kinds[kind] : NULL;
}

static hetra_status make_room(void *items, int64_t *capacity, int64_t count, size_t size) {
  if (count <= MAX_ITEMS) return hetra_heap_reserve(items, capacity, count, size);
  return HETRA_FAIL(HETRA_ERROR_OVERFLOW, "a graph has at most %d each of values, nodes and edges",
                    MAX_ITEMS);
}

static hetra_status append_value(hetra_dag *dag, const hetra_dag_value *value) {
  HETRA_TRY(make_room(&dag->values, &dag->value_capacity, dag->value_count + 1, sizeof *value));
  dag->values[dag->value_count++] = *value;
  if (value->view.storage) hetra_storage_retain(value->view.storage);
  return HETRA_OK;
}

static hetra_status append_node(hetra_dag *dag, const hetra_dag_node *node) {
  HETRA_TRY(make_room(&dag->nodes, &dag->node_capacity, dag->node_count + 1, sizeof *node));
  dag->nodes[dag->node_count++] = *node;
  return HETRA_OK;
}

hetra_status hetra_dag_add_edge(hetra_dag *dag, int32_t from, int32_t to) {
  HETRA_TRY(make_room(&dag->edges, &dag->edge_capacity, dag->edge_count + 1, sizeof(hetra_edge)));
  dag->edges[dag->edge_count++] = (hetra_edge){from, to};
  return HETRA_OK;
}

hetra_status hetra_dag_copy(const hetra_dag *dag, hetra_dag *copy) {
  *copy = (hetra_dag){.device = dag->device, .group = hetra_group_retain(dag->group)};
  for (int64_t i = 0; i < dag->value_count; i++) HETRA_TRY(append_value(copy, &dag->values[i]));
  for (int64_t i = 0; i < dag->node_count; i++) HETRA_TRY(append_node(copy, &dag->nodes[i]));
  for (int64_t i = 0; i < dag->edge_count; i++) {
    HETRA_TRY(hetra_dag_add_edge(copy, dag->edges[i].from, dag->edges[i].to));
  }
  return HETRA_OK;
}

void hetra_dag_free(hetra_dag *dag) {
  for (int64_t i = 0; i < dag->value_count; i++) {
    if (dag->values[i].view.storage) hetra_storage_release(dag->values[i].view.storage);
  }
  for (int lane = 0; lane < HETRA_LANES; lane++) hetra_heap_free(dag->lanes[lane]);
  hetra_heap_free(dag->sequence);
  hetra_heap_free(dag->edges);
  hetra_heap_free(dag->nodes);
  hetra_heap_free(dag->values);
  hetra_group_release(dag->group);
}

hetra_status hetra_graph_builder_create(hetra_device device, hetra_group *group,
                                        hetra_graph_builder **builder) {
  HETRA_REQUIRE(builder);
  HETRA_TRY(hetra_device_check(device));
  hetra_graph_builder *created = HETRA_NEW(hetra_graph_builder);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  created->dag = (hetra_dag){.device = device, .group = hetra_group_retain(group)};
  *builder = created;
  return HETRA_OK;
}

void hetra_graph_builder_destroy(hetra_graph_builder *builder) {
  if (builder) hetra_dag_free(&builder->dag);
  hetra_heap_free(builder);
}

static hetra_status copy_name(const char *name, char copy[HETRA_NAME_SIZE]) {
  if (name && *name && snprintf(copy, HETRA_NAME_SIZE, "%s", name) < HETRA_NAME_SIZE)
    return HETRA_OK;
  return HETRA_INVALID("a name in a graph has 1 to %d bytes, unlike \"%s\"", HETRA_NAME_SIZE - 1,
                       name ? name : "");
}

static hetra_status add_value(hetra_dag *dag, const char *name, hetra_value_role role,
                              const hetra_view *view, hetra_value *value) {
  hetra_dag_value added = {.role = role, .view = *view, .producer = -1};
  HETRA_TRY(copy_name(name, added.name));
  HETRA_TRY(hetra_view_check_shape(name, view, &added.bytes));
  added.bytes *= hetra_dtype_size(view->dtype);
  HETRA_TRY(append_value(dag, &added));
  *value = (hetra_value)dag->value_count;
  return HETRA_OK;
}

hetra_status hetra_graph_add_value(hetra_graph_builder *builder, const char *name,
                                   hetra_value_role role, hetra_dtype dtype, int32_t rank,
                                   const int64_t *shape, hetra_value *value) {
  HETRA_REQUIRE(builder);
  HETRA_REQUIRE(value);
  if (role < HETRA_VALUE_INPUT || role > HETRA_VALUE_INTERMEDIATE) {
    return HETRA_INVALID("role is %d, which is not one", role);
  }
  hetra_view view = hetra_view_dense(NULL, dtype, rank, shape);
  view.device = builder->dag.device;
  return add_value(&builder->dag, name, role, &view, value);
}

hetra_status hetra_graph_add_constant(hetra_graph_builder *builder, const char *name,
                                      const hetra_view *view, hetra_value *value) {
  HETRA_REQUIRE(builder);
  HETRA_REQUIRE(name);
  HETRA_REQUIRE(value);
  hetra_extent extent;
  HETRA_TRY(hetra_view_check(name, view, &extent));
  if (!hetra_device_equal(view->device, builder->dag.device)) {
    return HETRA_INVALID("%s is on %s but the graph is on %s", name,
                         hetra_device_label(view->device).text,
                         hetra_device_label(builder->dag.device).text);
  }
  return add_value(&builder->dag, name, HETRA_VALUE_CONSTANT, view, value);
}

static hetra_status check_values(const hetra_dag *dag, const hetra_node *node, const char *side,
                                 const hetra_value *values, int32_t least, int32_t most) {
  for (int32_t i = 0; i < HETRA_MAX_NODE_VALUES; i++) {
    const char *fault = values[i] < 0 || values[i] > dag->value_count
                            ? "is not a value of this graph"
                        : !values[i] && i < least ? "is missing"
                        : values[i] && i >= most  ? "is one too many"
                                                  : NULL;
    if (!fault) continue;
    return HETRA_INVALID("node \"%s\" (%s): %s[%d] %s", node->name, hetra_kind_of(node->kind)->name,
                         side, i, fault);
  }
  return HETRA_OK;
}

hetra_status hetra_graph_add_node(hetra_graph_builder *builder, const hetra_node *node,
                                  int32_t *id) {
  HETRA_REQUIRE(builder);
  hetra_dag *dag = &builder->dag;
  hetra_dag_node added = {0};
  hetra_node *spec = &added.spec;
  HETRA_TRY(HETRA_SIZED_READ(hetra_node, context, node, spec));
  HETRA_TRY(copy_name(spec->name, added.name));
  const hetra_kind *kind = hetra_kind_of(spec->kind);
  if (!kind)
    return HETRA_INVALID("node \"%s\" has kind %d, which is not one", spec->name, spec->kind);
  if (spec->kind == HETRA_NODE_FUNCTION && !spec->function) {
    return HETRA_INVALID("node \"%s\" has no function", spec->name);
  }
  HETRA_TRY(check_values(dag, spec, "inputs", spec->inputs, kind->least_inputs, kind->most_inputs));
  HETRA_TRY(
      check_values(dag, spec, "outputs", spec->outputs, kind->least_outputs, kind->most_outputs));
  spec->name = NULL;
  HETRA_TRY(append_node(dag, &added));
  if (id) *id = (int32_t)dag->node_count - 1;
  return HETRA_OK;
}

hetra_status hetra_graph_add_dependency(hetra_graph_builder *builder, int32_t before,
                                        int32_t after) {
  HETRA_REQUIRE(builder);
  int64_t count = builder->dag.node_count;
  if (before < 0 || before >= count || after < 0 || after >= count) {
    return HETRA_INVALID("a dependency joins nodes %d and %d, but the graph has %" PRId64, before,
                         after, count);
  }
  return hetra_dag_add_edge(&builder->dag, before, after);
}
