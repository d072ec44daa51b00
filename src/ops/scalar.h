// Single values of a dtype, for the arguments of fills. Call these in the IEEE floating-point mode.
#ifndef HETRA_OPS_SCALAR_H
#define HETRA_OPS_SCALAR_H

#include "tensor/dtype.h"

// f32, f16, bf16, e4m3 and e5m2: those with casts.
bool hetra_dtype_is_castable(hetra_dtype dtype);

// For a castable dtype: the bits of the nearest value, rounded once, with overflow as in a cast.
uint32_t hetra_scalar_encode(hetra_dtype dtype, double value);

// And their largest finite value, their least at or above `bound`, and their greatest below it.
double hetra_scalar_largest(hetra_dtype dtype);
double hetra_scalar_at_least(hetra_dtype dtype, double bound);
double hetra_scalar_below(hetra_dtype dtype, double bound);

// The widest range in which a dtype holds every integer.
typedef struct hetra_integer_range {
  int64_t least;
  uint64_t greatest;
} hetra_integer_range;
hetra_integer_range hetra_dtype_integers(hetra_dtype dtype);

#endif
