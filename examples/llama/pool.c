#include "pool.h"

#include <stdlib.h>

hetra_status pool_add(pool *self, hetra_dtype dtype, int64_t rows, int64_t columns,
                      hetra_view *view) {
  if (self->count == self->capacity) {
    size_t capacity = 2 * self->capacity + 64;
    void *grown = realloc((void *)self->tensors, capacity * sizeof(hetra_tensor *));
    if (!grown) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory for a list of tensors");
    self->tensors = (hetra_tensor **)grown;
    self->capacity = capacity;
  }
  // A rank's share may be empty, and C allows no arithmetic on an empty tensor's null address.
  int64_t shape[] = {rows ? rows : 1, columns ? columns : 1};
  HETRA_TRY(hetra_tensor_create(hetra_cpu(0), dtype, 2, shape, &self->tensors[self->count]));
  *view = *hetra_tensor_view(self->tensors[self->count++]);
  view->shape[0] = rows;
  view->shape[1] = columns;
  return HETRA_OK;
}

hetra_status pool_add_floats(pool *self, int64_t rows, int64_t columns, float **data) {
  hetra_view view = {0};
  HETRA_TRY(pool_add(self, HETRA_F32, rows, columns, &view));
  *data = hetra_view_address(&view);
  return HETRA_OK;
}

void pool_release(pool *self) {
  while (self->count) hetra_tensor_release(self->tensors[--self->count]);
  free((void *)self->tensors);
  *self = (pool){0};
}
