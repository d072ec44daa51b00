// Submitting a run, and its tasks.
#include "base/os/fork.h"
#include "comm/group/group.h"
#include "comm/group/queued.h"
#include "comm/sync/health.h"
#include "future/future.h"
#include "graph/graph.h"
#include "hetra/trace.h"
#include "memory/storage.h"
#include "runtime/stream.h"
#include "tensor/tensor.h"

// ---- On the lanes

// A stretch is consecutive nodes of a lane, with no event between them.
typedef struct stretch {
  hetra_frame *frame;
  int32_t lane, begin, end;
} stretch;

// The graph whose nodes this thread is running. Another run of it would wait for this thread.
static HETRA_THREAD_LOCAL const hetra_graph *entered;

// Takes this thread's message.
static HETRA_COLD void fail(hetra_frame *frame, hetra_status status) {
  hetra_failure *failure = hetra_failure_capture(status), *none = NULL;
  if (!atomic_compare_exchange_strong(&frame->failure, &none, failure)) {
    hetra_failure_release(failure);
  } else if (frame->graph->group) {
    // The graph's own group first, for which the peers are waiting.
    hetra_group_abort(frame->graph->group, hetra_error_message());
    hetra_ignore(hetra_failure_raise(failure));
    hetra_group_abort(frame->graph->dag.group, hetra_error_message());
  }
}

static HETRA_COLD void cancel(hetra_frame *frame, hetra_status status) {
  atomic_store(&frame->cancelled, true);
  fail(frame, HETRA_FAIL(status, "the graph could not run: %s", hetra_error_message()));
}

static void run_node(hetra_frame *frame, int32_t index) {
  const hetra_dag *dag = &frame->graph->dag;
  const hetra_dag_node *node = &dag->nodes[index];
  // A cancelled run may lack the events that make reading the other lane's flags safe.
  bool poisoned = atomic_load(&frame->cancelled);
  HETRA_FOR_PREDECESSORS (other, dag, node) poisoned = poisoned || frame->poisoned[other];
  if (!poisoned) {
    hetra_trace_begin(node->name);
    hetra_status status = hetra_node_run(frame, node);
    hetra_trace_end();
    poisoned = status != HETRA_OK;
    if (poisoned)
      fail(frame, HETRA_FAIL(status, "node \"%s\" failed: %s", node->name, hetra_error_message()));
  }
  frame->poisoned[index] = poisoned;
}

static void await_previous(const hetra_frame *frame) {
  if (!frame->previous) return;
  hetra_ignore(hetra_future_synchronize(frame->previous, HETRA_NO_TIMEOUT, NULL));
}

static hetra_status run_stretch(void *argument) {
  const stretch *s = argument;
  hetra_frame *frame = s->frame;
  const hetra_dag *dag = &frame->graph->dag;
  if (s->begin == 0) {
    // On the host rather than the stream, to which the caller's failure would stick.
    hetra_status started =
        frame->awaits_start ? hetra_event_synchronize(frame->events[dag->event_count]) : HETRA_OK;
    if (started != HETRA_OK) cancel(frame, started);
    await_previous(frame);
  }
  const hetra_graph *outer = entered;
  entered = frame->graph;
  for (int32_t place = s->begin; place < s->end; place++)
    run_node(frame, dag->lanes[s->lane][place]);
  entered = outer;
  return HETRA_OK;
}

static hetra_storage *argument_storage(const hetra_frame *frame, int32_t index) {
  return frame->views[frame->graph->arguments[index]].storage;
}

// Finishing the future frees the frame, so that comes last.
static void drop_task(hetra_frame *frame) {
  if (!hetra_reference_drop(&frame->tasks)) return;
  hetra_graph *graph = frame->graph;
  for (int32_t i = 0; i < graph->input_count + graph->output_count; i++) {
    if (argument_storage(frame, i)) hetra_storage_release(argument_storage(frame, i));
  }
  hetra_future_release(frame->previous);
  hetra_future *future = hetra_future_retain(frame->future);
  hetra_failure *failure = atomic_load(&frame->failure);
  hetra_drain_epoch epoch = frame->epoch;
  hetra_group *group = epoch ? graph->dag.group : NULL;
  hetra_graph_release(graph);
  if (group) hetra_group_end_work(group, epoch, hetra_failure_raise(failure));
  hetra_promise_finish(future, failure);
  hetra_future_release(future);
}

static void finish_stretch(void *argument, hetra_status outcome) {
  hetra_frame *frame = ((stretch *)argument)->frame;
  if (outcome != HETRA_OK) {
    cancel(frame, outcome);
    await_previous(frame);  // the next run waits only for this one
  }
  drop_task(frame);
}

// ---- Submitting

// Queues the lane's nodes up to `end`. A failure reaches the frame through finish_stretch.
static void flush(stretch *pending, int32_t end, hetra_stream *stream) {
  pending->end = end;
  assert(pending->begin <= end && end <= pending->frame->graph->dag.lane_length[pending->lane]);
  hetra_reference_add(&pending->frame->tasks);
  hetra_ignore(hetra_stream_submit_named(stream, NULL, (hetra_task){run_stretch, finish_stretch},
                                         pending, sizeof *pending));
  pending->begin = end;
}

static hetra_status submit_lanes(hetra_frame *frame, stretch *pending) {
  const hetra_graph *graph = frame->graph;
  for (int64_t i = 0; i < graph->dag.node_count; i++) {
    const hetra_dag_node *node = &graph->dag.nodes[graph->dag.sequence[i]];
    hetra_stream *stream = graph->lanes[node->lane];
    stretch *own = &pending[node->lane];
    if (node->awaits >= 0) {
      if (own->begin < node->place) flush(own, node->place, stream);
      HETRA_TRY(hetra_stream_wait_event(stream, frame->events[node->awaits]));
    }
    if (node->signals >= 0) {
      flush(own, node->place + 1, stream);
      HETRA_TRY(hetra_event_record(frame->events[node->signals], stream));
    }
  }
  return HETRA_OK;
}

static hetra_status mark_start(hetra_frame *frame, hetra_stream *stream) {
  bool idle;
  HETRA_TRY(hetra_stream_query(stream, &idle));
  if (idle) return HETRA_OK;
  if (!stream->table->event_create) return hetra_stream_synchronize(stream);
  frame->awaits_start = true;
  return hetra_event_record(frame->events[frame->graph->dag.event_count], stream);
}

static void submit(hetra_frame *frame, hetra_stream *stream) {
  const hetra_graph *graph = frame->graph;
  stretch pending[HETRA_LANES] = {{frame, HETRA_COMPUTE_LANE}, {frame, HETRA_TRANSFER_LANE}};
  if (!graph->lanes[0]) {
    flush(pending, graph->dag.lane_length[0], stream);
    return;
  }
  hetra_status status = mark_start(frame, stream);
  if (status == HETRA_OK) status = submit_lanes(frame, pending);
  if (status != HETRA_OK) cancel(frame, status);
  // Each lane ends with a task, even an empty one, so the run ends only when both lanes have.
  for (int lane = 0; lane < HETRA_LANES && graph->lanes[lane]; lane++) {
    flush(&pending[lane], graph->dag.lane_length[lane], graph->lanes[lane]);
  }
}

// The latest frame if it is free, for its memory is the warmest; otherwise the next, once it is.
static hetra_frame *take_frame(hetra_graph *graph) {
  hetra_future *latest = graph->frames[graph->latest].future;
  if (latest && !hetra_future_is_done(latest))
    graph->latest = (graph->latest + 1) % graph->frame_count;
  hetra_frame *frame = &graph->frames[graph->latest];
  if (frame->future) hetra_ignore(hetra_future_synchronize(frame->future, HETRA_NO_TIMEOUT, NULL));
  // Lanes keep runs in order by themselves, but the caller's streams may differ from run to run.
  bool follows = !graph->lanes[0] && latest && !hetra_future_is_done(latest);
  frame->previous = follows ? hetra_future_retain(latest) : NULL;
  hetra_future_release(frame->future);
  return frame;
}

static hetra_status start(hetra_graph *graph, hetra_run_arguments given, hetra_stream *stream,
                          hetra_future *future) {
  HETRA_TRY(hetra_future_table_add(graph->futures, graph->runs, future));
  hetra_future_table_remove(graph->futures, graph->runs++ - graph->frame_count);
  hetra_frame *frame = take_frame(graph);
  assert(atomic_load(&frame->tasks) == 0);
  frame->future = hetra_future_retain(future);
  frame->awaits_start = false;
  // Relaxed: submitting a task publishes them.
  atomic_store_explicit(&frame->tasks, 1, memory_order_relaxed);
  atomic_store_explicit(&frame->failure, NULL, memory_order_relaxed);
  atomic_store_explicit(&frame->cancelled, false, memory_order_relaxed);
  for (int32_t i = 0; i < graph->input_count + graph->output_count; i++) {
    const hetra_view *view = hetra_run_argument(graph, given, i);
    frame->views[graph->arguments[i]] = *view;
    if (!view->storage) continue;
    hetra_storage_retain(view->storage);
    if (i >= graph->input_count) hetra_storage_bump_version(view->storage);
  }
  hetra_graph_retain(graph);
  bool is_queued = graph->group && (graph->lanes[0] || !stream->is_inline);
  frame->epoch = is_queued ? hetra_group_begin_work(graph->dag.group) : 0;
  submit(frame, stream);
  drop_task(frame);
  // The nodes need the device's only stream, which the caller might next make wait for them.
  if (!stream->table->stream_create && !(stream->table->flags & HETRA_BACKEND_SYNCHRONOUS)) {
    hetra_ignore(hetra_future_synchronize(future, HETRA_NO_TIMEOUT, NULL));
  }
  return HETRA_OK;
}

static hetra_status check_run(const hetra_graph *graph, hetra_run_arguments given,
                              int32_t input_count, int32_t output_count) {
  if (graph->generation != hetra_fork_generation()) {
    return HETRA_FAIL(HETRA_ERROR_INVALID_STATE,
                      "the graph was inherited through fork; compile another in this process");
  }
  if (entered == graph) {
    return HETRA_FAIL(HETRA_ERROR_BUSY, "a graph's own function cannot run it");
  }
  if (input_count != graph->input_count || output_count != graph->output_count) {
    return HETRA_INVALID("the run has %d inputs and %d outputs, but the graph has %d and %d",
                         input_count, output_count, graph->input_count, graph->output_count);
  }
  if ((input_count && !given.inputs) || (output_count && !given.outputs)) {
    return HETRA_INVALID("hetra_graph_run: inputs or outputs is NULL");
  }
  return graph->group ? hetra_channel_check_open(&graph->dag.group->channel) : HETRA_OK;
}

hetra_status hetra_graph_run(hetra_graph *graph, int32_t input_count, const hetra_view *inputs,
                             int32_t output_count, const hetra_view *outputs, hetra_stream *stream,
                             hetra_future **future) {
  HETRA_REQUIRE(graph);
  hetra_run_arguments given = {inputs, outputs};
  HETRA_TRY(check_run(graph, given, input_count, output_count));
  HETRA_TRY(hetra_stream_resolve_on(graph->dag.device, &stream));
  HETRA_TRY(hetra_stream_refuse_capture(stream, "a run of one of Hetra's graphs"));
  // This acquire, and the release below, hand the frames from one caller to the next.
  if (atomic_exchange_explicit(&graph->submitting, true, memory_order_acquire)) {
    return HETRA_FAIL(HETRA_ERROR_BUSY, "another call is submitting a run of this graph");
  }
  hetra_future *promise = NULL;
  hetra_status status = hetra_run_check_arguments(graph, given);
  if (status == HETRA_OK) status = hetra_promise_create(&promise);
  if (status == HETRA_OK) status = start(graph, given, stream, promise);
  atomic_store_explicit(&graph->submitting, false, memory_order_release);
  if (status == HETRA_OK && future) {
    *future = promise;
    return HETRA_OK;
  }
  // Without a future, only the stream can tell the caller of a failure.
  if (status == HETRA_OK) status = hetra_future_wait(promise, stream, NULL);
  hetra_future_release(promise);
  return status;
}
