// Copying a tensor to another device or dtype.
#include "call.h"
#include "tensor.h"

// Orders the current stream of `device` after that of `earlier`.
static bool follow(hetra_device device, hetra_device earlier) {
  hetra_stream *stream, *other;
  if (hetra_device_equal(device, earlier)) return true;
  if (!py_check(hetra_current_stream(device, &stream)) ||
      !py_check(hetra_current_stream(earlier, &other))) {
    return false;
  }
  if (device.type != earlier.type) return py_wait_stream(other);
  return py_stream_wait_stream(stream, other);
}

static bool copy_into(PyObject *target, PyObject *source) {
  PY_CALL(call, NULL);
  const hetra_view *input, *output;
  if (!py_borrow(&call, "output", target, PY_WRITE, &output) ||
      !py_borrow(&call, "input", source, PY_READ, &input)) {
    return false;
  }
  bool downloads =
      output->device.type == HETRA_DEVICE_CPU && input->device.type != HETRA_DEVICE_CPU;
  hetra_device runner = downloads ? input->device : output->device;
  return follow(runner, downloads ? output->device : input->device) &&
         PY_RUN(&call, hetra_copy(input, output, call.stream)) && follow(output->device, runner);
}

static PyObject *copy_directly(PyObject *tensor, hetra_device device, hetra_dtype dtype) {
  hetra_view layout = *py_view_of(tensor);
  layout.device = device;
  layout.dtype = dtype;
  PyObject *copy = py_empty_like(NULL, &layout);
  if (copy && !copy_into(copy, tensor)) Py_CLEAR(copy);
  return copy;
}

PyObject *py_tensor_copy(PyObject *tensor, hetra_device device, hetra_dtype dtype) {
  hetra_device_type from = py_view_of(tensor)->device.type;
  if (from == device.type || from == HETRA_DEVICE_CPU || device.type == HETRA_DEVICE_CPU) {
    return copy_directly(tensor, device, dtype);
  }
  PyObject *staged = copy_directly(tensor, hetra_cpu(0), dtype);  // two back ends meet on the host
  PyObject *copy = staged ? copy_directly(staged, device, dtype) : NULL;
  Py_XDECREF(staged);
  return copy;
}
