// What PyTorch's autograd must be told, and what it must be spared.
#include "dlpack.h"

static PyObject *requires_grad_name, *is_leaf_name;

bool py_init_autograd(PY_UNUSED PyObject *module) {
  return (requires_grad_name = PyUnicode_InternFromString("requires_grad")) &&
         (is_leaf_name = PyUnicode_InternFromString("is_leaf"));
}

static bool has_flag(PyObject *object, PyObject *name) {
  PyObject *flag = PyObject_GetAttr(object, name);
  if (!flag) PyErr_Clear();
  bool is_set = flag == Py_True;
  Py_XDECREF(flag);
  return is_set;
}

bool py_check_autograd(const char *name, PyObject *object, py_access access) {
  static PyObject *is_grad_enabled;
  if (access == PY_SHARE || !py_is_torch(object) || !has_flag(object, requires_grad_name)) {
    return true;
  }
  if (access == PY_WRITE && has_flag(object, is_leaf_name)) return true;
  if (!is_grad_enabled) is_grad_enabled = py_import("torch", "is_grad_enabled");
  PyObject *enabled = is_grad_enabled ? PyObject_CallNoArgs(is_grad_enabled) : NULL;
  if (!enabled) return false;
  bool is_recorded = enabled == Py_True;
  Py_DECREF(enabled);
  return !is_recorded ||
         py_raise(hetra_fail(
             HETRA_ERROR_UNSUPPORTED,
             "Hetra's calls have no derivative, but %s requires grad; make the call under "
             "torch.no_grad() or torch.inference_mode(), or detach the tensor",
             name));
}

// One call for all of them, since the call is most of the cost. The public increment_version only
// wraps this function, and takes twice as long.
bool py_torch_count_writes(PyObject *const *tensors, uint32_t which) {
  static PyObject *increment;
  if (!which) return true;
  if (!increment) increment = py_import("torch._C", "_increment_version");
  PyObject *written = increment ? PyTuple_New(__builtin_popcount(which)) : NULL;
  if (!written) return false;
  for (Py_ssize_t count = 0; which; which >>= 1, tensors++) {
    if (which & 1) PyTuple_SetItem(written, count++, Py_NewRef(*tensors));
  }
  PyObject *result = PyObject_CallFunctionObjArgs(increment, written, NULL);
  Py_DECREF(written);
  Py_XDECREF(result);
  return result;
}
