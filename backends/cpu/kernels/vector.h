// The vocabulary of kernels that work on bits: one register of LANES 32-bit lanes, in order, with
// C's own operators. An instruction set defines LANES before including this, and then these:
//
//   words load_bytes(const void *from), load_halves(const void *from)   zero-extended
//   void store_bytes(void *to, words value), store_halves(...)          of values that fit
//   floats load_f16(const void *from), void store_f16(void *to, floats value)
//   floats minimum(floats a, floats b), maximum(...)    b if they are equal or either is a NaN
//   floats square_root(floats value)
//   pairs multiply_low_words(pairs a, pairs b)          32 by 32 bits to 64
//
// and four shuffles, each within every group of four lanes:
//
//   words even_words(words a, words b)   a0 a2 b0 b2        odd_words   a1 a3 b1 b3
//   words zip_low(words a, words b)      a0 b0 a1 b1        zip_high    a2 b2 a3 b3
#ifndef HETRA_CPU_KERNELS_VECTOR_H
#define HETRA_CPU_KERNELS_VECTOR_H

#include "cpu/kernels/isa.h"

#define VECTOR_BYTES (4 * LANES)

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t signed_words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t pairs __attribute__((vector_size(VECTOR_BYTES)));

#define SIGN_BIT 0x80000000U

HETRA_INLINE words load_words(const void *from) {
  words value;
  memcpy(&value, from, sizeof value);
  return value;
}

HETRA_INLINE void store_words(void *to, words value) { memcpy(to, &value, sizeof value); }

HETRA_INLINE words splat_word(uint32_t value) { return (words){0} + value; }

// Subtracting zero keeps the sign of a zero, where adding it would not.
HETRA_INLINE floats splat_float(float value) { return value - (floats){0}; }

// `condition` is a comparison's result.
HETRA_INLINE words choose(signed_words condition, words if_true, words if_false) {
  return ((words)condition & if_true) | (~(words)condition & if_false);
}

// Takes the words as signed.
HETRA_INLINE floats to_floats(words value) {
  return __builtin_convertvector((signed_words)value, floats);
}

#endif
