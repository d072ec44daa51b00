// What hetra._core offers the PyTorch extension, in the capsule hetra._core._api.
#ifndef HETRA_PYTHON_CORE_API_H
#define HETRA_PYTHON_CORE_API_H

#include <Python.h>
#include <hetra/workspace.h>

typedef struct py_core_api {
  // The interrupt hook for hetra_group_options: after Ctrl-C it runs Python's handlers, and says if
  // one raised. Its exception stays set. Neither of these two needs the GIL.
  bool (*interrupt)(void *unused);
  // Whether the hook has said so on this thread since this was last asked.
  bool (*was_interrupted)(void);

  // A hetra.comm.Group that takes over a reference to `group`.
  PyObject *(*from_group)(hetra_group *group);
  // A new reference to the handle of a hetra.comm.Workspace, or NULL with an exception.
  hetra_workspace *(*to_workspace)(PyObject *workspace);

  // Rounds to nearest, whatever the thread's rounding mode.
  float (*to_float)(double value);
} py_core_api;

#endif
