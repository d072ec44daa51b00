// Checking a run's inputs and outputs. Nodes run in an order of the graph's choosing, so an output
// may share no memory with any other argument or constant. Sorted by address, only those whose
// spans meet need comparing.
#include <stdlib.h>

#include "graph/graph.h"
#include "tensor/operands.h"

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
  const hetra_extent *extent = &alone.list[0].extent;
  *span = (hetra_span){(uintptr_t)view->data + (uint64_t)extent->begin,
                       (uintptr_t)view->data + (uint64_t)extent->end, value, view};
  return check_fit(&graph->dag, value, view);
}

static bool is_output(const hetra_span *span) { return span->value->role == HETRA_VALUE_OUTPUT; }

// One of the two is an output.
static hetra_status check_apart(const hetra_span *a, const hetra_span *b) {
  bool swaps = !is_output(a) || (is_output(b) && b->value > a->value);
  const hetra_span *output = swaps ? b : a, *other = swaps ? a : b;
  hetra_operands pair;
  pair.count = 0;
  HETRA_TRY(hetra_operands_add(&pair, output->value->name, output->view, HETRA_WRITE));
  return hetra_operands_add(&pair, other->value->name, other->view, HETRA_READ_ONLY);
}

static int by_address(const void *left, const void *right) {
  const hetra_span *a = left, *b = right;
  return (a->begin > b->begin) - (a->begin < b->begin);
}

hetra_status hetra_run_check_arguments(hetra_graph *graph, hetra_run_arguments given) {
  hetra_span *spans = graph->spans;
  int32_t count = graph->input_count + graph->output_count + graph->constant_count;
  for (int32_t i = 0; i < count; i++) HETRA_TRY(measure(graph, given, i, &spans[i]));
  qsort(spans, (size_t)count, sizeof *spans, by_address);
  // Anything but an output is compared only with outputs, so inputs that overlap cost nothing.
  for (int32_t i = count - 1, next_output = count; i >= 0; i--) {
    bool writes = is_output(&spans[i]);
    for (int32_t j = writes ? i + 1 : next_output; j < count && spans[j].begin < spans[i].end;
         j = writes ? j + 1 : spans[j].next_output) {
      HETRA_TRY(check_apart(&spans[i], &spans[j]));
    }
    spans[i].next_output = next_output;
    if (writes) next_output = i;
  }
  return HETRA_OK;
}
