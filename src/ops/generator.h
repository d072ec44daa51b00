// Handing out a generator's words.
#ifndef HETRA_OPS_GENERATOR_H
#define HETRA_OPS_GENERATOR_H

#include "base/common.h"
#include "hetra/kernel.h"
#include "hetra/random.h"

// Sets the draw's seed and offset, and moves the generator past `count` words.
HETRA_MUST_CHECK hetra_status hetra_generator_take(hetra_generator *generator, int64_t count,
                                                   hetra_draw *draw);

// Undoes hetra_generator_take for a fill that did not happen, unless another thread has since moved
// the generator.
void hetra_generator_give_back(hetra_generator *generator, int64_t count, const hetra_draw *draw);

#endif
