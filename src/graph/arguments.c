// Checking a run's inputs and outputs. Nodes run in an order of the graph's choosing, so an output
// may share no memory with any other argument or constant.
#include "graph/graph.h"

static hetra_status check_fit(const hetra_dag *dag, const hetra_dag_value *value,
                              const hetra_view *view) {
  if (view->dtype == value->view.dtype && hetra_view_same_shape(view, &value->view) &&
      hetra_device_equal(view->device, dag->device)) {
    return HETRA_OK;
  }
  return HETRA_INVALID("%s is %s on %s, but the graph was built for %s on %s", value->name,
                       hetra_view_describe(view).text, hetra_device_label(view->device).text,
                       hetra_view_describe(&value->view).text,
                       hetra_device_label(dag->device).text);
}

static hetra_status measure(const hetra_graph *graph, hetra_run_arguments given, int32_t index,
                            hetra_span *span) {
  const hetra_dag_value *value = &graph->dag.values[graph->arguments[index]];
  const hetra_view *view = hetra_run_argument(graph, given, index);
  hetra_operands alone;
  alone.count = 0;
  HETRA_TRY(hetra_operands_add(&alone, value->name, view,
                               value->role == HETRA_VALUE_OUTPUT ? HETRA_WRITE : HETRA_READ_ONLY));
  *span = hetra_span_of(value->name, alone.list);
  return check_fit(&graph->dag, value, view);
}

hetra_status hetra_run_check_arguments(hetra_graph *graph, hetra_run_arguments given) {
  hetra_span *spans = graph->spans;
  int32_t count = graph->input_count + graph->output_count + graph->constant_count;
  for (int32_t i = 0; i < count; i++) HETRA_TRY(measure(graph, given, i, &spans[i]));
  return hetra_spans_check_apart(count, spans);
}
