// Key-value stores written in Python. They run on the caller's thread, so an exception reaches the
// caller as it is.
#include "group.h"

typedef struct visit {
  py_entry entry;
  PyObject *type, *exception, *traceback;  // raised earlier in this call, and kept for its caller
} visit;

static hetra_status arrive(visit *here) {
  HETRA_TRY(py_enter(&here->entry));
  PyErr_Fetch(&here->type, &here->exception, &here->traceback);
  return HETRA_OK;
}

// Takes over a method's result.
static hetra_status depart(visit *here, PyObject *result) {
  bool raised = PyErr_Occurred();
  Py_XDECREF(result);
  if (here->type) PyErr_Restore(here->type, here->exception, here->traceback);
  py_leave(here->entry);
  return raised ? hetra_fail(HETRA_ERROR_ABORTED, "the store raised an exception") : HETRA_OK;
}

static hetra_status set(void *store, const char *key, const void *value, size_t size) {
  visit here;
  HETRA_TRY(arrive(&here));
  return depart(&here, PyObject_CallMethod(store, "set", "sy#", key, value, (Py_ssize_t)size));
}

static hetra_status get(void *store, const char *key, void *value, size_t *size) {
  visit here;
  HETRA_TRY(arrive(&here));
  PyObject *result = PyObject_CallMethod(store, "get", "s", key);
  char *bytes;
  Py_ssize_t length;
  if (result && PyBytes_AsStringAndSize(result, &bytes, &length) == 0) {
    if ((size_t)length <= *size) memcpy(value, bytes, (size_t)length);
    *size = (size_t)length;
  }
  return depart(&here, result);
}

static hetra_status connect_ranks(void *store, const char *session, hetra_transport *transport) {
  visit here;
  HETRA_TRY(arrive(&here));
  PyObject *result =
      PyObject_CallMethod(store, "connect", "sii", session, transport->rank, transport->size);
  if (result) (void)py_to_transport(result, transport);
  return depart(&here, result);
}

hetra_store py_as_store(PyObject *object) {
  return (hetra_store){sizeof(hetra_store), object, set, get, connect_ranks};
}
