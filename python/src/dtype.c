// Dtypes. The members of hetra.DType are in the order of hetra_dtype.
#include "binding.h"

static PyObject *members;

bool py_init_dtype(PY_UNUSED PyObject *module) {
  if (members) return true;
  PyObject *enumeration = py_import("hetra._dtype", "DType");
  if (enumeration) members = PySequence_Tuple(enumeration);
  Py_XDECREF(enumeration);
  return members;
}

PyObject *py_from_dtype(hetra_dtype dtype) {
  return Py_XNewRef(PyTuple_GetItem(members, (Py_ssize_t)dtype - HETRA_F32));
}

// JAX's scalar types have no item size of their own.
static bool is_foreign_dtype(PyObject *object) {
  return PyObject_HasAttrString(object, "itemsize") ||
         (PyType_Check(object) && PyObject_HasAttrString(object, "dtype"));
}

// PyTorch's and NumPy's dtypes print as their names, and scalar types are called by them.
bool py_to_dtype(const char *name, PyObject *object, hetra_dtype *result) {
  if (!object) return true;
  if (!PyUnicode_Check(object) && !is_foreign_dtype(object)) {
    return py_wrong_type(name, "a dtype or its name", object);
  }
  PyObject *words =
      PyType_Check(object) ? PyType_GetName((PyTypeObject *)object) : PyObject_Str(object);
  const char *text = NULL;
  bool found = words && py_to_text(name, words, &text);
  if (found && hetra_dtype_parse(text + (strncmp(text, "torch.", 6) ? 0 : 6), result) != HETRA_OK) {
    found =
        py_fail(PyExc_ValueError, "%s is %.80R, which is not one of Hetra's dtypes", name, words);
  }
  Py_XDECREF(words);
  return found;
}

bool py_means_dtype(PyObject *object) {
  // NumPy's integers have an item size too.
  if (!PyUnicode_Check(object)) return is_foreign_dtype(object) && !PyIndex_Check(object);
  hetra_dtype dtype;
  bool is_name = py_to_dtype("dtype", object, &dtype);
  PyErr_Clear();
  return is_name;
}
