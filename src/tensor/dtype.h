// Facts about dtypes, where the core needs them inline.
#ifndef HETRA_TENSOR_DTYPE_H
#define HETRA_TENSOR_DTYPE_H

#include "base/common.h"
#include "hetra/dtype.h"

#define HETRA_LAST_DTYPE HETRA_E2M1X2

typedef struct hetra_dtype_facts {
  int64_t size;
  const char *name;
  const char *pytorch_name;
} hetra_dtype_facts;

// Indexed by dtype. Entry 0 stands for any invalid value.
extern __attribute__((visibility("hidden")))
const hetra_dtype_facts hetra_dtypes[HETRA_LAST_DTYPE + 1];

static inline const hetra_dtype_facts *hetra_facts_of(hetra_dtype dtype) {
  return &hetra_dtypes[(size_t)dtype <= HETRA_LAST_DTYPE ? dtype : 0];
}

// hetra_dtype_size without the call.
static inline int64_t hetra_element_size(hetra_dtype dtype) { return hetra_facts_of(dtype)->size; }

// True for f32, f16 and bf16.
static inline bool hetra_dtype_is_arithmetic(hetra_dtype dtype) {
  return dtype == HETRA_F32 || dtype == HETRA_F16 || dtype == HETRA_BF16;
}

#endif
