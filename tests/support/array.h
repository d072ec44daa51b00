// Arrays with random strides, in memory whose every byte is random. Comparing whole memories checks
// the elements and the gaps at once.
#ifndef HETRA_TESTS_ARRAY_H
#define HETRA_TESTS_ARRAY_H

#include "hetra/view.h"
#include "support/random.h"

typedef struct dimensions {
  int32_t rank;
  int64_t size[HETRA_MAX_RANK];
} dimensions;

// Any rank, and from one element to about `most`.
dimensions random_dimensions(generator *from, int64_t most);

typedef struct array {
  hetra_view view;
  int64_t count;
  size_t size;  // of the memory at view.data
} array;

// Dimensions are permuted, reversed, padded and stepped, each by chance. An input's may also repeat
// their elements.
array array_create(generator *from, hetra_dtype dtype, dimensions shape, bool is_input);
array array_clone(const array *self);
void array_destroy(array *self);

// Indices count in row-major order.
uint64_t array_get(const array *self, int64_t index);
void array_set(const array *self, int64_t index, uint64_t bits);

void assert_same_memory(const array *actual, const array *expected);

#endif
