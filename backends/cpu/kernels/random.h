// Random kernels on strided views.
#ifndef HETRA_CPU_KERNELS_RANDOM_H
#define HETRA_CPU_KERNELS_RANDOM_H

#include "cpu/kernels/isa.h"

// Runs a kernel of any kind that has a hetra_draw.
HETRA_NOINLINE void hetra_cpu_draw(const hetra_isa *isa, const hetra_kernel *kernel);

#endif
