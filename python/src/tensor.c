// hetra.Tensor.
#include "tensor.h"

#include "dlpack.h"

// Of what a pickle holds. A new format gets a new number, and the old ones still load.
enum { PICKLE_VERSION = 1 };

typedef struct tensor_object {
  PyObject ob_base;
  hetra_tensor *tensor;
} tensor_object;

static PyTypeObject *tensor_type;

hetra_tensor *py_tensor_of(PyObject *object) {
  return Py_IS_TYPE(object, tensor_type) ? ((tensor_object *)object)->tensor : NULL;
}

const hetra_view *py_view_of(PyObject *tensor) { return hetra_tensor_view(py_tensor_of(tensor)); }

PyObject *py_from_tensor(hetra_tensor *tensor) {
  tensor_object *self = py_new(tensor_type);
  if (self) {
    self->tensor = tensor;
  } else {
    hetra_tensor_release(tensor);
  }
  return (PyObject *)self;
}

PyObject *py_from_view(const hetra_view *view) {
  hetra_tensor *tensor;
  return py_check(hetra_tensor_from_view(view, &tensor)) ? py_from_tensor(tensor) : NULL;
}

static void tensor_dealloc(PyObject *self) {
  hetra_tensor_release(py_tensor_of(self));
  py_free(self);
  py_collect();
}

int64_t py_tensor_count(PyObject *tensor) {
  int64_t count = 0;
  return hetra_view_count(py_view_of(tensor), &count) == HETRA_OK ? count : 0;
}

int64_t py_tensor_bytes(PyObject *tensor) {
  return py_tensor_count(tensor) * hetra_dtype_size(py_view_of(tensor)->dtype);
}

PY_GETTER(get_shape) { return py_from_integers(py_view_of(self)->rank, py_view_of(self)->shape); }
PY_GETTER(get_ndim) { return PyLong_FromLong(py_view_of(self)->rank); }
PY_GETTER(get_dtype) { return py_from_dtype(py_view_of(self)->dtype); }
PY_GETTER(get_device) { return py_from_device(py_view_of(self)->device); }
PY_GETTER(get_read_only) { return PyBool_FromLong(hetra_view_is_read_only(py_view_of(self))); }
PY_GETTER(get_version) { return PyLong_FromUnsignedLongLong(hetra_view_version(py_view_of(self))); }
PY_GETTER(get_stamp) { return PyLong_FromUnsignedLongLong(hetra_view_stamp(py_view_of(self))); }
PY_GETTER(get_nbytes) { return PyLong_FromLongLong(py_tensor_bytes(self)); }

static PyObject *tensor_repr(PyObject *self) {
  PyObject *shape = get_shape(self, NULL), *dtype = get_dtype(self, NULL), *text = NULL;
  if (shape && dtype) {
    text = PyUnicode_FromFormat("<hetra.Tensor %R of %U on %s>", shape, dtype,
                                hetra_device_label(py_view_of(self)->device).text);
  }
  Py_XDECREF(shape);
  Py_XDECREF(dtype);
  return text;
}

static Py_ssize_t tensor_length(PyObject *self) {
  if (py_view_of(self)->rank > 0) return py_view_of(self)->shape[0];
  py_fail(PyExc_TypeError, "a tensor of rank 0 has no length");
  return -1;
}

// As in PyTorch and NumPy. Python would go by the length, so that zeros(1) would be true.
static int tensor_truth(PyObject *self) {
  PyObject *number = py_tensor_to_number(self);
  int truth = number ? PyObject_IsTrue(number) : -1;
  Py_XDECREF(number);
  return truth;
}

static PyObject *number_as(PyObject *self, unaryfunc convert) {
  PyObject *number = py_tensor_to_number(self), *converted = number ? convert(number) : NULL;
  Py_XDECREF(number);
  return converted;
}

static PyObject *tensor_float(PyObject *self) { return number_as(self, PyNumber_Float); }
static PyObject *tensor_integer(PyObject *self) { return number_as(self, PyNumber_Long); }

// Python would compare the rows by identity, and never find anything.
static int tensor_contains(PY_UNUSED PyObject *self, PY_UNUSED PyObject *wanted) {
  py_fail(PyExc_TypeError, "a tensor cannot be searched; search its tolist()");
  return -1;
}

// Tensors compare by identity, so `t[0] == 1` would be quietly false.
static PyObject *tensor_compare(PY_UNUSED PyObject *self, PyObject *other,
                                PY_UNUSED int operation) {
  if (!PyLong_Check(other) && !PyFloat_Check(other)) return Py_NewRef(Py_NotImplemented);
  return py_none_if(
      py_fail(PyExc_TypeError, "a tensor cannot be compared with a number; compare its item()"));
}

static Py_hash_t tensor_hash(PyObject *self) { return (Py_hash_t)((uintptr_t)self / 8); }

PY_FUNCTION(numel, "numel", "($self)", "The number of elements.") {
  return PyLong_FromLongLong(py_tensor_count(self));
}

PY_FUNCTION(stride, "stride", "($self, dim=None)", "The strides, or one of them, in elements.") {
  const hetra_view *view = py_view_of(self);
  int32_t dimension = 0;
  if (!arguments[0]) return py_from_integers(view->rank, view->strides);
  if (!py_to_int32("dim", arguments[0], &dimension)) return NULL;
  if (dimension < -view->rank || dimension >= view->rank) {
    return py_none_if(
        py_fail(PyExc_IndexError, "dim is %d, but the tensor has rank %d", dimension, view->rank));
  }
  return PyLong_FromLongLong(view->strides[dimension < 0 ? dimension + view->rank : dimension]);
}

PY_FUNCTION(data_ptr, "data_ptr", "($self)",
            "The first element's address, or the device's handle plus its offset.") {
  return PyLong_FromVoidPtr(hetra_view_address(py_view_of(self)));
}

PY_FUNCTION(is_contiguous, "is_contiguous", "($self)", "Whether it is row-major with no gaps.") {
  return PyBool_FromLong(hetra_view_is_dense(py_view_of(self)));
}

PY_FUNCTION(copy, "clone", "($self)", "A contiguous copy.") {
  return py_tensor_copy(self, py_view_of(self)->device, py_view_of(self)->dtype);
}

PY_FUNCTION(contiguous, "contiguous", "($self)", "Itself if it is contiguous, or else a copy.") {
  return hetra_view_is_dense(py_view_of(self)) ? Py_NewRef(self) : copy(self, NULL);
}

PY_FUNCTION(to, "to", "($self, device=None, dtype=None)",
            "Itself if it has that device and dtype, or else a copy. A dtype may come first.") {
  const hetra_view *view = py_view_of(self);
  hetra_device device = {hetra_current_device().type};
  hetra_dtype dtype = view->dtype;
  PyObject *where = arguments[0], *kind = arguments[1];
  if (where && !kind && py_means_dtype(where)) {
    kind = where;
    where = NULL;
  }
  if (!where) device = view->device;
  if (!py_to_device("device", where, &device) || !py_to_dtype("dtype", kind, &dtype)) return NULL;
  if (hetra_device_equal(device, view->device) && dtype == view->dtype) return Py_NewRef(self);
  return py_tensor_copy(self, device, dtype);
}

PY_FUNCTION(reshape, "reshape", "($self, shape)",
            "A view with another shape, in which one size may be -1. It never copies.") {
  int32_t rank = 0;
  int64_t shape[HETRA_MAX_RANK];
  hetra_view view;
  bool made = py_to_integers("shape", arguments[0], HETRA_MAX_RANK, &rank, shape) &&
              py_check(hetra_view_reshape(py_view_of(self), rank, shape, &view));
  return made ? py_from_view(&view) : NULL;
}

PY_FUNCTION(transpose, "transpose", "($self, dim0, dim1)", "A view with two dimensions swapped.") {
  int32_t first = 0, second = 0;
  hetra_view view;
  bool made = py_to_int32("dim0", arguments[0], &first) &&
              py_to_int32("dim1", arguments[1], &second) &&
              py_check(hetra_view_transpose(py_view_of(self), first, second, &view));
  return made ? py_from_view(&view) : NULL;
}

PY_FUNCTION(tolist, "tolist", "($self)", "Waits for the values, and gives them as nested lists.") {
  return py_tensor_to_list(self);
}

PY_FUNCTION(item, "item", "($self)", "Waits for its only element, and gives it as a number.") {
  return py_tensor_to_number(self);
}

PY_FUNCTION(reduce, "__reduce__", "($self)", "Pickles its values, shape, dtype and device.") {
  PyObject *bytes = py_tensor_to_bytes(self);
  if (!bytes) return NULL;
  const hetra_view *view = py_view_of(self);
  return Py_BuildValue("N(iNNss)", py_import("hetra._core", "_load_tensor"), PICKLE_VERSION, bytes,
                       get_shape(self, NULL), hetra_dtype_name(view->dtype),
                       hetra_device_label(view->device).text);
}

PY_FUNCTION(record_stream, "record_stream", "($self, stream)",
            "Keeps the memory from reuse until the stream has passed the work that uses it.") {
  hetra_stream *stream = NULL;
  return py_none_if(py_to_stream("stream", arguments[0], &stream) &&
                    py_check(hetra_view_record_stream(py_view_of(self), stream)));
}

PY_FUNCTION(dlpack_device, "__dlpack_device__", "($self)", "DLPack's device type and index.") {
  hetra_view view = *py_view_of(self);
  hetra_dlpack_tensor described;
  if (!py_check(hetra_view_to_dlpack(&view, &described))) return NULL;
  return Py_BuildValue("(ii)", described.device_type, described.device_id);
}

// Where __dlpack__'s dl_device asks for the tensor: where it is, or on the host.
static bool choose_device(PyObject *self, PyObject *wanted, hetra_device *device) {
  hetra_view view = *py_view_of(self);
  hetra_dlpack_tensor own;
  int32_t count = 0;
  int64_t pair[2] = {0};
  if (!wanted) return true;
  if (!py_to_integers("dl_device", wanted, 2, &count, pair) ||
      !py_check(hetra_view_to_dlpack(&view, &own))) {
    return false;
  }
  if (pair[0] == own.device_type && pair[1] == own.device_id) return true;
  *device = hetra_cpu(0);
  return (pair[0] == 1 && pair[1] == 0) ||
         py_fail(PyExc_BufferError, "a tensor is exported where it is or to the host, not to %R",
                 wanted);
}

PY_FUNCTION(dlpack, "__dlpack__",
            "($self, *, stream=None, max_version=None, dl_device=None, copy=None)",
            "A DLPack capsule, ordered after the work that is queued on the tensor.") {
  enum { STREAM, MAX_VERSION, DL_DEVICE, COPY };
  hetra_device device = py_view_of(self)->device;
  if (!choose_device(self, arguments[DL_DEVICE], &device)) return NULL;
  bool moves = !hetra_device_equal(device, py_view_of(self)->device), copies = moves;
  if (!py_to_bool("copy", arguments[COPY], &copies)) return NULL;
  if (moves && !copies) return py_none_if(py_fail(PyExc_BufferError, "dl_device needs a copy"));
  if (copies && !py_wait_tensor(py_tensor_of(self))) return NULL;
  PyObject *source =
      copies ? py_tensor_copy(self, device, py_view_of(self)->dtype) : Py_NewRef(self);
  if (!source) return NULL;
  PyObject *capsule =
      py_dlpack_export(py_tensor_of(source), arguments[STREAM], arguments[MAX_VERSION]);
  Py_DECREF(source);
  return capsule;
}

PY_FUNCTION(array, "__array__", "($self, dtype=None, copy=None)",
            "A NumPy array that shares the memory, which must be the host's.") {
  PyObject *share = py_import("numpy", "from_dlpack");
  PyObject *shared = share ? PyObject_CallFunctionObjArgs(share, self, NULL) : NULL;
  Py_XDECREF(share);
  bool copies = false;
  PyObject *result = NULL;
  if (shared && py_to_bool("copy", arguments[1], &copies)) {
    result = copies ? PyObject_CallMethod(shared, "copy", NULL) : Py_NewRef(shared);
  }
  Py_XDECREF(shared);
  return result;  // NumPy itself casts it to `dtype`
}

static PyMethodDef methods[] = {PY_ENTRY(numel),
                                PY_ENTRY(stride),
                                PY_ENTRY(data_ptr),
                                PY_ENTRY(is_contiguous),
                                PY_ENTRY(copy),
                                PY_ENTRY(contiguous),
                                PY_ENTRY(to),
                                PY_ENTRY(reshape),
                                PY_ENTRY(transpose),
                                PY_ENTRY(tolist),
                                PY_ENTRY(item),
                                PY_ENTRY(reduce),
                                PY_ENTRY(record_stream),
                                PY_ENTRY(dlpack_device),
                                PY_ENTRY(dlpack),
                                PY_ENTRY(array),
                                {NULL}};

static PyGetSetDef properties[] = {
    {"shape", get_shape, NULL, "The size of each dimension."},
    {"ndim", get_ndim, NULL, "The number of dimensions."},
    {"dtype", get_dtype, NULL, "The type of the elements."},
    {"device", get_device, NULL, "Where the memory is."},
    {"nbytes", get_nbytes, NULL, "The size of the elements together."},
    {"read_only", get_read_only, NULL, "Whether it is refused as an output."},
    {"version", get_version, NULL, "Rises with each write to its memory through a hetra.Tensor."},
    {"_stamp", get_stamp, NULL, "The same only while its values are; 0 if others can write them."},
    {NULL}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Memory on a device with a dtype, a shape and strides. See empty and from_dlpack."},
    {Py_tp_dealloc, tensor_dealloc},
    {Py_tp_repr, tensor_repr},
    {Py_tp_richcompare, tensor_compare},
    {Py_tp_hash, tensor_hash},
    {Py_tp_iter, py_tensor_iterate},
    {Py_nb_bool, tensor_truth},
    {Py_nb_float, tensor_float},
    {Py_nb_int, tensor_integer},
    {Py_sq_contains, tensor_contains},
    {Py_mp_length, tensor_length},
    {Py_mp_subscript, py_tensor_index},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0}};

// `arguments` are the shape, the dtype and the device.
static bool to_layout(PyObject *const *arguments, hetra_view *layout) {
  *layout = (hetra_view){.device = hetra_current_device(), .dtype = HETRA_F32};
  return py_to_integers("shape", arguments[0], HETRA_MAX_RANK, &layout->rank, layout->shape) &&
         py_to_dtype("dtype", arguments[1], &layout->dtype) &&
         py_to_device("device", arguments[2], &layout->device);
}

PY_FUNCTION(empty, "empty", "(shape, dtype='float32', device=None)", "An uninitialised tensor.") {
  hetra_view layout;
  return to_layout(arguments, &layout) ? py_empty_like(NULL, &layout) : NULL;
}

PY_FUNCTION(empty_like, "_empty_like", "(like, shape, dtype, device)",
            "The same, from the library that `like` comes from.") {
  hetra_view layout;
  return to_layout(&arguments[1], &layout) ? py_empty_like(arguments[0], &layout) : NULL;
}

PY_FUNCTION(load, "_load_tensor", "(version, data, shape, dtype, device)",
            "Saved pickles call this, so its name and parameters never change.") {
  int32_t version = 0;
  hetra_view layout;
  if (!py_to_int32("version", arguments[0], &version)) return NULL;
  if (version != PICKLE_VERSION) {
    return py_none_if(py_raise(hetra_fail(
        HETRA_ERROR_INCOMPATIBLE, "the tensor was pickled in format %d, and Hetra %s reads %d",
        version, hetra_version(), PICKLE_VERSION)));
  }
  return to_layout(&arguments[2], &layout) ? py_tensor_from_bytes(arguments[1], &layout) : NULL;
}

PY_FUNCTION(from_dlpack, "from_dlpack", "(tensor, /)",
            "A Tensor that shares the memory of any library's tensor, or of a DLPack capsule.") {
  hetra_tensor *tensor = NULL;
  return py_to_tensor("tensor", arguments[0], PY_SHARE, &tensor) ? py_from_tensor(tensor) : NULL;
}

PY_FUNCTION(peek, "_peek", "(tensor)",
            "A host tensor's layout and bytes, or None if they cannot be had without waiting.") {
  return py_peek(arguments[0]);
}

PY_FUNCTION(check_input, "_check_input", "(name, tensor)",
            "Raises if a result that is computed from the tensor now would need a derivative.") {
  const char *name = "";
  return py_none_if(py_to_text("name", arguments[0], &name) &&
                    py_check_autograd(name, arguments[1], PY_READ));
}

static PyMethodDef functions[] = {
    PY_ENTRY(check_input), PY_ENTRY(empty), PY_ENTRY(empty_like), PY_ENTRY(peek), PY_ENTRY(load),
    PY_ENTRY(from_dlpack), {NULL}};

bool py_init_tensor(PyObject *module) {
  static PyType_Spec spec = {"hetra.Tensor", sizeof(tensor_object), 0,
                             PY_TYPE_FLAGS | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  return py_add_type(module, &spec, &tensor_type) && PyModule_AddFunctions(module, functions) == 0;
}
