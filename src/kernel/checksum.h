// A checksum that is fast enough for every call. It finds accidents; it does not resist attack.
#ifndef HETRA_KERNEL_CHECKSUM_H
#define HETRA_KERNEL_CHECKSUM_H

#include "kernel/rows.h"

// Of `count` elements of 1, 2, 4 or 8 bytes, and of `seed`. It is the same whatever their step,
// and on every processor.
uint32_t hetra_checksum(uint64_t seed, hetra_strip elements, int64_t count, int64_t element_size);

#endif
