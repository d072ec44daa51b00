// The part of hetra.comm.Clique that is written in C.
#include "fusion.h"

#define PY_USE_CLIQUE(name, object) PY_USE(hetra_clique, name, object, "the clique")

typedef struct clique_object {
  py_handle handle;
  int32_t size;
  hetra_device devices[HETRA_MAX_HOST_RANKS];
} clique_object;

static void destroy_clique(void *clique) { hetra_clique_destroy(clique); }

static bool to_devices(PyObject *tuple, int32_t *size, hetra_device *devices) {
  if (!PyTuple_Check(tuple)) return py_wrong_type("devices", "a tuple", tuple);
  Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 1 || count > HETRA_MAX_HOST_RANKS) {
    return py_fail(PyExc_ValueError, "devices has %zd items; it must have from 1 to %d", count,
                   HETRA_MAX_HOST_RANKS);
  }
  for (*size = 0; *size < count; ++*size) {
    devices[*size] = hetra_current_device();
    if (!py_to_device("devices", PyTuple_GetItem(tuple, *size), &devices[*size])) return false;
  }
  return true;
}

PY_FUNCTION(create, "_create",
            "($type, devices, " PY_WORKSPACE_OPTIONS ", *, " PY_GROUP_OPTIONS ")",
            "A rank on each of the devices.") {
  int32_t size = 0;
  hetra_device devices[HETRA_MAX_HOST_RANKS];
  hetra_workspace_options workspace;
  hetra_group_options group;
  hetra_clique *clique = NULL;
  bool created = to_devices(arguments[0], &size, devices) &&
                 py_to_workspace_options(&arguments[1], &workspace) &&
                 py_to_group_options(&arguments[1 + PY_WORKSPACE_OPTION_COUNT], &group) &&
                 PY_UNLOCKED(hetra_clique_create(size, devices, &group, &workspace, &clique));
  clique_object *result = py_handle_adopt(self, created, clique, destroy_clique);
  if (!result) return NULL;
  result->size = size;
  memcpy(result->devices, devices, (size_t)size * sizeof *devices);
  return (PyObject *)result;
}

PY_FUNCTION(member, "_member", "($self, rank, group_type, workspace_type)",
            "The rank's group and workspace.") {
  PY_USE_CLIQUE(clique, self);
  int32_t rank = 0;
  if (!clique || !py_to_int32("rank", arguments[0], &rank)) return NULL;
  hetra_group *group = hetra_group_retain(hetra_clique_group(clique, rank));
  hetra_workspace *workspace = hetra_workspace_retain(hetra_clique_workspace(clique, rank));
  return Py_BuildValue("NN", py_from_group(arguments[1], true, group),
                       py_from_workspace(arguments[2], true, workspace));
}

// ---- Calls

typedef struct part {
  py_call call;
  py_fusion step;  // an all-reduce uses only the input, the output and the result
} part;

typedef struct plan {
  hetra_clique *clique;
  int32_t size;
  bool is_fused;
  hetra_operator op;
  part parts[];
} plan;

static bool read_plain(PyObject *given, part *own) {
  PyObject *input, *output, *stream;
  if (!PyArg_ParseTuple(given, "OOO", &input, &output, &stream)) return false;
  own->call.given = stream == Py_None ? NULL : stream;
  own->step.result = output;
  return py_borrow(&own->call, "input", input, PY_READ, &own->step.fusion.input) &&
         py_borrow(&own->call, "output", output, PY_WRITE, &own->step.fusion.output);
}

static hetra_status submit(const plan *all) {
  hetra_stream *streams[HETRA_MAX_HOST_RANKS];
  const hetra_fusion *fusions[HETRA_MAX_HOST_RANKS];
  hetra_view inputs[HETRA_MAX_HOST_RANKS], outputs[HETRA_MAX_HOST_RANKS];
  for (int32_t i = 0; i < all->size; i++) {
    streams[i] = all->parts[i].call.stream;
    fusions[i] = &all->parts[i].step.fusion;
    if (all->is_fused) continue;
    inputs[i] = *fusions[i]->input;
    outputs[i] = *fusions[i]->output;
  }
  return all->is_fused ? hetra_clique_all_reduce_fused(all->clique, fusions, streams)
                       : hetra_clique_all_reduce(all->clique, inputs, outputs, all->op, streams);
}

// Every call that has begun is finished, whatever becomes of the others.
static bool run(plan *all) {
  int32_t begun = 0;
  bool done = true;
  while (done && begun < all->size && (done = py_call_begin(&all->parts[begun].call))) {
    done = py_relock(HETRA_OK);
    begun++;
  }
  done = done && PY_UNLOCKED(submit(all));
  for (int32_t i = 0; i < begun; i++) {
    py_unlock();
    done &= py_call_finish(&all->parts[i].call, HETRA_OK);
  }
  return done;
}

// Other libraries' host memory is on whichever CPU device the stream is.
static bool prefer_device(py_call *call, hetra_device device) {
  return device.type != HETRA_DEVICE_CPU || py_check(hetra_current_stream(device, &call->stream));
}

PY_FUNCTION(call_all, "_call", "($self, calls, op=None)",
            "With an op, each call is (input, output, stream). Without, it is the keywords of "
            "allreduce_fusion. Returns the list of their results.") {
  PY_USE_CLIQUE(clique, self);
  const clique_object *object = (clique_object *)self;
  hetra_operator op;
  if (!clique || !py_to_operator(arguments[1], &op)) return NULL;
  plan *all = calloc(1, sizeof *all + (size_t)object->size * sizeof(part));
  if (!all) return PyErr_NoMemory();
  *all = (plan){clique, object->size, !arguments[1], op};
  bool ready = true;
  for (int32_t i = 0; ready && i < all->size; i++) {
    part *own = &all->parts[i];
    PyObject *given = PyTuple_GetItem(arguments[0], i);
    ready = given && prefer_device(&own->call, object->devices[i]) &&
            (all->is_fused ? py_fusion_from_keywords(&own->call, given, &own->step)
                           : read_plain(given, own));
  }
  PyObject *results = ready && run(all) ? PyList_New(all->size) : NULL;
  for (int32_t i = 0; i < all->size; i++) {
    const py_fusion *step = &all->parts[i].step;
    PyObject *result = results ? py_result(step->result, step->given, step->like) : NULL;
    if (!result || PyList_SetItem(results, i, result) < 0) Py_CLEAR(results);
    py_fusion_end(&all->parts[i].step);
    py_call_end(&all->parts[i].call);
  }
  free(all);
  return results;
}

bool py_init_clique(PyObject *module) {
  static PyMethodDef methods[] = {PY_ENTRY_WITH(create, METH_CLASS),
                                  PY_ENTRY(member),
                                  PY_ENTRY(call_all),
                                  PY_HANDLE_CLOSE_ENTRY,
                                  {NULL}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, py_handle_dealloc}, {Py_tp_methods, methods}, {0}};
  static PyType_Spec spec = {"hetra._core.Clique", sizeof(clique_object), 0, PY_HANDLE_FLAGS,
                             slots};
  static PyTypeObject *type;
  return py_add_type(module, &spec, &type);
}
