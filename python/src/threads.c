#include "threads.h"

#include <pthread.h>
#include <stdatomic.h>

#define GRACE_MILLISECONDS 2000

static _Thread_local PyThreadState *unlocked;

// A thread that asks a finalised interpreter for anything crashes. So it counts itself in and then
// looks at `closed`, while the exit handler sets that and then waits for the count: one of them
// sees the other because all four accesses are sequentially consistent. `under_lock` works the same
// way.
static _Atomic int32_t entering, under_lock;
static atomic_bool closed;
static _Thread_local bool has_closed;

static _Atomic(py_keepalive *) released;  // pushing publishes an entry to whoever takes the list

static bool begin_entering(void) {
  entering++;
  if (!closed) return true;
  entering--;
  return false;
}

static void lock(void) {
  PyThreadState *state = unlocked;
  unlocked = NULL;
  PyEval_RestoreThread(state);
}

void py_unlock(void) { unlocked = PyEval_SaveThread(); }

static bool is_left_behind(void) { return closed && !has_closed; }

bool py_relock(hetra_status status) {
  lock();
  // A daemon thread whose call the exit has cut short ends without a traceback.
  if (status != HETRA_OK && is_left_behind()) PyErr_SetNone(PyExc_SystemExit);
  // First, since a destructor may replace the message.
  bool succeeded = py_check(status) && !PyErr_Occurred();
  py_collect();
  return succeeded;
}

static _Thread_local bool was_interrupted;

// For a wait that the PyTorch extension began. Only Ctrl-C runs the handlers: as with gloo, those
// of other signals run once the call has returned, and so may use its group to save a checkpoint.
static bool interrupt_foreign_wait(void) {
  if (!begin_entering()) return false;
  bool is_known = PyGILState_GetThisThreadState();
  PyGILState_STATE state = is_known ? PyGILState_Ensure() : PyGILState_UNLOCKED;
  entering--;
  if (!is_known) return false;
  if (!was_interrupted && PyOS_InterruptOccurred()) {
    PyErr_SetInterrupt();  // again, since asking clears it
    was_interrupted = PyErr_CheckSignals() < 0;
  }
  PyGILState_Release(state);
  return was_interrupted;
}

bool py_was_interrupted(void) {
  bool was = was_interrupted;
  was_interrupted = false;
  return was;
}

bool py_interrupt(PY_UNUSED void *unused) {
  if (!unlocked) return interrupt_foreign_wait();
  lock();
  bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
  py_unlock();
  return raised;
}

static hetra_status fail_exiting(void) {
  return hetra_fail(HETRA_ERROR_INVALID_STATE, "a Python function cannot run: Python is exiting");
}

hetra_status py_enter(py_entry *entry) {
  *entry = (py_entry){.was_unlocked = unlocked};
  if (unlocked) {
    lock();
  } else if (begin_entering()) {
    entry->state = PyGILState_Ensure();
    entering--;
  } else {
    return fail_exiting();
  }
  return HETRA_OK;
}

void py_leave(py_entry entry) {
  if (entry.was_unlocked) {
    py_unlock();
  } else {
    PyGILState_Release(entry.state);
  }
}

hetra_status py_enter_under_lock(py_entry *entry) {
  under_lock++;
  hetra_status status = is_left_behind() ? fail_exiting() : py_enter(entry);
  if (status != HETRA_OK) under_lock--;
  return status;
}

void py_leave_under_lock(py_entry entry) {
  py_leave(entry);
  under_lock--;
}

py_keepalive *py_keepalive_create(int32_t count, PyObject *const *objects) {
  py_keepalive *keep = malloc(sizeof *keep + (size_t)count * sizeof(PyObject *));
  if (!keep) return (py_keepalive *)PyErr_NoMemory();
  keep->count = count;
  for (int32_t i = 0; i < count; i++) keep->objects[i] = Py_NewRef(objects[i]);
  return keep;
}

static int collect_when_asked(PY_UNUSED void *unused) {
  py_collect();
  return 0;
}

void py_keepalive_release(void *pointer) {
  py_keepalive *keep = pointer, *first = released;
  do keep->next = first;
  while (!atomic_compare_exchange_weak(&released, &first, keep));
  if (first || !begin_entering()) return;
  Py_AddPendingCall(collect_when_asked, NULL);  // if its queue is full, the next call collects
  entering--;
}

static void drop_all(py_keepalive *keep) {
  for (py_keepalive *next; keep; keep = next) {
    next = keep->next;
    for (int32_t i = 0; i < keep->count; i++) Py_XDECREF(keep->objects[i]);
    free(keep);
  }
}

// Dropping one entry may release the next, so a nested call leaves that to the loop of the outer.
void py_collect(void) {
  static _Thread_local bool is_collecting;
  // Relaxed: an entry that is missed has asked for a collection of its own.
  if (!atomic_load_explicit(&released, memory_order_relaxed) || is_collecting) return;
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  is_collecting = true;
  while (released) drop_all(atomic_exchange(&released, NULL));
  is_collecting = false;
  PyErr_Restore(type, exception, traceback);
}

static void pause_briefly(void) { nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

// Runs after exit.c's handler. A function that is still running is on its own, as a daemon thread
// is.
static hetra_status refuse_callbacks(void) {
  closed = has_closed = true;
  while (entering > 0) pause_briefly();
  for (int i = 0; i < GRACE_MILLISECONDS && under_lock > 0; i++) pause_briefly();
  return HETRA_OK;
}

static PyObject *at_exit(PY_UNUSED PyObject *self, PY_UNUSED PyObject *unused) {
  return py_none_if(PY_UNLOCKED(refuse_callbacks()));
}

static void forget_other_threads(void) { entering = under_lock = 0; }

bool py_init_threads(PY_UNUSED PyObject *module) {
  static PyMethodDef definition = {"at_exit", at_exit, METH_NOARGS};
  static PyObject *handler;
  if (handler) return true;
  if (pthread_atfork(NULL, NULL, forget_other_threads) != 0) return PyErr_NoMemory();
  PyObject *function = PyCFunction_New(&definition, NULL);
  PyObject *enrol = function ? py_import("atexit", "register") : NULL;
  if (enrol) handler = PyObject_CallFunctionObjArgs(enrol, function, NULL);
  Py_XDECREF(enrol);
  Py_XDECREF(function);
  return handler;
}
