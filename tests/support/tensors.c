#include "support/tensors.h"

hetra_tensor *constant_tensor(hetra_dtype dtype, int64_t length, double value) {
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_create(hetra_cpu(0), dtype, 1, &length, &tensor));
  assert_ok(hetra_fill(value, hetra_tensor_view(tensor), NULL));
  return tensor;
}

float first_value(const hetra_view *view) {
  float value = -1;
  hetra_view first = *view, result = hetra_view_dense(&value, HETRA_F32, 0, NULL);
  first.rank = 0;
  assert_ok(hetra_copy(&first, &result, NULL));
  assert_ok(hetra_stream_synchronize(NULL));
  return value;
}

void count_deletion(void *counter) { ++*(atomic_int *)counter; }
