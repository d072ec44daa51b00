#include "support/array.h"

#include "support/test.h"

#define MARGIN 64

static bool one_in(generator *from, int64_t chances) {
  return random_between(from, 1, chances) == 1;
}

dimensions random_dimensions(generator *from, int64_t most) {
  dimensions shape = {(int32_t)random_between(from, 0, one_in(from, 4) ? HETRA_MAX_RANK : 3)};
  for (int32_t i = 0; i < shape.rank; i++) {
    int64_t limit = shape.rank == 1 ? most : shape.rank > 3 || one_in(from, 3) ? 4 : 300;
    shape.size[i] = random_between(from, 1, limit < most ? limit : most);
    most /= shape.size[i];
  }
  return shape;
}

array array_create(generator *from, hetra_dtype dtype, dimensions shape, bool is_input) {
  array self = {hetra_view_dense(NULL, dtype, shape.rank, shape.size), 1};
  bool permuted = one_in(from, 2), irregular = one_in(from, 2);
  int32_t order[HETRA_MAX_RANK] = {0};
  for (int32_t i = 0; i < shape.rank; i++) {
    int64_t j = permuted ? random_between(from, 0, i) : i;
    order[i] = order[j];
    order[j] = shape.rank - 1 - i;
  }
  int64_t span = 1, first = 1;
  for (int32_t i = 0; i < shape.rank; i++) {
    int64_t size = shape.size[order[i]], stride = span;
    if (irregular && one_in(from, 3))
      stride += random_between(from, 1, i == 0 || one_in(from, 2) ? 3 : 100);
    if (irregular && is_input && one_in(from, 6)) stride = random_between(from, 0, 1);
    span += stride * (size - 1);
    bool reversed = irregular && one_in(from, 4);
    if (reversed) first += stride * (size - 1);
    self.view.strides[order[i]] = reversed ? -stride : stride;
    self.count *= size;
  }
  int64_t element = hetra_dtype_size(dtype);
  self.size = (size_t)(MARGIN + (span + 1) * element + MARGIN) / 8 * 8;
  uint64_t *memory = allocate(self.size, 1);
  for (size_t i = 0; i < self.size / 8; i++) memory[i] = random_bits(from);
  self.view.data = memory;
  self.view.offset = MARGIN + first * element;
  return self;
}

array array_clone(const array *self) {
  array clone = *self;
  clone.view.data = memcpy(allocate(self->size, 1), self->view.data, self->size);
  return clone;
}

void array_destroy(array *self) { free(self->view.data); }

static char *element_at(const hetra_view *view, int64_t index) {
  int64_t position = 0;
  for (int32_t i = view->rank - 1; i >= 0; index /= view->shape[i--]) {
    position += index % view->shape[i] * view->strides[i];
  }
  return (char *)view->data + view->offset + position * hetra_dtype_size(view->dtype);
}

uint64_t array_get(const array *self, int64_t index) {
  uint64_t bits = 0;
  memcpy(&bits, element_at(&self->view, index), (size_t)hetra_dtype_size(self->view.dtype));
  return bits;
}

void array_set(const array *self, int64_t index, uint64_t bits) {
  memcpy(element_at(&self->view, index), &bits, (size_t)hetra_dtype_size(self->view.dtype));
}

void assert_same_memory(const array *actual, const array *expected) {
  const uint8_t *ours = actual->view.data, *theirs = expected->view.data;
  if (memcmp(ours, theirs, expected->size) == 0) return;
  int64_t at = 0;
  while (ours[at] == theirs[at]) at++;
  fail_at(__FILE__, __LINE__,
          "%s: 0x%02x instead of 0x%02x, %" PRId64 " bytes from the first element",
          hetra_dtype_name(actual->view.dtype), ours[at], theirs[at], at - actual->view.offset);
}
