// The Hetra tensors that a model is made of, kept in one list so that they are released together.
#ifndef LLAMA_POOL_H
#define LLAMA_POOL_H

#include <hetra/hetra.h>

// All zeros is an empty pool.
typedef struct pool {
  hetra_tensor **tensors;
  size_t count, capacity;
} pool;

// An uninitialised tensor on the CPU. The view is valid until the pool is released.
HETRA_MUST_CHECK hetra_status pool_add(pool *self, hetra_dtype dtype, int64_t rows, int64_t columns,
                                       hetra_view *view);

// The same in f32, for memory that only the decoder's own kernels touch.
HETRA_MUST_CHECK hetra_status pool_add_floats(pool *self, int64_t rows, int64_t columns,
                                              float **data);

void pool_release(pool *self);

#endif
