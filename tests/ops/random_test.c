// Random fills against docs/numerics.md, written out plainly.
#include <float.h>
#include <math.h>

#include "../../backends/cpu/kernels/isa.h"
#include "support/array.h"
#include "support/formats.h"
#include "support/problem.h"
#include "support/system.h"
#include "support/test.h"

#define NORMAL_TOLERANCE 4e-6

typedef struct block {
  uint32_t word[4];
} block;

static block reference_philox(block c, uint64_t key) {
  uint32_t k0 = (uint32_t)key, k1 = (uint32_t)(key >> 32);
  for (int round = 0; round < 10; round++, k0 += 0x9e3779b9, k1 += 0xbb67ae85) {
    uint64_t a = UINT64_C(0xd2511f53) * c.word[0], b = UINT64_C(0xcd9e8d57) * c.word[2];
    c = (block){{(uint32_t)(b >> 32) ^ c.word[1] ^ k0, (uint32_t)b,
                 (uint32_t)(a >> 32) ^ c.word[3] ^ k1, (uint32_t)a}};
  }
  return c;
}

typedef struct position {
  uint64_t seed, offset;
} position;

static uint32_t word_at(position at, int64_t i) {
  uint64_t counter = at.offset / 4 + (uint64_t)i / 4;
  return reference_philox((block){{(uint32_t)counter, (uint32_t)(counter >> 32)}}, at.seed)
      .word[i % 4];
}

static float unit_at(position at, int64_t i) { return ldexpf((float)(word_at(at, i) >> 8), -24); }

static double normal_at(position at, int64_t i) {
  double u = ldexp((float)(word_at(at, i - i % 2) >> 1 | 1), -31);
  double angle = 2 * M_PI * ldexp(word_at(at, i - i % 2 + 1), -32);
  return sqrt(-2 * log(u)) * (i % 2 ? sin(angle) : cos(angle));
}

static void move_to(position at) {
  hetra_random_state state;
  memcpy(&state, &at, sizeof state);
  assert_ok(hetra_generator_set_state(NULL, &state));
}

// Often just short of where the counter's first word carries into its second.
static position move_anywhere(generator *from) {
  position at = {random_bits(from), random_bits(from) >> 3 << 2};
  if (at.seed % 2)
    at.offset = (at.offset | 0x3fffffffc) - 4 * (uint64_t)random_between(from, 0, 40);
  move_to(at);
  return at;
}

static void assert_advanced(position from, int64_t count) {
  hetra_random_state state;
  assert_ok(hetra_generator_get_state(NULL, &state));
  from.offset += (uint64_t)(count + 3) / 4 * 4;
  assert_memory_equal(&state, &from, sizeof state);
}

static void finish(array *actual, array *expected) {
  assert_same_memory(actual, expected);
  array_destroy(actual);
  array_destroy(expected);
}

// The call must succeed, and the caller's floating-point mode must change nothing.
#define assert_ok_in_any_mode(call)       \
  do {                                    \
    set_hostile_float_mode(true);         \
    assert_ok(call);                      \
    assert_true(float_mode_is_hostile()); \
    set_hostile_float_mode(false);        \
  } while (0)

// The public calls reach only 62 bits of the counter, so this goes to the kernel itself.
TEST_ON_EACH_ISA(philox_gives_the_published_answers) {
  const struct {
    block counter;
    uint64_t key;
    block answer;
  } cases[] = {{{{0}}, 0, {{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}}},
               {{{UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX}},
                UINT64_MAX,
                {{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}}},
               {{{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}},
                0x299f31d0a4093822,
                {{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}}}};
  const hetra_isa *isa;
  assert_ok(hetra_isa_select(&isa));
  FOR_EACH (c, cases) {
    block ours[HETRA_DRAW_GRAIN / 4], plain = reference_philox(c->counter, c->key);
    uint64_t halves[2];
    memcpy(halves, &c->counter, sizeof halves);
    isa->philox(c->key, halves[0], halves[1], (char *)ours, HETRA_DRAW_GRAIN);
    assert_memory_equal(ours, &c->answer, sizeof(block));
    assert_memory_equal(&plain, &c->answer, sizeof(block));
  }
}

TEST_ON_EACH_ISA(a_stored_state_gives_the_documented_values) {
  const hetra_random_state state = {
      {0xef, 0xcd, 0xab, 0x89, 0x67, 0x45, 0x23, 0x01, 0x08, 0, 0, 0, 0x04, 0, 0, 0}};
  uint32_t words[4];
  float values[4];
  hetra_view integers = hetra_view_1d(words, HETRA_U32, 4),
             floats = hetra_view_1d(values, HETRA_F32, 4);
  assert_ok(hetra_generator_set_state(NULL, &state));
  assert_ok(hetra_random_integers(NULL, 0, INT64_C(1) << 32, &integers, NULL));
  assert_memory_equal(words, ((uint32_t[]){0x4743d04b, 0xa665e43b, 0x28a9f5ab, 0x3d9aab44}),
                      sizeof words);
  assert_ok(hetra_generator_set_state(NULL, &state));
  assert_ok(hetra_random_integers(NULL, 0, 100, &integers, NULL));
  assert_memory_equal(words, ((uint32_t[]){27, 64, 15, 24}), sizeof words);
  assert_ok(hetra_generator_set_state(NULL, &state));
  assert_ok(hetra_random_uniform(NULL, 0, 1, &floats, NULL));
  assert_memory_equal(values, ((float[]){0.278378487F, 0.649992228F, 0.158843338F, 0.240641296F}),
                      sizeof values);
  assert_ok(hetra_generator_set_state(NULL, &state));
  assert_ok(hetra_random_normal(NULL, 0, 1, &floats, NULL));
  const double normals[] = {-0.9400688, -1.2937611, 0.1127325, 1.9149320};
  for (int i = 0; i < 4; i++) assert_true(fabs(values[i] - normals[i]) < NORMAL_TOLERANCE);
}

// The dtype's next value in a direction, which is 1 or -1.
static double neighbour(hetra_dtype dtype, double value, int direction) {
  if (value == 0) return direction * format_decode(dtype, 1);
  return format_decode(
      dtype, format_encode(dtype, value) + ((value > 0) == (direction > 0) ? 1 : UINT64_MAX));
}

TEST_ON_EACH_ISA(uniforms_match_the_reference_and_stay_in_range_after_rounding) {
  const float ranges[][2] = {{0, 1},           {-3.3F, 7.7F}, {-1, 0},        {0.999F, 1.001F},
                             {1, 1.00000012F}, {0, 1e-39F},   {-65504, 65536}};
  generator from = seeded(0);
  for (size_t round = 0; round < 12 * COUNT_OF(ranges); round++) {
    hetra_dtype dtype = arithmetic_dtypes[round % 3];
    float low = ranges[round / 12][0], high = ranges[round / 12][1];
    trying("[%g, %g) in %s", low, high, hetra_dtype_name(dtype));
    array output = array_create(&from, dtype, random_dimensions(&from, 5000), false),
          expected = array_clone(&output);
    position at = move_anywhere(&from);
    for (int64_t i = 0; i < output.count; i++) {
      double value =
          format_decode(dtype, format_encode(dtype, low + unit_at(at, i) * (high - low)));
      while (value >= high) value = neighbour(dtype, value, -1);
      while (value < low) value = neighbour(dtype, value, 1);
      array_set(&expected, i, format_encode(dtype, value));
    }
    assert_ok_in_any_mode(hetra_random_uniform(NULL, low, high, &output.view, NULL));
    assert_advanced(at, output.count);
    finish(&output, &expected);
  }
}

static float *standard_normals(position at, int64_t count) {
  float *values = allocate((size_t)count, sizeof *values);
  hetra_view view = hetra_view_1d(values, HETRA_F32, count);
  move_to(at);
  assert_ok(hetra_random_normal(NULL, 0, 1, &view, NULL));
  return values;
}

TEST_ON_EACH_ISA(normals_are_within_the_tolerance_and_the_same_on_every_instruction_set) {
  const position at = {1, 0};
  const int64_t count = 1 << 20;
  float *values = standard_normals(at, count);
  uint64_t digest = 0;
  for (int64_t i = 0; i < count; i++) {
    assert_that(fabs(values[i] - normal_at(at, i)) < NORMAL_TOLERANCE,
                "element %" PRId64 " is %.9g instead of %.9g", i, values[i], normal_at(at, i));
    uint32_t bits;
    memcpy(&bits, &values[i], sizeof bits);
    digest = digest * 0x100000001b3 + bits;
  }
  assert_int_equal(digest, 0x9a779c47500cbc0c);
  free(values);
}

TEST_ON_EACH_ISA(normals_are_within_the_tolerance_for_extreme_words) {
  const uint32_t edges[] = {0,          1,          2,          0x3fffffff, 0x40000000, 0x7fffffff,
                            0x80000000, 0xb504f300, 0xc0000000, 0xffffff00, UINT32_MAX};
  const hetra_isa *isa;
  assert_ok(hetra_isa_select(&isa));
  FOR_EACH (first, edges)
    FOR_EACH (second, edges) {
      union {
        uint32_t words[HETRA_DRAW_GRAIN];
        float values[HETRA_DRAW_GRAIN];
      } data = {{*first, *second}};
      isa->normal(&(hetra_draw){.from.normal = {0, 1}}, (char *)&data, HETRA_DRAW_GRAIN);
      double radius = sqrt(-2 * log(ldexp((float)(*first >> 1 | 1), -31))),
             angle = 2 * M_PI * ldexp(*second, -32);
      assert_true(fabs(data.values[0] - radius * cos(angle)) < NORMAL_TOLERANCE);
      assert_true(fabs(data.values[1] - radius * sin(angle)) < NORMAL_TOLERANCE);
    }
}

TEST_ON_EACH_ISA(normals_are_scaled_and_rounded_for_any_strides) {
  generator from = seeded(0);
  for (int round = 0; round < 60; round++) {
    trying("round %d", round);
    hetra_dtype dtype = arithmetic_dtypes[round % 3];
    array output = array_create(&from, dtype, random_dimensions(&from, 5000), false),
          expected = array_clone(&output);
    position at = move_anywhere(&from);
    float mean = random_float(&from), deviation = round < 3 ? 0 : fabsf(random_float(&from));
    assert_ok_in_any_mode(hetra_random_normal(NULL, mean, deviation, &output.view, NULL));
    assert_advanced(at, output.count);
    float *standard = standard_normals(at, output.count + 7);
    for (int64_t i = 0; i < output.count; i++)
      array_set(&expected, i, format_encode(dtype, mean + standard[i] * deviation));
    free(standard);
    finish(&output, &expected);
  }
}

static uint64_t integer_bits(hetra_dtype dtype, int64_t value) {
  FOR_EACH (floating, castable_dtypes) {
    if (dtype == *floating) return format_encode(dtype, (double)value);
  }
  uint64_t bits = (uint64_t)value;
  if (dtype == HETRA_F64) memcpy(&bits, &(double){(double)value}, sizeof bits);
  return bits;
}

TEST_ON_EACH_ISA(integers_match_the_reference_up_to_each_dtypes_limits) {
  const struct {
    hetra_dtype dtype;
    int64_t least, greatest;
  } limits[] = {{HETRA_BOOL, 0, 1},
                {HETRA_I8, -128, 127},
                {HETRA_U8, 0, 255},
                {HETRA_I16, -32768, 32767},
                {HETRA_U16, 0, 65535},
                {HETRA_I32, INT32_MIN, INT32_MAX},
                {HETRA_U32, 0, UINT32_MAX},
                {HETRA_I64, INT64_MIN, INT64_MAX - 1},
                {HETRA_U64, 0, INT64_MAX - 1},
                {HETRA_E5M2, -8, 8},
                {HETRA_E4M3, -16, 16},
                {HETRA_BF16, -256, 256},
                {HETRA_F16, -2048, 2048},
                {HETRA_F32, -(1 << 24), 1 << 24},
                {HETRA_F64, -(INT64_C(1) << 53), INT64_C(1) << 53}};
  generator from = seeded(0);
  FOR_EACH (l, limits) {
    trying("%s", hetra_dtype_name(l->dtype));
    int64_t widest = l->greatest > UINT32_MAX ? INT64_C(1) << 32 : l->greatest - l->least + 1;
    for (int round = 0; round < 8; round++) {
      int64_t span = round < 2 ? widest : round < 4 ? 1 : random_between(&from, 1, widest);
      int64_t low = round % 2 ? l->least : l->greatest + 1 - span;
      array output = array_create(&from, l->dtype, random_dimensions(&from, 3000), false),
            expected = array_clone(&output);
      position at = move_anywhere(&from);
      for (int64_t i = 0; i < output.count; i++) {
        array_set(&expected, i,
                  integer_bits(l->dtype, low + (int64_t)(word_at(at, i) * (uint64_t)span >> 32)));
      }
      assert_ok_in_any_mode(hetra_random_integers(NULL, low, low + span, &output.view, NULL));
      if (l->least > INT64_MIN) {
        assert_invalid(hetra_random_integers(NULL, l->least - 1, l->least + 1, &output.view, NULL),
                       hetra_dtype_name(l->dtype));
      }
      if (l->greatest < INT64_MAX - 1) {
        assert_invalid(
            hetra_random_integers(NULL, l->greatest, l->greatest + 2, &output.view, NULL),
            hetra_dtype_name(l->dtype));
      }
      assert_advanced(at, output.count);
      finish(&output, &expected);
    }
  }
}

// The inputs are random bits, so they include infinities, NaNs and subnormals.
TEST_ON_EACH_ISA(dropout_matches_the_reference_in_place_or_not) {
  const float probabilities[] = {0, 0.1F, 0.5F, 0.999F, 1};
  generator from = seeded(0);
  for (int round = 0; round < 120; round++) {
    trying("round %d", round);
    hetra_dtype dtype = arithmetic_dtypes[round % 3];
    float probability = probabilities[round % 5];
    bool in_place = round & 1, masked = round & 2;
    dimensions shape = random_dimensions(&from, 5000);
    array input = array_create(&from, dtype, shape, true),
          output = array_create(&from, dtype, shape, false);
    array mask = array_create(&from, HETRA_BOOL, shape, false);
    array expected = array_clone(&output), expected_mask = array_clone(&mask);
    const array *source = in_place ? &output : &input;
    position at = move_anywhere(&from);
    for (int64_t i = 0; i < output.count; i++) {
      bool kept = unit_at(at, i) >= probability;
      float value = (float)format_decode(dtype, array_get(source, i));
      array_set(&expected, i, kept ? format_encode(dtype, value * (1 / (1 - probability))) : 0);
      if (masked) array_set(&expected_mask, i, kept);
    }
    assert_ok_in_any_mode(hetra_dropout(NULL, probability, &source->view, &output.view,
                                        masked ? &mask.view : NULL, NULL));
    assert_advanced(at, output.count);
    finish(&output, &expected);
    finish(&mask, &expected_mask);
    array_destroy(&input);
  }
}

#define SIDE 16
#define SAMPLES (1 << 20)

// Neighbours at each distance, taken as points of the unit square, must fill a grid evenly. The
// statistic has 255 degrees of freedom; the bounds are about five deviations from its mean.
static void assert_evenly_spread(const float *values) {
  const int64_t distances[] = {1, 2, 4, 1024};
  FOR_EACH (distance, distances) {
    int64_t cells[SIDE * SIDE] = {0};
    for (int64_t i = 0; i < SAMPLES; i++) {
      if (i / *distance % 2) continue;
      cells[(int)(values[i] * SIDE) * SIDE + (int)(values[i + *distance] * SIDE)]++;
    }
    double statistic = 0, expected = SAMPLES / 2.0 / (SIDE * SIDE);
    FOR_EACH (cell, cells) statistic += pow((double)*cell - expected, 2) / expected;
    assert_that(statistic > 155 && statistic < 385, "chi-squared is %g at distance %" PRId64,
                statistic, *distance);
  }
}

TEST(each_fill_has_its_distribution_and_independent_neighbours) {
  float *values = standard_normals((position){2, 0}, SAMPLES);
  double beyond_three = 0;
  for (int64_t i = 0; i < SAMPLES; i++) {
    beyond_three += fabsf(values[i]) > 3;
    values[i] = fminf((float)(erfc(-values[i] / M_SQRT2) / 2), 1 - FLT_EPSILON);
  }
  assert_evenly_spread(values);
  double tails = SAMPLES * erfc(3 / M_SQRT2);
  assert_true(fabs(beyond_three - tails) < 5 * sqrt(tails));

  hetra_view view = hetra_view_1d(values, HETRA_F32, SAMPLES);
  assert_ok(hetra_random_uniform(NULL, 0, 1, &view, NULL));
  assert_evenly_spread(values);

  assert_ok(hetra_random_integers(NULL, -SIDE, 2 * SIDE, &view, NULL));
  for (int64_t i = 0; i < SAMPLES; i++) values[i] = (values[i] + SIDE + 0.5F) / (3 * SIDE);
  assert_evenly_spread(values);

  assert_ok(hetra_fill(1, &view, NULL));
  assert_ok(hetra_dropout(NULL, 0.2F, &view, &view, NULL, NULL));
  double sum = 0;
  for (int64_t i = 0; i < SAMPLES; i++) sum += values[i];
  assert_true(fabs(sum / SAMPLES - 1) < 5 * sqrt(0.25 / SAMPLES));
  free(values);
}
