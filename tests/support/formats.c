#include "support/formats.h"

#include <math.h>

const hetra_dtype castable_dtypes[5] = {HETRA_F32, HETRA_F16, HETRA_BF16, HETRA_E4M3, HETRA_E5M2};

static const struct format {
  int exponent_bits, fraction_bits;
  uint64_t finite_codes, nan;
} formats[] = {[HETRA_F32] = {8, 23, 0x7f800000, 0x7fc00000},
               [HETRA_F16] = {5, 10, 0x7c00, 0x7e00},
               [HETRA_BF16] = {8, 7, 0x7f80, 0x7fc0},
               [HETRA_E4M3] = {4, 3, 0x7f, 0x7f},
               [HETRA_E5M2] = {5, 2, 0x7c, 0x7f}};

static uint64_t sign_of(const struct format *f) {
  return UINT64_C(1) << (f->exponent_bits + f->fraction_bits);
}

// As if no code were special.
static double magnitude_of(const struct format *f, uint64_t code) {
  int exponent = (int)(code >> f->fraction_bits), bias = (1 << (f->exponent_bits - 1)) - 1;
  uint64_t one = UINT64_C(1) << f->fraction_bits, fraction = code % one;
  return ldexp((double)(exponent ? one + fraction : fraction),
               (exponent ? exponent : 1) - bias - f->fraction_bits);
}

double format_decode(hetra_dtype dtype, uint64_t bits) {
  const struct format *f = &formats[dtype];
  uint64_t code = bits & (sign_of(f) - 1);
  double magnitude = code < f->finite_codes                           ? magnitude_of(f, code)
                     : code == f->finite_codes && dtype != HETRA_E4M3 ? INFINITY
                                                                      : NAN;
  return copysign(magnitude, bits & sign_of(f) ? -1 : 1);
}

uint64_t format_encode(hetra_dtype dtype, double value) {
  const struct format *f = &formats[dtype];
  uint64_t sign = signbit(value) ? sign_of(f) : 0;
  if (isnan(value)) return sign | f->nan;
  uint64_t below = 0, above = f->finite_codes - (dtype == HETRA_E4M3);
  while (above - below > 1) {
    uint64_t middle = (below + above) / 2;
    *(magnitude_of(f, middle) <= fabs(value) ? &below : &above) = middle;
  }
  double tie = (magnitude_of(f, below) + magnitude_of(f, above)) / 2;
  return sign | (fabs(value) < tie || (fabs(value) == tie && below % 2 == 0) ? below : above);
}
