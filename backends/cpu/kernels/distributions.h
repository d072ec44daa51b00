// From Philox's words to values, as docs/numerics.md specifies, over the primitives of vector.h.
#ifndef HETRA_CPU_KERNELS_DISTRIBUTIONS_H
#define HETRA_CPU_KERNELS_DISTRIBUTIONS_H

#define FOR_VECTORS(at, data, count, vectors)                                        \
  _Pragma("GCC unroll 4") for (char *at = (data), *end = at + 4 * (count); at < end; \
                               at += VECTOR_BYTES * (vectors))

// In [0, 1), exactly.
HETRA_INLINE floats unit_interval(words random) { return to_floats(random >> 8) * 0x1p-24F; }

static void draw_uniform(const hetra_draw *draw, char *data, int64_t count) {
  float low = draw->from.uniform.low, width = draw->from.uniform.width;
  floats least = splat_float(draw->from.uniform.least);
  floats greatest = splat_float(draw->from.uniform.greatest);
  FOR_VECTORS(at, data, count, 1) {
    floats value = low + unit_interval(load_words(at)) * width;
    store_words(at, (words)minimum(maximum(value, least), greatest));
  }
}

// -2 ln u, where u is the word's top 31 bits, made odd, over 2^31. With u = 2^e m and m within a
// factor of √2 of one, ln m is 2 atanh((m - 1) / (m + 1)), whose series is short there.
HETRA_INLINE floats squared_radius(words random) {
  const uint32_t root_half = 0x3f3504f3;
  words shifted = (words)to_floats(random >> 1 | 1) - (root_half + (31U << 23));
  floats exponent = to_floats((words)((signed_words)shifted >> 23));
  floats m = (floats)((shifted & 0x7fffff) + root_half);
  floats s = (m - 1.0F) / (m + 1.0F), t = s * s;
  return exponent * -1.38629436F + s * (-4.00000048F + t * (-1.33304524F + t * -0.825900674F));
}

// Estrin's form, whose chain of dependent steps is shorter than Horner's.
HETRA_INLINE floats quartic(floats t, const float c[5]) {
  floats square = t * t;
  return c[0] + t * c[1] + square * (c[2] + t * c[3] + square * c[4]);
}

// The sine and cosine of x quarter turns, for x in [-1, 1], as Chebyshev interpolants in x².
HETRA_INLINE floats sine(floats x) {
  const float c[] = {1.57079637F, -0.645963788F, 0.0796899199F, -0.00467414362F, 0.000151671702F};
  return x * quartic(x * x, c);
}

HETRA_INLINE floats cosine(floats x) {
  const float c[] = {0.99999994F, -1.23369825F, 0.253650665F, -0.0208105147F, 0.000858134474F};
  return quartic(x * x, c);
}

// Box and Muller's transform of each pair of words. It takes two passes, since the processor cannot
// overlap one long chain of arithmetic with the next.
static void draw_normal(const hetra_draw *draw, char *data, int64_t count) {
  float mean = draw->from.normal.mean, deviation = draw->from.normal.deviation;
  FOR_VECTORS(at, data, count, 2) {
    words a = load_words(at), b = load_words(at + VECTOR_BYTES);
    store_words(at, (words)squared_radius(even_words(a, b)));
    store_words(at + VECTOR_BYTES, odd_words(a, b));
  }
  FOR_VECTORS(at, data, count, 2) {
    // An angle in the left half of the circle becomes its opposite, with a negative radius.
    words angle = load_words(at + VECTOR_BYTES), on_left = (angle + 0x40000000) & SIGN_BIT;
    floats radius = (floats)((words)square_root((floats)load_words(at)) ^ on_left);
    floats x = to_floats(angle << 1) * 0x1p-31F;
    words first = (words)(mean + radius * cosine(x) * deviation);
    words second = (words)(mean + radius * sine(x) * deviation);
    store_words(at, zip_low(first, second));
    store_words(at + VECTOR_BYTES, zip_high(first, second));
  }
}

static void draw_integers(const hetra_draw *draw, char *data, int64_t count) {
  if (draw->from.integers.span > UINT32_MAX) return;
  pairs span = (pairs){0} + (uint64_t)draw->from.integers.span;
  FOR_VECTORS(at, data, count, 1) {
    pairs random = (pairs)load_words(at);
    pairs even = multiply_low_words(random, span), odd = multiply_low_words(random >> 32, span);
    store_words(at, (words)(even >> 32 | (odd & ~(uint64_t)UINT32_MAX)));
  }
}

static void draw_dropout(const hetra_draw *draw, char *data, const char *input, char *mask,
                         int64_t count) {
  float probability = draw->from.dropout.probability, scale = draw->from.dropout.scale;
  for (int64_t i = 0; i < count; i += LANES) {
    words kept = (words)(unit_interval(load_words(data + 4 * i)) >= probability);
    store_words(data + 4 * i, (words)((floats)load_words(input + 4 * i) * scale) & kept);
    store_bytes(mask + i, kept >> 31);
  }
}

#endif
