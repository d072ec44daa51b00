// Copies, casts and fills on the CPU, against plain references.
#include <math.h>

#include "support/array.h"
#include "support/formats.h"
#include "support/streams.h"
#include "support/system.h"

static array row_of(hetra_dtype dtype, int64_t count) {
  size_t size = (size_t)(count * hetra_dtype_size(dtype));
  return (array){hetra_view_1d(allocate(size, 1), dtype, count), count, size};
}

static uint64_t reference_cast(hetra_dtype to, hetra_dtype from, uint64_t bits) {
  return to == from ? bits : format_encode(to, format_decode(from, bits));
}

// In a hostile floating-point mode, which must change nothing.
static void check_copy(const array *input, array output) {
  array expected = array_clone(&output);
  for (int64_t i = 0; i < input->count; i++) {
    array_set(&expected, i,
              reference_cast(output.view.dtype, input->view.dtype, array_get(input, i)));
  }
  set_hostile_float_mode(true);
  assert_ok(hetra_copy(&input->view, &output.view, NULL));
  assert_true(float_mode_is_hostile());
  set_hostile_float_mode(false);
  assert_same_memory(&output, &expected);
  array_destroy(&output);
  array_destroy(&expected);
}

TEST_ON_EACH_ISA(every_8_bit_and_16_bit_value_is_cast_to_every_dtype) {
  FOR_EACH (from, castable_dtypes) {
    if (*from == HETRA_F32) continue;
    trying("from %s", hetra_dtype_name(*from));
    array input = row_of(*from, INT64_C(1) << 8 * hetra_dtype_size(*from));
    for (int64_t i = 0; i < input.count; i++) array_set(&input, i, (uint64_t)i);
    FOR_EACH (to, castable_dtypes) check_copy(&input, row_of(*to, input.count));
    array_destroy(&input);
  }
}

TEST_ON_EACH_ISA(f32_is_rounded_rightly_on_and_beside_every_tie) {
  FOR_EACH (to, castable_dtypes) {
    if (*to == HETRA_F32) continue;
    int64_t codes = INT64_C(1) << 8 * hetra_dtype_size(*to);
    array input = row_of(HETRA_F32, 3 * codes);
    for (int64_t code = 2; code < codes; code++) {
      double here = format_decode(*to, (uint64_t)code),
             last = format_decode(*to, (uint64_t)code - 1);
      if (!isfinite(here)) here = 2 * last - format_decode(*to, (uint64_t)code - 2);
      uint64_t tie = format_encode(HETRA_F32, (here + last) / 2);
      for (int64_t i = 0; i < 3; i++) array_set(&input, 3 * code + i, tie + (uint64_t)i - 1);
    }
    // Infinities, and NaNs whose payloads would round to infinity or carry into the sign.
    const uint64_t special[] = {0x7f800000, 0xff800000, 0x7f800001, 0x7fffffff, 0xffffffff, 1};
    FOR_EACH (bits, special) array_set(&input, bits - special, *bits);
    check_copy(&input, row_of(*to, input.count));
    array_destroy(&input);
  }
}

static hetra_dtype any_dtype(generator *from) {
  return (hetra_dtype)random_between(from, HETRA_F32, HETRA_BOOL);
}

TEST_ON_EACH_ISA(any_dtype_is_copied_between_any_strides) {
  generator from = seeded(0);
  for (int round = 0; round < 1000; round++) {
    trying("round %d", round);
    dimensions shape = random_dimensions(&from, 20000);
    array input = array_create(&from, any_dtype(&from), shape, true);
    check_copy(&input, array_create(&from, input.view.dtype, shape, false));
    array_destroy(&input);
  }
}

TEST_ON_EACH_ISA(casts_work_between_any_strides) {
  generator from = seeded(0);
  for (int round = 0; round < 400; round++) {
    trying("round %d", round);
    dimensions shape = random_dimensions(&from, 3000);
    array input = array_create(&from, castable_dtypes[round % 5], shape, true);
    check_copy(&input, array_create(&from, castable_dtypes[round / 5 % 5], shape, false));
    array_destroy(&input);
  }
}

TEST(a_transpose_is_right_across_tiles_and_at_their_edges) {
  const hetra_dtype dtypes[] = {HETRA_U8, HETRA_I16, HETRA_F32, HETRA_F64};
  const int64_t sides[] = {8, 16, 63, 64, 275};
  generator from = seeded(0);
  FOR_EACH (dtype, dtypes)
    FOR_EACH (rows, sides)
      FOR_EACH (columns, sides) {
        trying("%" PRId64 " by %" PRId64, *rows, *columns);
        array input = row_of(*dtype, *rows * *columns), output = row_of(*dtype, input.count);
        for (int64_t i = 0; i < input.count; i++) array_set(&input, i, random_bits(&from));
        input.view = hetra_view_2d(input.view.data, *dtype, *rows, *columns);
        output.view = hetra_view_2d(output.view.data, *dtype, *rows, *columns);
        input.view.strides[0] = 1;
        input.view.strides[1] = *rows;
        check_copy(&input, output);
        array_destroy(&input);
      }
}

TEST_ON_EACH_ISA(a_cast_between_dtypes_of_one_size_works_in_place) {
  generator from = seeded(0);
  for (int round = 0; round < 50; round++) {
    array data = array_create(&from, HETRA_F16, random_dimensions(&from, 1000), false);
    array expected = array_clone(&data);
    for (int64_t i = 0; i < data.count; i++) {
      array_set(&expected, i, reference_cast(HETRA_BF16, HETRA_F16, array_get(&data, i)));
    }
    hetra_view output = data.view;
    output.dtype = HETRA_BF16;
    assert_ok(hetra_copy(&data.view, &output, NULL));
    assert_same_memory(&data, &expected);
    array_destroy(&data);
    array_destroy(&expected);
  }
}

TEST(a_bad_copy_is_refused_and_an_empty_one_does_nothing) {
  float data[12] = {0};
  hetra_view input = hetra_view_2d(data, HETRA_F32, 2, 3),
             output = hetra_view_2d(data + 6, HETRA_F32, 3, 2);
  assert_invalid(hetra_copy(&input, &output, NULL), "f32[3, 2]", "f32[2, 3]", "shapes");
  assert_invalid(hetra_copy(NULL, &output, NULL), "input is missing");
  assert_invalid(hetra_copy(&input, NULL, NULL), "output is missing");
  output = hetra_view_2d(data + 6, HETRA_I32, 2, 3);
  assert_fails(hetra_copy(&input, &output, NULL), HETRA_ERROR_UNSUPPORTED, "from f32 to i32");
  output = hetra_view_2d(data + 1, HETRA_F32, 2, 3);
  assert_invalid(hetra_copy(&input, &output, NULL), "overlaps");
  output.device = hetra_cpu(HETRA_MAX_DEVICES);
  assert_fails(hetra_copy(&input, &output, NULL), HETRA_ERROR_NOT_FOUND, "output");
  input = output = hetra_view_2d(NULL, HETRA_F32, 0, 3);
  assert_ok(hetra_copy(&input, &output, NULL));
  assert_ok(hetra_fill(1, &output, NULL));
}

static void check_fill(generator *from, hetra_dtype dtype, double value, uint64_t bits) {
  trying("%a as %s", value, hetra_dtype_name(dtype));
  array output = array_create(from, dtype, random_dimensions(from, 300), false);
  array expected = array_clone(&output);
  for (int64_t i = 0; i < output.count; i++) array_set(&expected, i, bits);
  set_hostile_float_mode(true);
  assert_ok(hetra_fill(value, &output.view, NULL));
  set_hostile_float_mode(false);
  assert_same_memory(&output, &expected);
  array_destroy(&output);
  array_destroy(&expected);
}

TEST_ON_EACH_ISA(a_fill_rounds_its_value_once) {
  generator from = seeded(0);
  // The first two would round to a tie in f32, and from there the wrong way in bf16 and f16.
  const double values[] = {
      0x1.0100000001p0, 0x1.0020000001p0, 0,        -0.0,      465,      65519, 65520,
      -1e300,           0x1p-149,         0x1p-150, 0x1p-1074, INFINITY, NAN};
  FOR_EACH (dtype, castable_dtypes) {
    FOR_EACH (value, values) check_fill(&from, *dtype, *value, format_encode(*dtype, *value));
    for (int round = 0; round < 300; round++) {
      double value =
          ldexp((double)random_between(&from, -5000, 5000), (int)random_between(&from, -35, 10));
      check_fill(&from, *dtype, value, format_encode(*dtype, value));
    }
  }
  check_fill(&from, HETRA_F64, 0.1, 0x3fb999999999999a);
}

TEST_ON_EACH_ISA(an_integer_fill_takes_exactly_what_its_dtype_holds) {
  const struct {
    hetra_dtype dtype;
    double least, greatest, under, over;
  } cases[] = {{HETRA_BOOL, 0, 1, -1, 2},
               {HETRA_I8, -128, 127, -129, 128},
               {HETRA_U8, 0, 255, -1, 256},
               {HETRA_I16, -32768, 32767, -32769, 32768},
               {HETRA_U16, 0, 65535, -1, 65536},
               {HETRA_I32, -0x1p31, 0x1p31 - 1, -0x1p31 - 1, 0x1p31},
               {HETRA_U32, 0, 0x1p32 - 1, -1, 0x1p32},
               {HETRA_I64, -0x1p63, 0x1p63 - 1024, -0x1p63 - 2048, 0x1p63},
               {HETRA_U64, 0, 0x1p64 - 2048, -1, 0x1p64}};
  generator from = seeded(0);
  FOR_EACH (c, cases) {
    check_fill(&from, c->dtype, c->least, (uint64_t)(int64_t)c->least);
    check_fill(&from, c->dtype, c->greatest, (uint64_t)c->greatest);
    uint64_t element = 0;
    hetra_view output = hetra_view_1d(&element, c->dtype, 1);
    const double refused[] = {c->under, c->over, 0.5, -0.5, 0x1p-1074, NAN, INFINITY};
    FOR_EACH (value, refused) {
      assert_invalid(hetra_fill(*value, &output, NULL), hetra_dtype_name(c->dtype), "integers");
    }
  }
}

TEST(queued_fills_and_copies_run_in_stream_order) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  float wide[3] = {0};
  uint16_t narrow[3] = {0};
  hetra_view first = hetra_view_1d(wide, HETRA_F32, 3),
             second = hetra_view_1d(narrow, HETRA_BF16, 3);
  assert_ok(hetra_fill(1, &first, stream));
  assert_ok(hetra_copy(&first, &second, stream));
  assert_ok(hetra_fill(2, &first, stream));
  assert_true(wide[2] == 0 && narrow[2] == 0);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  assert_true(wide[2] == 2 && narrow[2] == 0x3f80);
  hetra_stream_release(stream);
}
