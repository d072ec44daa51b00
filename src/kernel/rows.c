#include "kernel/rows.h"

void hetra_rows_init(hetra_rows *rows, const hetra_view *view, int64_t element_size) {
  rows->data = view ? hetra_view_address(view) : NULL;
  rows->element_size = rows->step = element_size;
  rows->length = rows->count = rows->outer[0].size = 1;
  rows->outer[0].stride = 0;
  rows->depth = 1;
  if (!view || view->rank == 0) return;

  // The strides of an empty view, and of a dimension of one, were not checked and mean nothing.
  int32_t last = view->rank - 1;
  rows->length = view->shape[last];
  for (int32_t i = 0; i < last; i++) rows->count *= view->shape[i];
  if (rows->length == 0 || rows->count == 0) return;
  if (rows->length > 1) rows->step = view->strides[last] * element_size;

  int32_t depth = 0;
  for (int32_t i = last - 1; i >= 0; i--) {
    if (view->shape[i] == 1) continue;
    int64_t stride = view->strides[i] * element_size;
    if (depth > 0 && stride == rows->outer[depth - 1].size * rows->outer[depth - 1].stride) {
      rows->outer[depth - 1].size *= view->shape[i];
    } else {
      rows->outer[depth].size = view->shape[i];
      rows->outer[depth++].stride = stride;
    }
  }
  if (depth > 1) rows->depth = depth;
}

HETRA_INLINE void copy_each(hetra_strip to, hetra_strip from, int64_t count, size_t size) {
  for (int64_t i = 0; i < count; i++)
    memcpy(to.data + i * to.step, from.data + i * from.step, size);
}

void hetra_strip_copy(hetra_strip to, hetra_strip from, int64_t count, int64_t element_size) {
  if (to.data == from.data && to.step == from.step) return;
  if (to.step == element_size && from.step == element_size) {
    memcpy(to.data, from.data, (size_t)(count * element_size));
    return;
  }
  switch (element_size) {
    case 1: copy_each(to, from, count, 1); break;
    case 2: copy_each(to, from, count, 2); break;
    case 4: copy_each(to, from, count, 4); break;
    default: copy_each(to, from, count, 8); break;
  }
}

static HETRA_NOINLINE void transfer_strips(const hetra_rows *rows, int64_t first, int64_t count,
                                           char *packed, bool reading) {
  if (!rows->data) return;  // an empty view
  assert(count == 0 || (first >= 0 && first + count <= rows->count * rows->length));
  int64_t size = rows->element_size;
  int64_t length = hetra_rows_can_join(rows) ? rows->length * rows->count : rows->length;
  for (hetra_stretch s = hetra_stretch_first(length, first, count); s.count;
       hetra_stretch_next(&s)) {
    hetra_strip strided = hetra_rows_strip(rows, s.row, s.column);
    hetra_strip dense = {packed + s.done * size, size};
    hetra_strip_copy(reading ? dense : strided, reading ? strided : dense, s.count, size);
  }
}

HETRA_INLINE void transfer(const hetra_rows *rows, int64_t first, int64_t count, char *packed,
                           bool reading) {
  if (hetra_rows_are_dense(rows)) {
    char *place = rows->data + first * rows->step;
    memmove(reading ? packed : place, reading ? place : packed, (size_t)(count * rows->step));
  } else {
    transfer_strips(rows, first, count, packed, reading);
  }
}

void hetra_rows_read(const hetra_rows *rows, int64_t first, int64_t count, void *packed) {
  transfer(rows, first, count, packed, true);
}

void hetra_rows_write(const hetra_rows *rows, int64_t first, int64_t count, const void *packed) {
  transfer(rows, first, count, (char *)packed, false);
}
