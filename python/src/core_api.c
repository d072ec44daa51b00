// The capsule through which the PyTorch extension shares groups, workspaces and Ctrl-C.
#include "fusion.h"
#include "nearest_float.h"
// After the bindings' own headers, which ask for the limited API.
#include "../hetra/torch/csrc/core_api.h"

static PyObject *from_group(hetra_group *group) {
  PyObject *type = py_import("hetra.comm", "Group");
  if (!type) hetra_group_release(group);
  PyObject *object = type ? py_from_group(type, true, group) : NULL;
  Py_XDECREF(type);
  return object;
}

static hetra_workspace *to_workspace(PyObject *object) {
  if (!py_is_workspace("workspace", object)) return NULL;
  PY_USE_WORKSPACE(workspace, object);
  return hetra_workspace_retain(workspace);
}

bool py_init_core_api(PyObject *module) {
  static py_core_api api = {py_interrupt, py_was_interrupted, from_group, to_workspace,
                            py_nearest_float};
  PyObject *capsule = PyCapsule_New(&api, "hetra._core._api", NULL);
  bool added = PyModule_AddObjectRef(module, "_api", capsule) == 0;
  Py_XDECREF(capsule);
  return added;
}
