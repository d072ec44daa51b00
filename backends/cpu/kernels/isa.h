// The CPU's kernels, compiled once for each instruction set. All give the same bits.
#ifndef HETRA_CPU_KERNELS_ISA_H
#define HETRA_CPU_KERNELS_ISA_H

#include "base/common.h"
#include "kernel/row_kernel.h"

// Random routines work in whole multiples of this many elements.
#define HETRA_DRAW_GRAIN 128

// Memory is packed. All but `row` leave the floating-point mode to their caller.
typedef struct hetra_isa {
  const char *name;
  hetra_row_kernel row;
  // Among f32, f16, bf16, e4m3 and e5m2. `to` may be `from` if the sizes are equal.
  void (*cast)(hetra_dtype to_dtype, char *to, hetra_dtype from_dtype, const char *from,
               int64_t count);
  // Repeats eight bytes over `size` of them.
  void (*repeat)(char *to, uint64_t pattern, int64_t size);

  // The words of consecutive counters, given as two halves. The low half must not wrap.
  void (*philox)(uint64_t key, uint64_t low, uint64_t high, char *to, int64_t count);
  // These replace words with f32 values, or for `integers` with numbers below the span.
  void (*uniform)(const hetra_draw *draw, char *data, int64_t count);
  void (*normal)(const hetra_draw *draw, char *data, int64_t count);
  void (*integers)(const hetra_draw *draw, char *data, int64_t count);
  void (*dropout)(const hetra_draw *draw, char *data, const char *input, char *mask, int64_t count);
} hetra_isa;

// The table of a file that has included the kernels.
#define HETRA_ISA_TABLE(name) \
  { name, any_row, cast, repeat, philox, draw_uniform, draw_normal, draw_integers, draw_dropout }

extern const hetra_isa hetra_isa_scalar, hetra_isa_avx2, hetra_isa_avx512, hetra_isa_neon;

// The best that runs here, or the one that HETRA_ISA names. The first success is kept.
HETRA_MUST_CHECK hetra_status hetra_isa_select(const hetra_isa **isa);

#endif
