#include "support/allocations.h"
#include "support/random.h"
#include "support/test.h"

static int32_t numbers[360];

static hetra_view counting(int32_t rank, const int64_t *shape) {
  for (int32_t i = 0; i < (int32_t)COUNT_OF(numbers); i++) numbers[i] = i;
  return hetra_view_dense(numbers, HETRA_I32, rank, shape);
}

// Element `index` in row-major order.
static int32_t element(const hetra_view *view, int64_t index) {
  int64_t position = view->offset / (int64_t)sizeof *numbers;
  for (int32_t i = view->rank - 1; i >= 0; index /= view->shape[i--]) {
    position += index % view->shape[i] * view->strides[i];
  }
  return numbers[position];
}

static int64_t count_of(const hetra_view *view) {
  int64_t count = -1;
  assert_ok(hetra_view_count(view, &count));
  return count;
}

// "2 3: 0 1 2 3 4 5" is a shape and its elements.
static void assert_view(const hetra_view *view, const char *expected) {
  char text[400] = "", *end = text;
  for (int32_t i = 0; i < view->rank; i++)
    end += sprintf(end, "%s%d", i ? " " : "", (int)view->shape[i]);
  end += sprintf(end, ":");
  for (int64_t i = 0; i < count_of(view); i++) end += sprintf(end, " %d", element(view, i));
  assert_string_equal(text, expected);
}

TEST(a_slice_keeps_every_step_th_index_in_either_direction) {
  hetra_view matrix = counting(2, (int64_t[]){2, 5}), part;
  assert_ok(hetra_view_slice(&matrix, 1, 1, 4, 2, &part));
  assert_view(&part, "2 2: 1 3 6 8");
  assert_ok(hetra_view_slice(&matrix, -1, 4, -1, -2, &part));
  assert_view(&part, "2 3: 4 2 0 9 7 5");
  assert_ok(hetra_view_slice(&part, 0, 1, -1, -1, &part));
  assert_view(&part, "2 3: 9 7 5 4 2 0");
  assert_ok(hetra_view_slice(&matrix, 1, 5, 5, 1, &part));
  assert_view(&part, "2 0:");
  assert_ok(hetra_view_slice(&matrix, 0, 1, 2, INT64_MAX, &part));
  assert_view(&part, "1 5: 5 6 7 8 9");
  assert_ok(hetra_view_slice(&matrix, 0, 1, -1, INT64_MIN, &part));
  assert_view(&part, "1 5: 5 6 7 8 9");
}

TEST(selecting_transposing_and_permuting_allocate_nothing) {
  hetra_view block = counting(3, (int64_t[]){2, 2, 3}), selected, transposed, permuted, scalar;
  assert_int_equal(count_of(&block), 12);
  int64_t before = allocation_count();
  assert_ok(hetra_view_select(&block, 1, 1, &selected));
  assert_ok(hetra_view_transpose(&selected, 0, -1, &transposed));
  assert_ok(hetra_view_permute(&block, (int32_t[]){-1, 0, 1}, &permuted));
  assert_ok(hetra_view_reshape(&block, 1, (int64_t[]){-1}, &scalar));
  assert_ok(hetra_view_select(&scalar, 0, 7, &scalar));
  assert_int_equal(allocation_count(), before);
  assert_view(&selected, "2 3: 3 4 5 9 10 11");
  assert_view(&transposed, "3 2: 3 9 4 10 5 11");
  assert_view(&permuted, "3 2 2: 0 3 6 9 1 4 7 10 2 5 8 11");
  assert_view(&scalar, ": 7");
}

TEST(what_is_out_of_range_is_refused_and_the_result_untouched) {
  hetra_view matrix = counting(2, (int64_t[]){2, 5}), result = {.rank = 77};
  static const int64_t slices[][3] = {{0, 6, 1},  {-1, 3, 1},  {3, 2, 1},  {0, 5, 0},
                                      {5, 0, -1}, {4, -2, -1}, {1, 3, -1}, {INT64_MIN, 1, 1}};
  FOR_EACH (slice, slices) {
    assert_invalid(hetra_view_slice(&matrix, 1, (*slice)[0], (*slice)[1], (*slice)[2], &result),
                   "not a slice of dimension 1 of i32[2, 5]");
  }
  assert_invalid(hetra_view_slice(&matrix, 2, 0, 1, 1, &result), "no dimension 2");
  assert_invalid(hetra_view_select(&matrix, 0, 2, &result), "no index 2");
  assert_invalid(hetra_view_select(&matrix, 0, -1, &result), "no index -1");
  assert_invalid(hetra_view_transpose(&matrix, 0, -3, &result), "no dimension -3");
  assert_invalid(hetra_view_permute(&matrix, (int32_t[]){1, -1}, &result), "dimension 1 twice");
  assert_invalid(hetra_view_permute(&matrix, NULL, &result), "order");
  assert_invalid(hetra_view_select(NULL, 0, 0, &result), "missing");
  static const int64_t shapes[][2] = {{3, 4}, {3, -1}, {-1, -1}, {-2, -5}, {0, -1}, {INT64_MAX, 4}};
  FOR_EACH (shape, shapes) {
    assert_invalid(hetra_view_reshape(&matrix, 2, *shape, &result), "10 elements");
  }
  assert_invalid(hetra_view_reshape(&matrix, 9, (int64_t[9]){0}, &result), "rank 9");
  assert_int_equal(result.rank, 77);
}

TEST(an_empty_view_with_wild_strides_can_be_sliced_and_reshaped) {
  hetra_view empty = hetra_view_2d(NULL, HETRA_I32, 0, 6), result;
  empty.strides[1] = INT64_MAX;
  assert_ok(hetra_view_slice(&empty, 1, 3, 6, 2, &result));
  assert_view(&result, "0 2:");
  assert_ok(hetra_view_reshape(&empty, 2, (int64_t[]){4, -1}, &result));
  assert_view(&result, "4 0:");
}

// Whether any strides give `shape` the view's elements: the only candidates are the distances from
// the first element to its neighbours.
static bool can_be_seen_as(const hetra_view *view, const int64_t shape[3]) {
  hetra_view guess = hetra_view_dense(view->data, HETRA_I32, 3, shape);
  guess.offset = view->offset;
  for (int32_t i = 0; i < 3; i++) {
    if (shape[i] > 1) guess.strides[i] = element(view, guess.strides[i]) - element(view, 0);
  }
  for (int64_t i = 0; i < count_of(view); i++) {
    int64_t position = element(view, 0) + i / shape[2] / shape[1] * guess.strides[0] +
                       i / shape[2] % shape[1] * guess.strides[1] + i % shape[2] * guess.strides[2];
    if (position != element(view, i)) return false;
  }
  return true;
}

static int64_t random_divisor(generator *from, int64_t number) {
  int64_t divisor = random_between(from, 1, number);
  while (number % divisor) divisor--;
  return divisor;
}

TEST(a_reshape_succeeds_exactly_when_strides_can_express_it) {
  generator from = seeded(0);
  int outcomes[2] = {0};
  for (int round = 0; round < 3000; round++) {
    hetra_view view = counting(4, (int64_t[]){3, 4, 5, 6}), reshaped;
    for (int64_t edits = random_between(&from, 0, 3); edits > 0; edits--) {
      int32_t dimension = (int32_t)random_between(&from, 0, 3);
      int64_t size = view.shape[dimension], start = random_between(&from, 0, size - 1);
      int64_t step = random_between(&from, -2, 2);
      assert_ok(step ? hetra_view_slice(&view, dimension, start, step > 0 ? size : -1, step, &view)
                     : hetra_view_transpose(&view, dimension, 1, &view));
    }
    int64_t count = count_of(&view), shape[3] = {random_divisor(&from, count)};
    shape[1] = random_divisor(&from, count / shape[0]);
    shape[2] = count / shape[0] / shape[1];
    bool possible = can_be_seen_as(&view, shape);
    outcomes[possible]++;
    trying("round %d", round);
    if (!possible) {
      assert_invalid(hetra_view_reshape(&view, 3, shape, &reshaped), "copy it");
      continue;
    }
    assert_ok(hetra_view_reshape(&view, 3, shape, &reshaped));
    for (int64_t i = 0; i < count; i++) assert_int_equal(element(&reshaped, i), element(&view, i));
  }
  assert_true(outcomes[false] > 300 && outcomes[true] > 300);
}
