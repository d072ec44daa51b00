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

static hetra_dlpack_versioned *export(hetra_tensor *tensor) {
  struct DLManagedTensorVersioned *managed = NULL;
  assert_ok(hetra_tensor_to_dlpack(tensor, NULL, &managed));
  return (hetra_dlpack_versioned *)managed;
}

static void end_export(hetra_dlpack_versioned *managed) {
  managed->deleter((struct DLManagedTensorVersioned *)managed);
}

void overwrite_as_consumer(hetra_tensor *tensor, float value) {
  hetra_dlpack_versioned *managed = export(tensor);
  *(float *)managed->dl_tensor.data = value;
  end_export(managed);
}

static void delete_alias(struct DLManagedTensor *alias) {
  end_export(((hetra_dlpack_legacy *)alias)->manager_ctx);
  free(alias);
}

hetra_tensor *import_alias(hetra_tensor *tensor) {
  hetra_dlpack_versioned *managed = export(tensor);
  hetra_dlpack_legacy *alias = allocate(1, sizeof *alias);
  *alias = (hetra_dlpack_legacy){managed->dl_tensor, managed, delete_alias};
  hetra_tensor *imported = NULL;
  assert_ok(hetra_tensor_from_legacy_dlpack((struct DLManagedTensor *)alias, &imported));
  return imported;
}
