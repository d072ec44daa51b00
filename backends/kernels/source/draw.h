// Random values, as docs/numerics.md specifies. The polynomials are the CPU's, so that normal
// values have its bits too.

INLINE quad philox(uint64_t seed, uint64_t counter) {
  uint32_t low_key = (uint32_t)seed, high_key = (uint32_t)(seed >> 32);
  quad state = quad_of((uint32_t)counter, (uint32_t)(counter >> 32), 0, 0);
  EACH (pass, 10) {
    uint64_t first = (uint64_t)state.x * 0xd2511f53U, second = (uint64_t)state.z * 0xcd9e8d57U;
    state = quad_of((uint32_t)(second >> 32) ^ state.y ^ low_key, (uint32_t)second,
                    (uint32_t)(first >> 32) ^ state.w ^ high_key, (uint32_t)first);
    low_key += 0x9e3779b9U;
    high_key += 0xbb67ae85U;
  }
  return state;
}

INLINE float to_float(uint32_t word) { return (float)(int32_t)word; }

INLINE float unit_interval(uint32_t word) { return to_float(word >> 8) * (1.0F / 16777216); }

INLINE lanes draw_uniform(const hetra_gpu_draw *p, chunk random) {
  lanes result;
  EACH (i, LANES) {
    float value = p->shift + unit_interval(random.word[i]) * p->scale;
    value = value > p->least ? value : p->least;
    result.lane[i] = value < p->greatest ? value : p->greatest;
  }
  return result;
}

// sqrt(-2 ln u), from the series of atanh about the power of two that is nearest to u.
INLINE float radius_of(uint32_t word) {
  const uint32_t root_half = 0x3f3504f3;
  uint32_t shifted = bits_of(to_float(word >> 1 | 1)) - (root_half + (31U << 23));
  float exponent = (float)((int32_t)shifted >> 23), m = float_of((shifted & 0x7fffff) + root_half);
  float s = divide(m - 1.0F, m + 1.0F), t = s * s;
  return square_root(exponent * -1.38629436F +
                     s * (-4.00000048F + t * (-1.33304524F + t * -0.825900674F)));
}

INLINE float quartic(float t, float a, float b, float c, float d, float e) {
  return a + t * b + t * t * (c + t * d + t * t * e);
}

INLINE lanes draw_normal(const hetra_gpu_draw *p, chunk random) {
  lanes result;
  EACH (i, LANES / 2) {
    // An angle in the left half of the circle becomes its opposite, with a negative radius.
    uint32_t angle = random.word[2 * i + 1], on_left = (angle + 0x40000000) & SIGN_BIT;
    float radius = float_of(bits_of(radius_of(random.word[2 * i])) ^ on_left);
    float x = to_float(angle << 1) * (1.0F / 2147483648.0F);
    float cosine =
        quartic(x * x, 0.99999994F, -1.23369825F, 0.253650665F, -0.0208105147F, 0.000858134474F);
    float sine = x * quartic(x * x, 1.57079637F, -0.645963788F, 0.0796899199F, -0.00467414362F,
                             0.000151671702F);
    result.lane[2 * i] = p->shift + radius * cosine * p->scale;
    result.lane[2 * i + 1] = p->shift + radius * sine * p->scale;
  }
  return result;
}

INLINE int64_t draw_integer(const hetra_gpu_draw *p, uint32_t word) {
  return p->low + (int64_t)(word * (uint64_t)p->span >> 32);
}

// For the dtypes that are not made from f32.
INLINE void store_integers(const hetra_gpu_draw *p, strip output, int count, chunk random) {
  chunk low = zeros(), high = zeros();
  EACH (i, LANES) {
    uint64_t bits = (uint64_t)draw_integer(p, random.word[i]);
#ifdef HAS_F64
    if (p->dtype == F64) bits = bits_of_double((double)(int64_t)bits);
#endif
    low.word[i] = (uint32_t)bits;
    high.word[i] = (uint32_t)(bits >> 32);
  }
  chunk narrowed = zeros();
  if (p->size == 8) {
    EACH (i, LANES) {
      if (i < count) AT(uint64_t, output, i) = low.word[i] | (uint64_t)high.word[i] << 32;
    }
    return;
  }
  if (p->size == 1)
    EACH (i, LANES) narrowed.word[i / 4] |= (low.word[i] & 0xff) << 8 * (i % 4);
  if (p->size == 2)
    EACH (i, LANES) narrowed.word[i / 2] |= (low.word[i] & 0xffff) << 16 * (i % 2);
  if (p->size == 4) narrowed = low;
  store_chunk(output, p->size, count, false, narrowed);
}

INLINE lanes drop_out(const memory *m, const hetra_gpu_draw *p, position at, chunk random) {
  strip input = strip_at(m->buffers[0], &p->input, at);
  lanes value = unpack(p->dtype, load_chunk(input, wide_size(p->dtype), at.count, false));
  chunk mask = zeros();
  EACH (i, LANES) {
    bool kept = unit_interval(random.word[i]) >= p->shift;
    value.lane[i] = kept ? value.lane[i] * p->scale : 0;
    mask.word[i / 4] |= (uint32_t)kept << 8 * (i % 4);
  }
  if (p->masked) store_chunk(strip_at(m->buffers[2], &p->mask, at), 1, at.count, false, mask);
  return value;
}

// A run either starts at one of Philox's blocks, or is a single element. The output is buffer 1.
INLINE void run_draw(const memory *m, const hetra_gpu_draw *p) {
  position at = own_position(&p->box);
  if (at.count == 0) return;
  uint64_t word = p->first_word + (uint64_t)offset_at(&p->word, at);
  quad first = philox(p->seed, word / 4), second = first;
  if (at.count > 4) second = philox(p->seed, word / 4 + 1);
  if (word & 2) first = quad_of(first.z, first.w, 0, 0);
  if (word & 1 && p->kind != KERNEL_NORMAL) first.x = first.y;
  chunk random = chunk_of(first, second);

  strip output = strip_at(m->buffers[1], &p->output, at);
  lanes value;
  if (p->kind == KERNEL_UNIFORM) {
    value = draw_uniform(p, random);
  } else if (p->kind == KERNEL_NORMAL) {
    value = draw_normal(p, random);
    if (word & 1) value.lane[0] = value.lane[1];
  } else if (p->kind == KERNEL_DROPOUT) {
    value = drop_out(m, p, at, random);
  } else if (p->dtype != F64 && p->dtype <= E5M2) {
    EACH (i, LANES) value.lane[i] = (float)(int32_t)draw_integer(p, random.word[i]);
  } else {
    store_integers(p, output, at.count, random);
    return;
  }
  store_chunk(output, p->size, at.count, false, pack_any(p->dtype, value));
}
