// Matching a call's arguments to its parameters, and converting the plain ones.
#include "binding.h"
#include "nearest_float.h"

// Reads "($self, a, b=None, *, c=1)". A default has no comma in it.
static bool prepare(py_signature *signature) {
  int count = 0, required = 0, positional = -1;
  for (const char *next = signature->parameters; *next; next += strcspn(next, ",")) {
    next += strspn(next, "(, ");
    size_t length = strcspn(next, "=,)");
    if (*next == '*') positional = count;
    if (length == 0 || strchr("$*/", *next)) continue;
    PyObject *name = PyUnicode_FromStringAndSize(next, (Py_ssize_t)length);
    if (!name) return false;
    PyUnicode_InternInPlace(&name);
    signature->names[count++] = name;
    if (next[length] != '=') required = count;
  }
  signature->count = count;
  signature->required = required;
  signature->positional = positional < 0 ? count : positional;
  return signature->ready = true;
}

// Keywords tend to come in order, so the search begins at `likely`.
static int find(const py_signature *signature, PyObject *keyword, int likely) {
  // The compiler interns keywords, so only one that was made at run time needs comparing.
  for (int i = likely; i < signature->count; i++) {
    if (signature->names[i] == keyword) return i;
  }
  for (int i = likely - 1; i >= 0; i--) {
    if (signature->names[i] == keyword) return i;
  }
  for (int i = 0; i < signature->count; i++) {
    if (PyUnicode_Compare(signature->names[i], keyword) == 0) return i;
  }
  return -1;
}

bool py_parse(py_signature *signature, PyObject *const *given, Py_ssize_t count, PyObject *keywords,
              PyObject **arguments) {
  if (!signature->ready && !prepare(signature)) return false;
  const char *function = signature->name;
  if (count > signature->positional) {
    return py_fail(PyExc_TypeError, "%s() takes at most %d positional arguments but %zd were given",
                   function, signature->positional, count);
  }
  for (int i = 0; i < signature->count; i++) arguments[i] = i < count ? given[i] : NULL;
  int likely = (int)count;
  for (Py_ssize_t k = 0, total = keywords ? PyTuple_Size(keywords) : 0; k < total; k++) {
    PyObject *keyword = PyTuple_GetItem(keywords, k);
    int i = find(signature, keyword, likely);
    if (i < 0 || arguments[i]) {
      return py_fail(PyExc_TypeError, "%s() got %s argument %R", function,
                     i < 0 ? "an unexpected keyword" : "multiple values for", keyword);
    }
    arguments[i] = given[count + k];
    likely = i + 1;
  }
  for (int i = 0; i < signature->required; i++) {
    if (arguments[i]) continue;
    return py_fail(PyExc_TypeError, "%s() is missing the argument %R", function,
                   signature->names[i]);
  }
  for (int i = signature->required; i < signature->count; i++) {
    if (arguments[i] == Py_None) arguments[i] = NULL;
  }
  return true;
}

bool py_to_bool(const char *name, PyObject *object, bool *result) {
  if (!object) return true;
  int truth = PyObject_IsTrue(object);
  if (truth < 0) return py_blame(PyExc_TypeError, name, "must be true or false");
  *result = truth;
  return true;
}

static bool to_integer(const char *name, PyObject *object, int bits, int64_t *result) {
  if (!PyIndex_Check(object)) return py_wrong_type(name, "an integer", object);
  int overflow;
  int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (value == -1 && PyErr_Occurred()) return py_blame(PyExc_TypeError, name, "must be an integer");
  if (overflow || (bits == 32 && value != (int32_t)value)) {
    return py_fail(PyExc_ValueError, "%s is %S, which does not fit in %d bits", name, object, bits);
  }
  *result = value;
  return true;
}

bool py_to_int64(const char *name, PyObject *object, int64_t *result) {
  return !object || to_integer(name, object, 64, result);
}

bool py_to_int32(const char *name, PyObject *object, int32_t *result) {
  int64_t value = 0;
  if (!object) return true;
  if (!to_integer(name, object, 32, &value)) return false;
  *result = (int32_t)value;
  return true;
}

bool py_to_double(const char *name, PyObject *object, double *result) {
  if (!object) return true;
  double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) {
    bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
    return py_blame(too_large ? PyExc_ValueError : PyExc_TypeError, name, "must be a float");
  }
  *result = value;
  return true;
}

bool py_to_float(const char *name, PyObject *object, float *result) {
  double value = 0;
  if (!object) return true;
  if (!py_to_double(name, object, &value)) return false;
  *result = py_nearest_float(value);
  return true;
}

bool py_to_text(const char *name, PyObject *object, const char **result) {
  if (!object) return true;
  if (!PyUnicode_Check(object)) return py_wrong_type(name, "a string", object);
  Py_ssize_t size;
  const char *text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) return py_blame(PyExc_ValueError, name, "is not valid text");
  if (strlen(text) != (size_t)size) return py_fail(PyExc_ValueError, "%s has a null in it", name);
  *result = text;
  return true;
}

bool py_to_choice(const char *name, PyObject *object, const char *const *choices, int count,
                  int *result) {
  const char *text = "";
  if (!object) return true;
  if (!py_to_text(name, object, &text)) return false;
  for (int i = 0; i < count; i++) {
    *result = i;
    if (choices[i] && strcmp(text, choices[i]) == 0) return true;
  }
  char listed[128] = "";
  for (int i = 0; i < count; i++) {
    if (!choices[i]) continue;
    size_t used = strlen(listed);
    snprintf(listed + used, sizeof listed - used, "%s%s", used ? ", " : "", choices[i]);
  }
  return py_fail(PyExc_ValueError, "%s is %R; it must be one of %s", name, object, listed);
}

bool py_to_bytes(const char *name, PyObject *object, void *result, size_t size) {
  if (!object) return true;
  if (!PyBytes_Check(object)) return py_wrong_type(name, "bytes", object);
  if ((size_t)PyBytes_Size(object) != size) {
    return py_fail(PyExc_ValueError, "%s has %zd bytes, not %zu", name, PyBytes_Size(object), size);
  }
  if (size) memcpy(result, PyBytes_AsString(object), size);
  return true;
}

bool py_to_integers(const char *name, PyObject *object, int32_t capacity, int32_t *count,
                    int64_t *result) {
  if (!object) return true;
  bool single = !PySequence_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object);
  Py_ssize_t size = single ? 1 : PySequence_Size(object);
  if (size < 0) return py_blame(PyExc_TypeError, name, "must be a sequence of integers");
  if (size > capacity) {
    return py_fail(PyExc_ValueError, "%s has %zd items, over the limit of %d", name, size,
                   capacity);
  }
  for (Py_ssize_t i = 0; i < size; i++) {
    PyObject *item = single ? Py_NewRef(object) : PySequence_GetItem(object, i);
    if (!item) return py_blame(PyExc_TypeError, name, "must be a sequence of integers");
    bool converted = to_integer(name, item, 64, &result[i]);
    Py_DECREF(item);
    if (!converted) return false;
  }
  *count = (int32_t)size;
  return true;
}

PyObject *py_from_integers(int32_t count, const int64_t *values) {
  PyObject *tuple = PyTuple_New(count);
  for (int32_t i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromLongLong(values[i]);
    if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}
