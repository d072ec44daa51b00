// A compiled graph, and the frames in which it runs.
//
// Nodes run inside host tasks on CPU streams, and each finishes before its lane goes on. So a
// failure belongs to one node and sticks to no stream, and just its dependents can be skipped.
#ifndef HETRA_GRAPH_GRAPH_H
#define HETRA_GRAPH_GRAPH_H

#include "base/os/error.h"
#include "graph/dag.h"
#include "hetra/event.h"
#include "hetra/workspace.h"
#include "runtime/drain.h"
#include "tensor/spans.h"

// Everything that one run in flight needs, made when compiling.
typedef struct hetra_frame {
  hetra_graph *graph;
  hetra_tensor *arena;
  hetra_event **events;  // the dag's, and then one for the start
  hetra_view *views;     // of each value
  bool *poisoned;        // for each node: it failed or was skipped

  hetra_future *future;    // of its latest run, or NULL; the frame is free once that is done
  hetra_future *previous;  // the run to wait for first, or NULL
  bool awaits_start;
  hetra_drain_epoch epoch;           // if it counts as the group's work; see comm/group/queued.h
  hetra_references tasks;            // queued, plus one while submitting
  _Atomic(hetra_failure *) failure;  // the first
  atomic_bool cancelled;             // by a failure outside any node: all the rest are skipped
} hetra_frame;

struct hetra_graph {
  hetra_references references;  // the user's, and one for each run in flight
  uint32_t generation;
  hetra_dag dag;
  int32_t input_count, output_count, constant_count;
  int32_t *arguments;  // the inputs' indices among the values, the outputs', then the constants'

  // Transfers have a group of their own, so that they cannot mix with the caller's or another
  // graph's. Both are NULL if no rank has any.
  hetra_group *group;
  hetra_workspace *workspace;
  hetra_stream *lanes[HETRA_LANES];           // NULL if it runs inline, or has no such lane
  hetra_stream *device_streams[HETRA_LANES];  // on which each lane's nodes queue their work

  atomic_bool submitting;  // guards the next three
  hetra_span *spans;       // room for one for each of `arguments`
  int64_t runs;
  int32_t latest;  // frame
  int32_t frame_count;
  hetra_frame *frames;
  hetra_future_table *futures;
};

typedef struct hetra_run_arguments {
  const hetra_view *inputs, *outputs;
} hetra_run_arguments;

// The view of graph->arguments[index] in this run.
static inline const hetra_view *hetra_run_argument(const hetra_graph *graph,
                                                   hetra_run_arguments given, int32_t index) {
  int32_t output = index - graph->input_count;
  if (output < 0) return &given.inputs[index];
  if (output < graph->output_count) return &given.outputs[output];
  return &graph->dag.values[graph->arguments[index]].view;
}

// Only the thread that is submitting may call it.
HETRA_MUST_CHECK hetra_status hetra_run_check_arguments(hetra_graph *graph,
                                                        hetra_run_arguments given);

// Runs a node to its end.
HETRA_MUST_CHECK hetra_status hetra_node_run(const hetra_frame *frame, const hetra_dag_node *node);

#endif
