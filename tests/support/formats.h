// The five dtypes with casts, from their definitions: slowly, and sharing nothing with the library.
#ifndef HETRA_TESTS_FORMATS_H
#define HETRA_TESTS_FORMATS_H

#include "hetra/dtype.h"

extern const hetra_dtype castable_dtypes[5];

double format_decode(hetra_dtype dtype, uint64_t bits);

// The nearest value's bits, by search.
uint64_t format_encode(hetra_dtype dtype, double value);

#endif
