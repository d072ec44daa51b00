#include "graph/graph.h"

#include "base/os/fork.h"
#include "base/os/heap.h"
#include "base/util/sized.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/group/call.h"
#include "future/future.h"
#include "hetra/guard.h"
#include "hetra/trace.h"

#define DEFAULT_IN_FLIGHT 4
#define MOST_IN_FLIGHT 1024

static hetra_status read_options(const hetra_graph_options *given, hetra_graph_options *options) {
  if (given) {
    HETRA_TRY(HETRA_SIZED_READ(hetra_graph_options, no_overlap, given, options));
  }
  if (options->max_in_flight == 0) options->max_in_flight = DEFAULT_IN_FLIGHT;
  if (options->max_in_flight > 0 && options->max_in_flight <= MOST_IN_FLIGHT) return HETRA_OK;
  return HETRA_INVALID("max_in_flight is %d; it must be from 1 to %d", options->max_in_flight,
                       MOST_IN_FLIGHT);
}

// Returns how many there are.
static int32_t list_role(const hetra_dag *dag, hetra_value_role role, int32_t *indices) {
  int32_t count = 0;
  for (int32_t i = 0; i < dag->value_count; i++) {
    if (dag->values[i].role == role) indices[count++] = i;
  }
  return count;
}

static hetra_status list_arguments(hetra_graph *graph) {
  const hetra_dag *dag = &graph->dag;
  int32_t *next = graph->arguments = HETRA_NEW_ARRAY(int32_t, dag->value_count);
  if (!next) return HETRA_ERROR_OUT_OF_MEMORY;
  next += graph->input_count = list_role(dag, HETRA_VALUE_INPUT, next);
  next += graph->output_count = list_role(dag, HETRA_VALUE_OUTPUT, next);
  graph->constant_count = list_role(dag, HETRA_VALUE_CONSTANT, next);
  graph->spans = HETRA_NEW_ARRAY(hetra_span, next + graph->constant_count - graph->arguments);
  return graph->spans ? HETRA_OK : HETRA_ERROR_OUT_OF_MEMORY;
}

static hetra_status create_streams(hetra_graph *graph) {
  hetra_device device = graph->dag.device;
  hetra_stream *host;
  HETRA_TRY(hetra_host_stream(device, &host));
  hetra_stream *first;
  HETRA_TRY(hetra_default_stream(device, &first));
  // A device's own host functions may not drive the device, so there a CPU stream does.
  bool needs_driver = !first->is_inline;
  int lanes = graph->dag.lane_length[HETRA_TRANSFER_LANE] ? HETRA_LANES : needs_driver;
  for (int lane = 0; lane < HETRA_LANES; lane++) graph->device_streams[lane] = first;
  for (int lane = 0; lane < lanes; lane++) {
    if (needs_driver && first->table->stream_create) {
      HETRA_TRY(hetra_stream_create(device, 0, &graph->device_streams[lane]));
    }
    HETRA_TRY(hetra_stream_create(host->device, 0, &graph->lanes[lane]));
    HETRA_TRY(hetra_trace_name_stream(graph->lanes[lane], hetra_lane_name(lane)));
  }
  return HETRA_OK;
}

static hetra_status create_frame(hetra_graph *graph, hetra_frame *frame) {
  const hetra_dag *dag = &graph->dag;
  frame->graph = graph;
  frame->events = HETRA_NEW_ARRAY(hetra_event *, dag->event_count + 1);
  frame->views = HETRA_NEW_ARRAY(hetra_view, dag->value_count);
  frame->poisoned = HETRA_NEW_ARRAY(bool, dag->node_count);
  if (!frame->events || !frame->views || !frame->poisoned) return HETRA_ERROR_OUT_OF_MEMORY;
  hetra_stream *host;
  HETRA_TRY(hetra_host_stream(dag->device, &host));
  for (int32_t i = 0; i <= dag->event_count; i++) {
    HETRA_TRY(hetra_event_create(0, &frame->events[i]));
    // An event's first record is the one that allocates.
    hetra_stream *stream = i < dag->event_count ? host : graph->device_streams[0];
    if (graph->lanes[0] && stream->table->event_create)
      HETRA_TRY(hetra_event_record(frame->events[i], stream));
  }

  // The allocator may hand out memory that earlier work on the current stream still uses.
  HETRA_SCOPED_STREAM_GUARD(guard);
  HETRA_TRY(hetra_stream_guard_enter(&guard, graph->device_streams[0]));
  HETRA_TRY(hetra_tensor_create(dag->device, HETRA_U8, 1, &dag->arena_bytes, &frame->arena));
  const hetra_view *arena = hetra_tensor_view(frame->arena);
  for (int64_t i = 0; i < dag->value_count; i++) {
    hetra_view *view = &frame->views[i];
    *view = dag->values[i].view;
    if (dag->values[i].role != HETRA_VALUE_INTERMEDIATE) continue;
    view->data = arena->data;
    view->storage = arena->storage;
    view->offset = arena->offset + dag->values[i].offset;
  }
  return HETRA_OK;
}

static void free_frame(hetra_frame *frame, int32_t event_count) {
  hetra_future_release(frame->future);
  hetra_tensor_release(frame->arena);
  for (int32_t i = 0; frame->events && i <= event_count; i++) hetra_event_release(frame->events[i]);
  hetra_heap_free(frame->poisoned);
  hetra_heap_free(frame->views);
  hetra_heap_free(frame->events);
}

// Spare futures are pooled, so the pool must cover every live graph. Returns their new total.
static int32_t claim_futures(int32_t frames) {
  static _Atomic int32_t claimed;
  // For each frame, its own, the table's, and one each on its way in and on its way out.
  return atomic_fetch_add(&claimed, 4 * frames) + 4 * frames;
}

// Grows the table to its full size now, so that no run has to.
static hetra_status create_table(hetra_graph *graph, int32_t entries) {
  HETRA_TRY(hetra_future_table_create(&graph->futures));
  hetra_future *filler;
  HETRA_TRY(hetra_future_resolved(NULL, &filler));
  hetra_status status = HETRA_OK;
  for (int32_t id = 0; id < entries && status == HETRA_OK; id++) {
    status = hetra_future_table_add(graph->futures, id, filler);
  }
  hetra_future_table_clear(graph->futures);
  hetra_future_release(filler);
  return status;
}

// All that can fail on this rank alone, once the ranks have agreed on the order.
static hetra_status prepare(hetra_graph *graph, const hetra_graph_options *options) {
  HETRA_TRY(hetra_dag_schedule(&graph->dag, !options->no_overlap));
  HETRA_TRY(hetra_dag_pack(&graph->dag));
  HETRA_TRY(list_arguments(graph));
  HETRA_TRY(create_streams(graph));
  HETRA_TRY(create_table(graph, options->max_in_flight + 1));
  graph->frames = HETRA_NEW_ARRAY(hetra_frame, options->max_in_flight);
  if (!graph->frames) return HETRA_ERROR_OUT_OF_MEMORY;
  graph->frame_count = options->max_in_flight;
  HETRA_TRY(hetra_promise_reserve(claim_futures(graph->frame_count)));
  for (int32_t i = 0; i < graph->frame_count; i++)
    HETRA_TRY(create_frame(graph, &graph->frames[i]));
  return HETRA_OK;
}

static hetra_status connect_ranks(hetra_graph *graph) {
  HETRA_TRY(hetra_group_duplicate(graph->dag.group, &graph->group));
  hetra_workspace_options options = {sizeof options, .device = &graph->dag.device};
  return hetra_workspace_create(graph->group,
                                graph->dag.device.type == HETRA_DEVICE_CPU ? &options : NULL,
                                &graph->workspace);
}

// A rank that cannot take part in the next collective reports its failure by aborting the group.
static hetra_status abandon(const hetra_dag *dag, hetra_status status) {
  char cause[HETRA_MESSAGE_SIZE] = "";
  hetra_append(cause, sizeof cause, "compiling a graph failed: %s", hetra_error_message());
  hetra_group_abort(dag->group, cause);
  return HETRA_FAIL(status, "%s", cause);
}

static hetra_status compile(hetra_graph *graph, const hetra_dag *source,
                            const hetra_graph_options *given) {
  hetra_graph_options options = {0};
  hetra_status status = hetra_dag_copy(source, &graph->dag);
  if (status == HETRA_OK) status = read_options(given, &options);
  if (status == HETRA_OK) status = hetra_dag_check(&graph->dag);
  status = hetra_dag_order(&graph->dag, status);
  if (status != HETRA_OK)
    return status == HETRA_ERROR_OUT_OF_MEMORY ? abandon(source, status) : status;
  HETRA_TRY(hetra_dag_agree(&graph->dag, prepare(graph, &options)));
  if (graph->dag.any_transfers) status = connect_ranks(graph);
  return status == HETRA_OK ? status : abandon(source, status);
}

hetra_status hetra_graph_compile(const hetra_graph_builder *builder,
                                 const hetra_graph_options *options, hetra_graph **graph) {
  HETRA_REQUIRE(builder);
  HETRA_REQUIRE(graph);
  hetra_graph *created = HETRA_NEW(hetra_graph);
  if (!created) return abandon(&builder->dag, HETRA_ERROR_OUT_OF_MEMORY);
  atomic_init(&created->references, 1);
  created->generation = hetra_fork_generation();
  hetra_status status = compile(created, &builder->dag, options);
  if (status == HETRA_OK) {
    *graph = created;
  } else {
    hetra_graph_release(created);
  }
  return status;
}

hetra_graph *hetra_graph_retain(hetra_graph *graph) {
  if (graph) hetra_reference_add(&graph->references);
  return graph;
}

void hetra_graph_release(hetra_graph *graph) {
  if (!graph || !hetra_reference_drop(&graph->references)) return;
  hetra_future_table_destroy(graph->futures);
  for (int32_t i = 0; i < graph->frame_count; i++)
    free_frame(&graph->frames[i], graph->dag.event_count);
  claim_futures(-graph->frame_count);
  hetra_heap_free(graph->frames);
  for (int lane = 0; lane < HETRA_LANES; lane++) hetra_stream_release(graph->lanes[lane]);
  for (int lane = 0; lane < HETRA_LANES; lane++) hetra_stream_release(graph->device_streams[lane]);
  hetra_workspace_release(graph->workspace);
  hetra_group_release(graph->group);
  hetra_heap_free(graph->spans);
  hetra_heap_free(graph->arguments);
  hetra_dag_free(&graph->dag);
  hetra_heap_free(graph);
}

hetra_status hetra_graph_get_info(const hetra_graph *graph, hetra_graph_info *info) {
  HETRA_REQUIRE(graph);
  hetra_graph_info ours = {.streams = !!graph->lanes[0] + !!graph->lanes[1],
                           .events = graph->dag.event_count,
                           .intermediate_bytes = graph->dag.arena_bytes};
  return HETRA_SIZED_WRITE(hetra_graph_info, intermediate_bytes, &ours, info);
}

hetra_future_table *hetra_graph_futures(hetra_graph *graph) {
  return graph ? graph->futures : NULL;
}
