// hetra.Generator, and the random fills.
#include "call.h"

typedef struct generator_object {
  PyObject ob_base;
  hetra_generator *generator;
} generator_object;

static PyTypeObject *generator_type;

static hetra_generator *generator_of(PyObject *self) {
  return ((generator_object *)self)->generator;
}

static PyObject *wrap(hetra_generator *generator) {
  generator_object *self = py_new(generator_type);
  if (self) self->generator = hetra_generator_retain(generator);
  return (PyObject *)self;
}

bool py_to_generator(const char *name, PyObject *object, hetra_generator **result) {
  if (!object) return true;
  if (!Py_IS_TYPE(object, generator_type)) return py_wrong_type(name, "a hetra.Generator", object);
  *result = generator_of(object);
  return true;
}

// As in PyTorch, a negative seed counts back from 2^64.
static bool to_seed(PyObject *object, uint64_t *seed) {
  if (!object) return true;
  if (!PyIndex_Check(object)) return py_wrong_type("seed", "an integer", object);
  PyObject *integer = PyNumber_Index(object);
  if (!integer) return py_blame(PyExc_TypeError, "seed", "must be an integer");
  int overflow;
  *seed = (uint64_t)PyLong_AsLongLongAndOverflow(integer, &overflow);
  if (overflow) *seed = PyLong_AsUnsignedLongLong(integer);
  Py_DECREF(integer);
  return !PyErr_Occurred() || py_blame(PyExc_ValueError, "seed", "must fit in 64 bits");
}

static PyObject *generator_new(PY_UNUSED PyTypeObject *type, PyObject *given, PyObject *keywords) {
  static char *names[] = {"seed", NULL};
  PyObject *number = Py_None;
  uint64_t seed = 0;
  hetra_generator *generator;
  if (!PyArg_ParseTupleAndKeywords(given, keywords, "|O:Generator", names, &number) ||
      !to_seed(number == Py_None ? NULL : number, &seed) ||
      !py_check(hetra_generator_create(seed, &generator))) {
    return NULL;
  }
  bool is_seeded = number != Py_None || py_check(hetra_generator_seed_from_entropy(generator));
  PyObject *self = is_seeded ? wrap(generator) : NULL;
  hetra_generator_release(generator);
  return self;
}

static void generator_dealloc(PyObject *self) {
  hetra_generator_release(generator_of(self));
  py_free(self);
}

PY_FUNCTION(manual_seed, "manual_seed", "($self, seed)",
            "Starts again from the seed, and returns itself.") {
  uint64_t seed = 0;
  bool done =
      to_seed(arguments[0], &seed) && py_check(hetra_generator_seed(generator_of(self), seed));
  return done ? Py_NewRef(self) : NULL;
}

PY_FUNCTION(initial_seed, "initial_seed", "($self)", "The seed that it last started from.") {
  uint64_t seed;
  if (!py_check(hetra_generator_initial_seed(generator_of(self), &seed))) return NULL;
  return PyLong_FromUnsignedLongLong(seed);
}

PY_FUNCTION(seed_anew, "seed", "($self)", "Starts again from a random seed, and returns that.") {
  if (!py_check(hetra_generator_seed_from_entropy(generator_of(self)))) return NULL;
  return initial_seed(self, NULL);
}

PY_FUNCTION(get_state, "get_state", "($self)", "Its state, as 16 of uint8 on the host.") {
  hetra_random_state state;
  hetra_view bytes = hetra_view_1d(state.bytes, HETRA_U8, sizeof state.bytes);
  if (!py_check(hetra_generator_get_state(generator_of(self), &state))) return NULL;
  // Its own memory rather than the allocator's, so that saving a state moves no memory figure.
  bytes.data = malloc(sizeof state);
  if (!bytes.data) return PyErr_NoMemory();
  memcpy(bytes.data, &state, sizeof state);
  hetra_tensor *tensor;
  if (py_check(hetra_tensor_wrap(&bytes, 0, free, bytes.data, &tensor))) {
    return py_from_tensor(tensor);
  }
  free(bytes.data);
  return NULL;
}

PY_FUNCTION(set_state, "set_state", "($self, new_state)",
            "Goes back to a state of get_state, and returns itself.") {
  hetra_random_state state;
  PY_CALL(call, NULL);
  const hetra_view *given;
  if (!py_borrow(&call, "new_state", arguments[0], PY_READ, &given)) return NULL;
  if (given->dtype != HETRA_U8 || given->rank != 1 || given->shape[0] != sizeof state.bytes ||
      given->device.type != HETRA_DEVICE_CPU) {
    return py_none_if(py_fail(PyExc_ValueError, "new_state must be 16 of uint8 on the host"));
  }
  if (given->storage && !py_wait_tensor(py_tensor_of(arguments[0]))) return NULL;
  const uint8_t *bytes = hetra_view_address(given);
  for (int i = 0; i < given->shape[0]; i++) state.bytes[i] = bytes[i * given->strides[0]];
  return py_check(hetra_generator_set_state(generator_of(self), &state)) ? Py_NewRef(self) : NULL;
}

PY_FUNCTION(reduce, "__reduce__", "($self)", "Pickles its state, which has its own version.") {
  hetra_random_state state;
  if (!py_check(hetra_generator_get_state(generator_of(self), &state))) return NULL;
  return Py_BuildValue("O()N", generator_type,
                       PyBytes_FromStringAndSize((const char *)state.bytes, sizeof state.bytes));
}

PY_FUNCTION(restore, "__setstate__", "($self, state, /)", "Takes what __reduce__ saved.") {
  hetra_random_state state;
  return py_none_if(py_to_bytes("state", arguments[0], state.bytes, sizeof state.bytes) &&
                    py_check(hetra_generator_set_state(generator_of(self), &state)));
}

static PyMethodDef methods[] = {
    PY_ENTRY(manual_seed), PY_ENTRY(initial_seed), PY_ENTRY(seed_anew), PY_ENTRY(get_state),
    PY_ENTRY(set_state),   PY_ENTRY(reduce),       PY_ENTRY(restore),   {NULL}};

static PyType_Slot slots[] = {
    {Py_tp_doc,
     "Generator(seed=None)\n--\n\n"
     "A Philox4x32-10 generator, which serves any device. With no seed it starts from entropy."},
    {Py_tp_new, generator_new},
    {Py_tp_dealloc, generator_dealloc},
    {Py_tp_methods, methods},
    {0}};

PY_FUNCTION(default_generator, "default_generator", "(device=None)",
            "The generator that the device's fills use unless they are given one.") {
  hetra_device device = hetra_current_device();
  hetra_generator *generator;
  bool found = py_to_device("device", arguments[0], &device) &&
               py_check(hetra_default_generator(device, &generator));
  return found ? wrap(generator) : NULL;
}

// ---- Fills. Each takes the output, two numbers, and then these.

#define FILL_KEYWORDS "*, generator=None, stream=None)"
enum { OUTPUT, FIRST, SECOND, GENERATOR, STREAM };

static bool borrow_output(py_call *call, PyObject *const *arguments, hetra_generator **generator,
                          const hetra_view **output) {
  *generator = NULL;
  return py_to_generator("generator", arguments[GENERATOR], generator) &&
         py_borrow(call, "output", arguments[OUTPUT], PY_WRITE, output);
}

static PyObject *fill_floats(__typeof__(hetra_random_uniform) *fill, PyObject *const *arguments,
                             const char *first_name, const char *second_name) {
  PY_CALL(call, arguments[STREAM]);
  hetra_generator *generator;
  const hetra_view *output;
  float first = 0, second = 1;
  bool done = py_to_float(first_name, arguments[FIRST], &first) &&
              py_to_float(second_name, arguments[SECOND], &second) &&
              borrow_output(&call, arguments, &generator, &output) &&
              PY_RUN(&call, fill(generator, first, second, output, call.stream));
  return done ? Py_NewRef(arguments[OUTPUT]) : NULL;
}

PY_FUNCTION(fill_uniform, "fill_uniform", "(output, low=0.0, high=1.0, " FILL_KEYWORDS,
            "Fills `output` with numbers in [low, high), and returns it.") {
  return fill_floats(hetra_random_uniform, arguments, "low", "high");
}

PY_FUNCTION(fill_normal, "fill_normal", "(output, mean=0.0, std=1.0, " FILL_KEYWORDS,
            "Fills `output` with normally distributed numbers, and returns it.") {
  return fill_floats(hetra_random_normal, arguments, "mean", "std");
}

PY_FUNCTION(fill_integers, "fill_integers", "(output, low, high, " FILL_KEYWORDS,
            "Fills `output` with integers in [low, high), and returns it.") {
  PY_CALL(call, arguments[STREAM]);
  hetra_generator *generator;
  const hetra_view *output;
  int64_t low = 0, high = 0;
  bool done = py_to_int64("low", arguments[FIRST], &low) &&
              py_to_int64("high", arguments[SECOND], &high) &&
              borrow_output(&call, arguments, &generator, &output) &&
              PY_RUN(&call, hetra_random_integers(generator, low, high, output, call.stream));
  return done ? Py_NewRef(arguments[OUTPUT]) : NULL;
}

PY_FUNCTION(dropout, "dropout",
            "(input, p=0.5, *, output=None, mask=None, generator=None, stream=None)",
            "Zeroes each element with probability p and scales the rest. Returns the output.") {
  enum { INPUT, PROBABILITY, RESULT, MASK, SOURCE, QUEUE };
  PY_CALL(call, arguments[QUEUE]);
  hetra_generator *generator = NULL;
  const hetra_view *input, *output, *mask;
  float probability = 0.5F;
  if (!py_to_float("p", arguments[PROBABILITY], &probability) ||
      !py_to_generator("generator", arguments[SOURCE], &generator) ||
      !py_borrow(&call, "input", arguments[INPUT], PY_READ, &input) ||
      !py_borrow(&call, "mask", arguments[MASK], PY_WRITE, &mask)) {
    return NULL;
  }
  PyObject *result =
      py_borrow_output(&call, "output", arguments[RESULT], arguments[INPUT], input, &output);
  bool done = result && PY_RUN(&call, hetra_dropout(generator, probability, input, output, mask,
                                                    call.stream));
  return done ? py_result(result, arguments[RESULT], arguments[INPUT]) : NULL;
}

static PyMethodDef functions[] = {PY_ENTRY(default_generator), PY_ENTRY(fill_uniform),
                                  PY_ENTRY(fill_normal),       PY_ENTRY(fill_integers),
                                  PY_ENTRY(dropout),           {NULL}};

bool py_init_random(PyObject *module) {
  static PyType_Spec spec = {"hetra.Generator", sizeof(generator_object), 0, PY_TYPE_FLAGS, slots};
  return py_add_type(module, &spec, &generator_type) &&
         PyModule_AddFunctions(module, functions) == 0;
}
