// The part of hetra.dag.CompiledGraph that is written in C. hetra/dag/_graph.py describes a whole
// graph in tuples, which are built and compiled here in one call.
#include "group.h"

#define PY_USE_GRAPH(name, object) PY_USE(hetra_graph, name, object, "the graph")

typedef struct graph_object {
  py_handle handle;
  PyObject *nodes;  // owns their functions. Each run in flight has a reference to this object.
} graph_object;

// ---- Python functions as nodes

static void release_tensor(void *tensor) { hetra_tensor_release(tensor); }

// The tensor keeps the memory, for a function that holds on to it. It has a storage of its own, so
// that exporting it does not wait for the other nodes that use the graph's.
static PyObject *wrap_view(const hetra_view *view, uint32_t flags) {
  hetra_tensor *owner = NULL, *wrapped;
  hetra_view plain = *view;
  plain.storage = NULL;
  if (view->storage && !py_check(hetra_tensor_from_view(view, &owner))) return NULL;
  if (py_check(hetra_tensor_wrap(&plain, flags | HETRA_TENSOR_SHARED, release_tensor, owner,
                                 &wrapped))) {
    return py_from_tensor(wrapped);
  }
  hetra_tensor_release(owner);
  return NULL;
}

static bool wrap_views(PyObject *list, const hetra_view *views, uint32_t flags) {
  for (int i = 0; i < HETRA_MAX_NODE_VALUES && views[i].dtype; i++) {
    PyObject *tensor = wrap_view(&views[i], flags);
    bool added = tensor && PyList_Append(list, tensor) == 0;
    Py_XDECREF(tensor);
    if (!added) return false;
  }
  return true;
}

// The function takes the stream and the tensors, and returns None or why it failed. Any exception
// is left pending.
static hetra_status call_function(PyObject *function, const hetra_view *inputs,
                                  const hetra_view *outputs, hetra_stream *stream) {
  PyObject *tensors = PyList_New(0), *result = NULL;
  if (tensors && wrap_views(tensors, inputs, HETRA_TENSOR_READ_ONLY) &&
      wrap_views(tensors, outputs, 0)) {
    result = PyObject_CallFunction(function, "NO", py_from_stream(stream), tensors);
  }
  Py_XDECREF(tensors);
  const char *reason = NULL;
  hetra_status status = HETRA_OK;
  if (result && result != Py_None && py_to_text("the reason", result, &reason)) {
    status = hetra_fail(HETRA_ERROR_ABORTED, "%s", reason);
  }
  Py_XDECREF(result);
  return status;
}

// In an inline run, a KeyboardInterrupt stays pending until it reaches the caller.
static hetra_status run_node(void *function, const hetra_view *inputs, const hetra_view *outputs,
                             hetra_stream *stream) {
  py_entry entry;
  HETRA_TRY(py_enter(&entry));
  hetra_status status =
      PyErr_Occurred() ? HETRA_OK : call_function(function, inputs, outputs, stream);
  if (PyErr_Occurred()) {
    status = entry.was_unlocked ? hetra_fail(HETRA_ERROR_INTERRUPTED, "the run was interrupted")
                                : py_fail_with_exception();
  }
  py_leave(entry);
  return status;
}

// ---- Building

static bool add_value(hetra_graph_builder *builder, PyObject *described) {
  const char *name;
  int role;
  PyObject *dtype, *shape, *constant;
  hetra_view layout = {0};
  hetra_value value;
  if (!PyArg_ParseTuple(described, "siOOO", &name, &role, &dtype, &shape, &constant)) return false;
  hetra_tensor *tensor = py_tensor_of(constant);
  if (tensor) {
    return py_check(hetra_graph_add_constant(builder, name, hetra_tensor_view(tensor), &value));
  }
  return py_to_dtype("dtype", dtype, &layout.dtype) &&
         py_to_integers("shape", shape, HETRA_MAX_RANK, &layout.rank, layout.shape) &&
         py_check(hetra_graph_add_value(builder, name, (hetra_value_role)role, layout.dtype,
                                        layout.rank, layout.shape, &value));
}

static bool to_values(const char *name, PyObject *object, hetra_value *values) {
  int64_t numbers[HETRA_MAX_NODE_VALUES];
  int32_t count = 0;
  if (!py_to_integers(name, object, HETRA_MAX_NODE_VALUES, &count, numbers)) return false;
  for (int32_t i = 0; i < count; i++) values[i] = (hetra_value)numbers[i];
  return true;
}

static bool add_node(hetra_graph_builder *builder, PyObject *described) {
  hetra_node node = {sizeof node, .function = run_node};
  int kind;
  PyObject *inputs, *outputs, *peer, *tag, *eps, *bias, *function;
  if (!PyArg_ParseTuple(described, "siOOOOOOO", &node.name, &kind, &inputs, &outputs, &peer, &tag,
                        &eps, &bias, &function)) {
    return false;
  }
  node.kind = (hetra_node_kind)kind;
  node.context = function;
  return to_values("inputs", inputs, node.inputs) && to_values("outputs", outputs, node.outputs) &&
         py_to_int32("the peer", peer, &node.peer) && py_to_int32("tag", tag, &node.tag) &&
         py_to_float("eps", eps, &node.eps) &&
         py_to_float("weight_bias", bias, &node.weight_bias) &&
         py_check(hetra_graph_add_node(builder, &node, NULL));
}

static bool add_dependency(hetra_graph_builder *builder, PyObject *pair) {
  int before, after;
  return PyArg_ParseTuple(pair, "ii", &before, &after) &&
         py_check(hetra_graph_add_dependency(builder, before, after));
}

static bool add_each(hetra_graph_builder *builder, PyObject *tuple,
                     bool (*add)(hetra_graph_builder *builder, PyObject *item)) {
  Py_ssize_t count = PyTuple_Size(tuple);
  for (Py_ssize_t i = 0; i < count; i++) {
    if (!add(builder, PyTuple_GetItem(tuple, i))) return false;
  }
  return count >= 0;
}

static bool start_builder(PyObject *where, PyObject *ranks, hetra_graph_builder **builder) {
  hetra_device device = hetra_current_device();
  if (!py_to_device("device", where, &device)) return false;
  if (ranks == Py_None) return py_check(hetra_graph_builder_create(device, NULL, builder));
  if (!py_is_group("group", ranks)) return false;
  PY_USE_GROUP(group, ranks);
  return group && py_check(hetra_graph_builder_create(device, group, builder));
}

static void release_graph(void *graph) { hetra_graph_release(graph); }
static void destroy_builder(void *builder) { hetra_graph_builder_destroy(builder); }

PY_FUNCTION(compile, "_compile",
            "($type, device, group, values, nodes, dependencies, max_in_flight, overlap)",
            "Every rank of the group calls it, if there is one.") {
  enum { DEVICE, GROUP, VALUES, NODES, DEPENDENCIES, MAX_IN_FLIGHT, OVERLAP };
  hetra_graph_options options = {sizeof options};
  bool overlap = true;
  if (!py_to_int32("max_in_flight", arguments[MAX_IN_FLIGHT], &options.max_in_flight) ||
      !py_to_bool("overlap", arguments[OVERLAP], &overlap)) {
    return NULL;
  }
  options.no_overlap = !overlap;
  hetra_graph_builder *builder = NULL;
  hetra_graph *graph = NULL;
  bool compiled = start_builder(arguments[DEVICE], arguments[GROUP], &builder) &&
                  add_each(builder, arguments[VALUES], add_value) &&
                  add_each(builder, arguments[NODES], add_node) &&
                  add_each(builder, arguments[DEPENDENCIES], add_dependency) &&
                  PY_UNLOCKED(hetra_graph_compile(builder, &options, &graph));
  py_call_unlocked(destroy_builder, builder);
  graph_object *result = py_handle_adopt(self, compiled, graph, release_graph);
  if (result) result->nodes = Py_NewRef(arguments[NODES]);
  return (PyObject *)result;
}

// ---- Running

static void end_run(void *keep, PY_UNUSED hetra_status outcome, PY_UNUSED hetra_tensor *value) {
  py_keepalive_release(keep);
}

// Takes over `keep`. `views` are the inputs and then the outputs.
static hetra_status start_run(hetra_graph *graph, const hetra_view *views, int32_t inputs,
                              int32_t outputs, hetra_stream *stream, py_keepalive *keep,
                              hetra_future **future) {
  hetra_status status =
      hetra_graph_run(graph, inputs, views, outputs, views + inputs, stream, future);
  if (status == HETRA_OK && hetra_future_on_completion(*future, end_run, keep) == HETRA_OK) {
    return HETRA_OK;
  }
  // With no callback, the functions are safe only once the run is over.
  if (status == HETRA_OK) status = hetra_future_synchronize(*future, HETRA_NO_TIMEOUT, NULL);
  end_run(keep, status, NULL);
  return status;
}

// Another library's tensor has been made ready on Hetra's current stream, not on the given one.
static bool to_tensors(PyObject *named, int32_t count, int32_t inputs, hetra_stream *stream,
                       hetra_tensor **tensors, hetra_view *views) {
  for (int32_t i = 0; i < count; i++) {
    const char *name;
    PyObject *object;
    hetra_stream *current;
    if (!PyArg_ParseTuple(PyTuple_GetItem(named, i), "sO", &name, &object) ||
        !py_to_tensor(name, object, i < inputs ? PY_READ : PY_WRITE, &tensors[i])) {
      return false;
    }
    views[i] = *hetra_tensor_view(tensors[i]);
    if (!stream || py_tensor_of(object) || views[i].device.type == HETRA_DEVICE_CPU) continue;
    if (!py_check(hetra_current_stream(views[i].device, &current)) ||
        !py_check(hetra_stream_wait_stream(stream, current))) {
      return false;
    }
  }
  return true;
}

PY_FUNCTION(start, "_start", "($self, tensors, inputs, value, stream=None)",
            "`tensors` are (name, tensor) for so many inputs and then the outputs. Gives a Future "
            "of `value`.") {
  PY_USE_GRAPH(graph, self);
  int32_t count = (int32_t)PyTuple_Size(arguments[0]), inputs = 0;
  hetra_stream *stream = NULL;
  if (!graph || count < 0 || !py_to_int32("inputs", arguments[1], &inputs) ||
      !py_to_stream("stream", arguments[3], &stream)) {
    return NULL;
  }
  hetra_tensor **tensors = calloc((size_t)count + 1, sizeof(hetra_tensor *));
  hetra_view *views = calloc((size_t)count + 1, sizeof *views);
  py_keepalive *keep = NULL;
  hetra_future *future = NULL;
  if (!tensors || !views) PyErr_NoMemory();
  bool started =
      tensors && views && to_tensors(arguments[0], count, inputs, stream, tensors, views) &&
      (keep = py_keepalive_create(1, &self)) &&
      PY_UNLOCKED(start_run(graph, views, inputs, count - inputs, stream, keep, &future));
  for (int32_t i = 0; tensors && i < count; i++) hetra_tensor_release(tensors[i]);
  free(views);
  free(tensors);
  py_collect();
  if (started) return py_from_future(future, arguments[2]);
  hetra_future_release(future);
  return NULL;
}

// ---- The type

PY_FUNCTION(info, "info", "($self)",
            "A dictionary: its own `streams`, the `events` between them, and the "
            "`intermediate_bytes` of each run in flight.") {
  PY_USE_GRAPH(graph, self);
  hetra_graph_info facts = {sizeof facts};
  if (!graph || !py_check(hetra_graph_get_info(graph, &facts))) return NULL;
  return Py_BuildValue("{sisisL}", "streams", facts.streams, "events", facts.events,
                       "intermediate_bytes", (long long)facts.intermediate_bytes);
}

PY_FUNCTION(to_dot, "to_dot", "($self)", "This rank's nodes, streams and events, for Graphviz.") {
  PY_USE_GRAPH(graph, self);
  char *text;
  return graph && py_check(hetra_graph_to_dot(graph, &text)) ? py_take_report(text) : NULL;
}

static int graph_traverse(PyObject *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(((graph_object *)self)->nodes);
  return 0;
}

static void graph_dealloc(PyObject *self) {
  PyObject_GC_UnTrack(self);
  Py_CLEAR(((graph_object *)self)->nodes);
  py_handle_dealloc(self);
}

bool py_init_graph(PyObject *module) {
  static PyMethodDef methods[] = {PY_ENTRY_WITH(compile, METH_CLASS),
                                  PY_ENTRY(start),
                                  PY_ENTRY(info),
                                  PY_ENTRY(to_dot),
                                  PY_HANDLE_CLOSE_ENTRY,
                                  {NULL}};
  static PyType_Slot slots[] = {{Py_tp_traverse, graph_traverse},
                                {Py_tp_dealloc, graph_dealloc},
                                {Py_tp_methods, methods},
                                {0}};
  static PyType_Spec spec = {"hetra._core.Graph", sizeof(graph_object), 0,
                             PY_HANDLE_FLAGS | Py_TPFLAGS_HAVE_GC, slots};
  static PyTypeObject *type;
  return py_add_type(module, &spec, &type);
}
