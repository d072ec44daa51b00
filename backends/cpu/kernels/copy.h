// Copies, casts and fills of strided views.
#ifndef HETRA_CPU_KERNELS_COPY_H
#define HETRA_CPU_KERNELS_COPY_H

#include "cpu/kernels/isa.h"

HETRA_NOINLINE void hetra_cpu_copy(const hetra_isa *isa, const hetra_view *input,
                                   const hetra_view *output);

// `bits` holds an element in its low bytes.
void hetra_cpu_fill(const hetra_isa *isa, uint64_t bits, const hetra_view *output);

#endif
