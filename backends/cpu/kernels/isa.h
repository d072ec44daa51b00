// The CPU's kernels, compiled once for each instruction set. All give the same bits.
#ifndef HETRA_CPU_KERNELS_ISA_H
#define HETRA_CPU_KERNELS_ISA_H

#include "base/common.h"
#include "hetra/kernel.h"

typedef struct hetra_isa {
  const char *name;
  hetra_row_kernel row;
} hetra_isa;

extern const hetra_isa hetra_isa_scalar, hetra_isa_avx2, hetra_isa_avx512;

// The best that runs here, or the one that HETRA_ISA names. The first success is kept.
HETRA_MUST_CHECK hetra_status hetra_isa_select(const hetra_isa **isa);

#endif
