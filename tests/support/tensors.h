// Small CPU tensors whose elements tests set and read as plain numbers.
#ifndef HETRA_TESTS_TENSORS_H
#define HETRA_TESTS_TENSORS_H

#include "support/test.h"

// One dimension, on cpu:0, with every element `value` once the current stream has passed.
hetra_tensor *constant_tensor(hetra_dtype dtype, int64_t length, double value);

// The first element of a floating-point view, in the current stream's order.
float first_value(const hetra_view *view);

// A deleter that adds one to an atomic_int.
void count_deletion(void *counter);

// Another library takes an f32 tensor through DLPack, sets its first element and lets go.
void overwrite_as_consumer(hetra_tensor *tensor, float value);

// Another library takes the tensor through DLPack, and gives it back as its own.
hetra_tensor *import_alias(hetra_tensor *tensor);

#endif
