// The parts of hetra.Tensor that have files of their own.
#ifndef HETRA_PYTHON_TENSOR_H
#define HETRA_PYTHON_TENSOR_H

#include "binding.h"

// Accessors, which take a Tensor and cannot fail (tensor.c).
const hetra_view *py_view_of(PyObject *tensor);
int64_t py_tensor_count(PyObject *tensor);
int64_t py_tensor_bytes(PyObject *tensor);

// A dense copy, made in the order of the current streams of both devices (tensor_copy.c).
PyObject *py_tensor_copy(PyObject *tensor, hetra_device device, hetra_dtype dtype);

// Conversions, which wait for the values (values.c).
PyObject *py_tensor_to_list(PyObject *tensor);    // nested, or a number if the rank is 0
PyObject *py_tensor_to_number(PyObject *tensor);  // of its only element
PyObject *py_tensor_to_bytes(PyObject *tensor);   // row-major, and little-endian as hosts are

// (layout, bytes) of any library's tensor, or None unless it is on the host and no queued work
// would have to be waited for.
PyObject *py_peek(PyObject *object);

// The reverse of py_tensor_to_bytes, with the dtype, shape and device of `layout`.
PyObject *py_tensor_from_bytes(PyObject *bytes, const hetra_view *layout);

// tensor[key], for integers, slices and an ellipsis (indexing.c).
PyObject *py_tensor_index(PyObject *tensor, PyObject *key);
PyObject *py_tensor_iterate(PyObject *tensor);  // tensor[0], tensor[1] and so on

// A Tensor for another view of a tensor's memory.
PyObject *py_from_view(const hetra_view *view);

#endif
