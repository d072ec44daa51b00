// Tells PyTorch's autograd of writes, and refuses tensors whose gradients would be wrong.
#include "dlpack.h"

static PyObject *requires_grad_name, *is_leaf_name;

bool py_init_autograd(PY_UNUSED PyObject *module) {
  return (requires_grad_name = PyUnicode_InternFromString("requires_grad")) &&
         (is_leaf_name = PyUnicode_InternFromString("is_leaf"));
}

// False if it could not be had, as from a type that only resembles PyTorch's.
static bool take_flag(PyObject *flag) {
  if (!flag) PyErr_Clear();
  bool is_set = flag == Py_True;
  Py_XDECREF(flag);
  return is_set;
}

bool py_torch_is_recording(void) {
  static PyObject *is_grad_enabled;
  if (!is_grad_enabled) is_grad_enabled = py_import("torch", "is_grad_enabled");
  return take_flag(is_grad_enabled ? PyObject_CallNoArgs(is_grad_enabled) : NULL);
}

bool py_check_autograd(const char *name, PyObject *object, py_access access) {
  if (access == PY_SHARE || !py_is_torch(object) ||
      !take_flag(PyObject_GetAttr(object, requires_grad_name))) {
    return true;
  }
  if (access == PY_WRITE && take_flag(PyObject_GetAttr(object, is_leaf_name))) return true;
  return !py_torch_is_recording() ||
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
