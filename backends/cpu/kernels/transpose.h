// Transposing a small matrix in registers.
#ifndef HETRA_CPU_KERNELS_TRANSPOSE_H
#define HETRA_CPU_KERNELS_TRANSPOSE_H

#include "base/common.h"
#include "kernel/row_kernel.h"

// `from` has `rows` packed rows of `columns` elements, and `to` gets the converse. A strip's step
// is here the distance between its rows.
void hetra_transpose(hetra_strip to, hetra_strip from, int64_t rows, int64_t columns,
                     int64_t element_size);

#endif
