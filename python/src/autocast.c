// Autocast scopes, and the casts that an operation written in Python asks for.
#include "call.h"
#include "tensor.h"

typedef struct scope {
  struct scope *outer;
  hetra_autocast_guard guard;
} scope;

static _Thread_local scope *innermost;

PY_FUNCTION(enter, "_autocast_enter", "(enabled, dtype, cache_enabled)", "Begins a scope.") {
  hetra_autocast_state state = {0};
  if (!py_to_bool("enabled", arguments[0], &state.enabled) ||
      !py_to_dtype("dtype", arguments[1], &state.dtype) ||
      !py_to_bool("cache_enabled", arguments[2], &state.cache_enabled)) {
    return NULL;
  }
  scope *entered = calloc(1, sizeof *entered);
  if (!entered) return PyErr_NoMemory();
  if (!py_check(hetra_autocast_guard_enter(&entered->guard, state))) {
    free(entered);
    return NULL;
  }
  entered->outer = innermost;
  innermost = entered;
  return py_none_if(true);
}

PY_FUNCTION(leave, "_autocast_leave", "()", "Ends this thread's innermost scope.") {
  scope *left = innermost;
  if (!left) {
    return py_none_if(
        py_raise(hetra_fail(HETRA_ERROR_INVALID_STATE, "this thread is not inside autocast")));
  }
  innermost = left->outer;
  hetra_autocast_guard_leave(&left->guard);
  free(left);
  py_collect();
  return py_none_if(true);
}

PY_FUNCTION(dtype, "autocast_dtype", "()", "The dtype of this thread's autocast, or None if off.") {
  hetra_autocast_state state = hetra_autocast_current();
  return state.enabled ? py_from_dtype(state.dtype) : py_none_if(true);
}

static bool to_policy(PyObject *object, hetra_cast_policy *policy) {
  static const char *const policies[] = {
      [HETRA_CAST_LOWER] = "lower", [HETRA_CAST_F32] = "float32", [HETRA_CAST_WIDEST] = "widest"};
  int chosen = 0;
  if (!py_to_choice("policy", object, policies, sizeof policies / sizeof *policies, &chosen)) {
    return false;
  }
  *policy = (hetra_cast_policy)chosen;
  return true;
}

static PyObject *cast_inputs(PY_UNUSED PyObject *self, PyObject *given) {
  Py_ssize_t count = PyTuple_Size(given) - 1;
  hetra_cast_policy policy;
  if (!to_policy(count < 0 ? Py_None : PyTuple_GetItem(given, 0), &policy)) return NULL;
  if (count > HETRA_MAX_ARGUMENTS) {
    return py_none_if(py_fail(PyExc_ValueError, "there are %zd tensors, over the limit of %d",
                              count, HETRA_MAX_ARGUMENTS));
  }
  PY_CALL(call, NULL);
  const hetra_view *before[HETRA_MAX_ARGUMENTS], *after[HETRA_MAX_ARGUMENTS];
  const hetra_view **addresses[HETRA_MAX_ARGUMENTS];
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *tensor = PyTuple_GetItem(given, 1 + i);
    if (!py_borrow(&call, "a tensor", tensor == Py_None ? NULL : tensor, PY_SHARE, &before[i])) {
      return NULL;
    }
    after[i] = before[i];
    addresses[i] = &after[i];
  }
  // The results are Hetra's tensors, so they are made on its stream whoever's the inputs are.
  HETRA_SCOPED_CASTS(casts);
  if (!py_call_take_current_stream(&call) ||
      !PY_RUN(&call,
              hetra_autocast_inputs(&casts, policy, (int32_t)count, addresses, call.stream))) {
    return NULL;
  }
  PyObject *results = PyTuple_New(count);
  for (Py_ssize_t i = 0; results && i < count; i++) {
    PyObject *tensor = PyTuple_GetItem(given, 1 + i), *result = NULL;
    if (after[i] == before[i]) {
      result = Py_NewRef(tensor);
    } else if (py_check_autograd("a tensor to be cast", tensor, PY_READ)) {
      result = py_from_view(after[i]);
    }
    if (!result || PyTuple_SetItem(results, i, result) < 0) Py_CLEAR(results);
  }
  return results;
}

static PyMethodDef functions[] = {
    {"autocast_inputs", cast_inputs, METH_VARARGS,
     "autocast_inputs(policy, /, *tensors)\n--\n\n"
     "The tensors as autocast wants them for a policy: 'lower', 'float32' or 'widest'.\n"
     "A cast is a hetra.Tensor, which other calls may be given too."},
    PY_ENTRY(enter),
    PY_ENTRY(leave),
    PY_ENTRY(dtype),
    {NULL}};

bool py_init_autocast(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
