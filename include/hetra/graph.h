// Graphs: a DAG of computation and transfers, compiled once and run many times.
//
// Declare values, add the nodes that read and write them in any order, and compile. Transfers then
// run beside whatever computation does not depend on them.
#ifndef HETRA_GRAPH_H
#define HETRA_GRAPH_H

#include "hetra/future.h"
#include "hetra/group.h"

HETRA_BEGIN_DECLARATIONS

// ---- Building. One thread at a time may use a builder. Names are copied, have up to 63 bytes, and
// appear in errors, drawings and traces.

typedef struct hetra_graph_builder hetra_graph_builder;

// All of the graph's values are on `device`. `group` may be NULL if no rank has transfers;
// otherwise the builder and its graphs keep a reference to it.
HETRA_CALL hetra_status hetra_graph_builder_create(hetra_device device, hetra_group *group,
                                                   hetra_graph_builder **builder);

// Graphs compiled from it live on. Accepts NULL.
HETRA_API void hetra_graph_builder_destroy(hetra_graph_builder *builder);

// A builder's values are numbered from 1, and 0 is none.
typedef int32_t hetra_value;

typedef enum hetra_value_role {
  HETRA_VALUE_INPUT = 1,         // each run supplies it, in the order of declaring; only read
  HETRA_VALUE_OUTPUT = 2,        // each run supplies it likewise, and exactly one node writes it
  HETRA_VALUE_INTERMEDIATE = 3,  // dense, in the graph's own memory; exactly one node writes it
} hetra_value_role;

HETRA_CALL hetra_status hetra_graph_add_value(hetra_graph_builder *builder, const char *name,
                                              hetra_value_role role, hetra_dtype dtype,
                                              int32_t rank, const int64_t *shape,
                                              hetra_value *value);

// Memory that every run reads, such as a weight. A tensor's is kept alive; the caller's own must
// outlive the graph and its runs.
HETRA_CALL hetra_status hetra_graph_add_constant(hetra_graph_builder *builder, const char *name,
                                                 const hetra_view *view, hetra_value *value);

// Each kind's inputs and outputs, in order. Those marked ? may be 0.
typedef enum hetra_node_kind {
  // Computation
  HETRA_NODE_FUNCTION = 1,      // any -> any
  HETRA_NODE_COPY = 2,          // input -> output, as hetra_copy
  HETRA_NODE_ADD_RMS_NORM = 3,  // input, gamma, residual_in? -> norm_out, residual_out?
  // Transfers. A rank's nth collective meets the others' nth, and its nth send with a peer and tag
  // meets that peer's nth such receive, counting in the order of adding.
  HETRA_NODE_ALL_REDUCE = 16,       // input -> output
  HETRA_NODE_ALL_REDUCE_NORM = 17,  // as HETRA_NODE_ADD_RMS_NORM, fused
  HETRA_NODE_ALL_GATHER = 18,       // input -> output
  HETRA_NODE_BROADCAST = 19,        // input, on `peer` alone -> output
  HETRA_NODE_BARRIER = 20,          // nothing
  HETRA_NODE_SEND = 21,             // input ->
  HETRA_NODE_RECEIVE = 22,          // -> output
} hetra_node_kind;

// Runs on the host once its inputs are complete, and never beside another of the graph's functions.
// It may compute by itself, or queue Hetra's operations and its own kernels on `stream`, which is
// current. The views are in the node's order, and an absent value's has dtype 0. To fail, return
// hetra_fail(...).
typedef hetra_status (*hetra_node_function)(void *context, const hetra_view *inputs,
                                            const hetra_view *outputs, hetra_stream *stream);

#define HETRA_MAX_NODE_VALUES 8

// Fields that the kind does not use are ignored.
typedef struct hetra_node {
  size_t struct_size;
  const char *name;
  hetra_node_kind kind;
  hetra_value inputs[HETRA_MAX_NODE_VALUES];
  hetra_value outputs[HETRA_MAX_NODE_VALUES];
  int32_t peer;  // the destination, the source or the root
  int32_t tag;
  float eps;
  float weight_bias;
  hetra_node_function function;
  void *context;
} hetra_node;

// Nodes are numbered from 0. `id` may be NULL.
HETRA_CALL hetra_status hetra_graph_add_node(hetra_graph_builder *builder, const hetra_node *node,
                                             int32_t *id);

// Orders two nodes that share no value. The second is skipped if the first fails.
HETRA_CALL hetra_status hetra_graph_add_dependency(hetra_graph_builder *builder, int32_t before,
                                                   int32_t after);

// ---- Compiling

typedef struct hetra_graph hetra_graph;

// Zero is the default of every field, and NULL of the whole. Ranks need not agree.
typedef struct hetra_graph_options {
  size_t struct_size;
  int32_t max_in_flight;  // up to 1024; by default 4. Each has its own intermediates.
  bool no_overlap;        // run the nodes one after another
} hetra_graph_options;

// Collective if there is a group: it blocks until every rank has called. A cycle, a wrong shape or
// transfers that do not match fail it on all ranks, naming the node, and leave the group usable.
// A lack of memory or descriptors may abort the group. The caller owns one reference.
HETRA_CALL hetra_status hetra_graph_compile(const hetra_graph_builder *builder,
                                            const hetra_graph_options *options,
                                            hetra_graph **graph);

// Retain and release accept NULL and do not wait. Runs in flight still finish.
HETRA_API hetra_graph *hetra_graph_retain(hetra_graph *graph);
HETRA_API void hetra_graph_release(hetra_graph *graph);

typedef struct hetra_graph_info {
  size_t struct_size;
  int32_t streams;             // of its own; 0 if it runs inline, on the caller's
  int32_t events;              // between them, in each run
  int64_t intermediate_bytes;  // for each run in flight
} hetra_graph_info;

HETRA_CALL hetra_status hetra_graph_get_info(const hetra_graph *graph, hetra_graph_info *info);

// This rank's nodes, streams and events in Graphviz's DOT language. The caller frees the text with
// hetra_report_free.
HETRA_CALL hetra_status hetra_graph_to_dot(const hetra_graph *graph, char **text);

// ---- Running

// Starts a run after the work queued so far on `stream`, and gives a future with no value. Wait for
// it before touching the outputs or changing the inputs. If `future` is NULL, `stream` waits for
// the run and gets its failure, as by hetra_future_wait. It allocates nothing once warm. It blocks
// while max_in_flight runs are unfinished, and for the whole run if the graph runs inline on the
// inline stream. A second thread's call meanwhile gets HETRA_ERROR_BUSY.
//
// A node that fails skips those that depend on it, and fails the future with its name. A graph with
// transfers then aborts its group, so that no peer is left waiting; one without stays usable.
HETRA_CALL hetra_status hetra_graph_run(hetra_graph *graph, int32_t input_count,
                                        const hetra_view *inputs, int32_t output_count,
                                        const hetra_view *outputs, hetra_stream *stream,
                                        hetra_future **future);

// The futures of the last max_in_flight runs, by their numbers from 0. Borrowed from the graph.
HETRA_API hetra_future_table *hetra_graph_futures(hetra_graph *graph);

HETRA_END_DECLARATIONS

#endif
