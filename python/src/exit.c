// Finishing queued work before the interpreter exits, and saying so when some is lost.
#include <unistd.h>

#include "threads.h"

// The messages of exceptions that failed a stream and have reached no caller, and the process that
// they belong to.
static PyObject *unseen;
static pid_t unseen_in;

void py_note_unseen_failure(void) {
  if (unseen_in != getpid()) py_forget_unseen_failures(NULL);
  unseen_in = getpid();
  PyObject *message = PyBytes_FromString(hetra_error_message());
  if (!message || PyList_Append(unseen, message) < 0) PyErr_Clear();
  Py_XDECREF(message);
}

static const char *unseen_at(Py_ssize_t index) {
  return PyBytes_AsString(PyList_GetItem(unseen, index));
}

void py_forget_unseen_failures(const char *quoted_in) {
  for (Py_ssize_t i = unseen ? PyList_Size(unseen) : 0; i-- > 0;) {
    if (!quoted_in || strstr(quoted_in, unseen_at(i))) PySequence_DelItem(unseen, i);
  }
}

// Python's exit handlers cannot change its status. The GNU C library lets one of C's exit again.
static void refuse_success(int status, PY_UNUSED void *unused) {
  if (status == 0) exit(1);
}

// An uncaught exception, which at a prompt ends nothing.
static bool has_raised(void) { return PySys_GetObject("last_value") && !PySys_GetObject("ps1"); }

static hetra_status drain(double timeout, char *problem, size_t capacity) {
  if (hetra_drain(timeout) != HETRA_OK) snprintf(problem, capacity, "%s", hetra_error_message());
  return HETRA_OK;
}

PY_FUNCTION(finish, "_finish_queued_work", "(abnormal=False)",
            "An exit handler. Register it again after any that ends what queued work needs. "
            "Returns False if work was lost.") {
  static bool has_given_up;
  bool is_abnormal = false;
  if (!py_to_bool("abnormal", arguments[0], &is_abnormal)) return NULL;
  if (has_given_up) return PyBool_FromLong(false);
  char problem[900] = "";
  double timeout = is_abnormal || has_raised() ? HETRA_ABNORMAL_EXIT_SECONDS : 0;
  if (!PY_UNLOCKED(drain(timeout, problem, sizeof problem))) PyErr_Clear();  // it was interrupted
  if (!*problem && unseen_in == getpid() && PyList_Size(unseen) > 0) {
    snprintf(problem, sizeof problem, "queued work failed: %s", unseen_at(0));
  }
  if (*problem) {
    has_given_up = true;
    PySys_WriteStderr("hetra: exiting, although %s\n", problem);
    on_exit(refuse_success, NULL);
  }
  return PyBool_FromLong(!has_given_up);
}

// A daemon thread may have queued a function since, which can now never end. This spares the C
// library's exit the wait for it.
static void abandon_the_rest(void) {
  if (hetra_drain(0.1) != HETRA_OK) return;
}

bool py_init_exit(PyObject *module) {
  static PyMethodDef functions[] = {PY_ENTRY(finish), {NULL}};
  if (!unseen) {
    Py_AtExit(abandon_the_rest);
    unseen = PyList_New(0);
  }
  if (!unseen || PyModule_AddFunctions(module, functions) < 0) return false;
  PyObject *enrol = py_import("atexit", "register");
  PyObject *handler =
      enrol ? PyObject_CallFunction(enrol, "N", PyCFunction_New(functions, NULL)) : NULL;
  Py_XDECREF(handler);
  Py_XDECREF(enrol);
  return handler;
}
