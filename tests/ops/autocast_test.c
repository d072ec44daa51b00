#include "support/streams.h"
#include "support/system.h"
#include "support/tensors.h"

static void enter(hetra_autocast_guard *guard, hetra_dtype dtype) {
  assert_ok(hetra_autocast_guard_enter(guard, (hetra_autocast_state){true, dtype, true}));
}

// What an operation with the lower policy would be given. It lasts until `casts` is released.
static const hetra_view *lowered(hetra_casts *casts, const hetra_view *view, hetra_stream *stream) {
  assert_ok(
      hetra_autocast_inputs(casts, HETRA_CAST_LOWER, 1, (const hetra_view **[]){&view}, stream));
  return view;
}

static float lowered_value(const hetra_view *view) {
  HETRA_SCOPED_CASTS(casts);
  return first_value(lowered(&casts, view, NULL));
}

static bool is_cast_once(const hetra_view *view) {
  HETRA_SCOPED_CASTS(first);
  HETRA_SCOPED_CASTS(second);
  return lowered(&first, view, NULL) == lowered(&second, view, NULL);
}

static void *expect_no_autocast(void *unused) {
  assert_false(hetra_autocast_current().enabled);
  return unused;
}

TEST(scopes_nest_and_belong_to_their_thread) {
  HETRA_SCOPED_AUTOCAST_GUARD(outer);
  enter(&outer, HETRA_F16);
  enter(&outer, HETRA_BF16);
  join_thread(start_thread(expect_no_autocast, NULL));
  {
    HETRA_SCOPED_AUTOCAST_GUARD(inner);
    assert_invalid(hetra_autocast_guard_enter(&inner, (hetra_autocast_state){true, HETRA_I8}),
                   "i8");
    assert_ok(hetra_autocast_guard_enter(&inner, (hetra_autocast_state){0}));
    assert_true(!hetra_autocast_current().enabled && !hetra_autocast_current().cache_enabled);
    assert_true(lowered_value(&(hetra_view){(float[]){257}, .dtype = HETRA_F32}) == 257);
  }
  hetra_autocast_state state = hetra_autocast_current();
  assert_true(state.enabled && state.dtype == HETRA_BF16 && state.cache_enabled);
  hetra_autocast_guard_leave(&outer);
  assert_false(hetra_autocast_current().enabled);
}

TEST(each_policy_picks_its_dtype_and_leaves_f64_and_integers_alone) {
  static const struct {
    hetra_cast_policy policy;
    hetra_dtype given[2], expected[2];
  } cases[] = {
      {HETRA_CAST_LOWER, {HETRA_F32, HETRA_F16}, {HETRA_BF16, HETRA_BF16}},
      {HETRA_CAST_LOWER, {HETRA_F64, HETRA_I32}, {HETRA_F64, HETRA_I32}},
      {HETRA_CAST_LOWER, {HETRA_E4M3, HETRA_BOOL}, {HETRA_BF16, HETRA_BOOL}},
      {HETRA_CAST_F32, {HETRA_BF16, HETRA_F64}, {HETRA_F32, HETRA_F64}},
      {HETRA_CAST_WIDEST, {HETRA_F16, HETRA_F32}, {HETRA_F32, HETRA_F32}},
      {HETRA_CAST_WIDEST, {HETRA_F16, HETRA_F16}, {HETRA_F16, HETRA_F16}},
      {HETRA_CAST_WIDEST, {HETRA_F16, HETRA_BF16}, {HETRA_F32, HETRA_F32}},
      {HETRA_CAST_WIDEST, {HETRA_BF16, HETRA_E5M2}, {HETRA_BF16, HETRA_BF16}},
      {HETRA_CAST_WIDEST, {HETRA_E4M3, HETRA_E5M2}, {HETRA_F16, HETRA_F16}},
      {HETRA_CAST_WIDEST, {HETRA_F64, HETRA_F16}, {HETRA_F64, HETRA_F16}},
  };
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_BF16);
  FOR_EACH (each, cases) {
    trying("case %td", each - cases);
    hetra_tensor *tensors[] = {constant_tensor(each->given[0], 3, 1),
                               constant_tensor(each->given[1], 3, 1)};
    const hetra_view *views[] = {hetra_tensor_view(tensors[0]), hetra_tensor_view(tensors[1]),
                                 NULL};
    HETRA_SCOPED_CASTS(casts);
    assert_ok(hetra_autocast_inputs(&casts, each->policy, 3,
                                    (const hetra_view **[]){views, views + 2, views + 1}, NULL));
    for (int i = 0; i < 2; i++) {
      bool untouched = views[i] == hetra_tensor_view(tensors[i]);
      assert_that(views[i]->dtype == each->expected[i], "input %d has the wrong dtype", i);
      assert_true(untouched == (each->given[i] == each->expected[i]));
      assert_true(untouched || first_value(views[i]) == 1);
      hetra_tensor_release(tensors[i]);
    }
    assert_null(views[2]);
  }
}

TEST(a_change_to_a_weight_is_seen_whoever_makes_it) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 1);
  const hetra_view *weight = hetra_tensor_view(tensor);
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_BF16);
  assert_true(lowered_value(weight) == 1 && is_cast_once(weight));
  assert_ok(hetra_fill(2, weight, NULL));
  assert_true(lowered_value(weight) == 2 && is_cast_once(weight));
  *(float *)hetra_view_address(weight) = 3;
  hetra_view_bump_version(weight);
  assert_true(lowered_value(weight) == 3);
  HETRA_SCOPED_CASTS(casts);
  assert_ok(hetra_fill(-1, lowered(&casts, weight, NULL), NULL));
  assert_true(lowered_value(weight) == 3);
  hetra_tensor_release(tensor);
}

TEST(a_write_by_a_dlpack_consumer_or_producer_is_seen) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 1);
  const hetra_view *weight = hetra_tensor_view(tensor);
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_BF16);
  assert_true(lowered_value(weight) == 1);
  overwrite_as_consumer(tensor, 2);
  assert_true(lowered_value(weight) == 2 && is_cast_once(weight));
  hetra_tensor *alias = import_alias(tensor);
  for (int i = 3; i < 5; i++) {
    float value = *(float *)hetra_view_address(weight) = (float)i;
    assert_true(lowered_value(weight) == value && lowered_value(hetra_tensor_view(alias)) == value);
  }
  hetra_tensor_release(alias);
  assert_true(is_cast_once(weight));
  hetra_tensor_release(tensor);
}

TEST(casts_to_two_dtypes_or_of_two_slices_do_not_collide) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 257);  // bf16 rounds it; f16 does not
  const hetra_view *weight = hetra_tensor_view(tensor);
  hetra_view reversed;
  assert_ok(hetra_view_slice(weight, 0, 3, -1, -1, &reversed));
  *(float *)hetra_view_address(&reversed) = 8;
  HETRA_SCOPED_AUTOCAST_GUARD(outer);
  enter(&outer, HETRA_BF16);
  HETRA_SCOPED_CASTS(before);
  const hetra_view *first = lowered(&before, weight, NULL);
  assert_true(first_value(first) == 256 && lowered_value(&reversed) == 8);
  {
    HETRA_SCOPED_AUTOCAST_GUARD(inner);
    enter(&inner, HETRA_F16);
    assert_true(lowered_value(weight) == 257);
  }
  HETRA_SCOPED_CASTS(after);
  assert_ptr_equal(lowered(&after, weight, NULL), first);
  hetra_tensor_release(tensor);
}

TEST(nothing_is_cached_for_the_callers_own_memory_or_with_the_cache_off) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 1);
  hetra_view own = hetra_view_1d((float[]){1}, HETRA_F32, 1);
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_F16);
  assert_false(is_cast_once(&own));
  assert_ok(hetra_autocast_guard_enter(&guard, (hetra_autocast_state){true, HETRA_F16, false}));
  assert_false(is_cast_once(hetra_tensor_view(tensor)));
  hetra_tensor_release(tensor);
}

static atomic_int deletions;

static void cast_and_release(float value) {
  static float memory;
  memory = value;
  hetra_view own = hetra_view_1d(&memory, HETRA_F32, 1);
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_wrap(&own, 0, count_deletion, &deletions, &tensor));
  assert_true(lowered_value(hetra_tensor_view(tensor)) == value);
  hetra_tensor_release(tensor);
}

static void *end_inside_a_scope(void *unused) {
  hetra_autocast_guard guard = {{0}};
  enter(&guard, HETRA_F16);
  cast_and_release(1);
  return unused;
}

TEST(the_cache_lets_go_of_dead_tensors_and_of_all_when_the_outermost_scope_ends) {
  hetra_autocast_guard outer = {{0}}, inner = {{0}};
  enter(&outer, HETRA_BF16);
  enter(&inner, HETRA_BF16);
  for (int i = 0; i < 100; i++) cast_and_release((float)i);
  hetra_autocast_guard_leave(&inner);
  assert_int_equal(deletions, 99);
  hetra_autocast_clear_cache();
  assert_int_equal(deletions, 100);
  cast_and_release(1);
  hetra_autocast_guard_leave(&outer);
  assert_int_equal(deletions, 101);
  join_thread(start_thread(end_inside_a_scope, NULL));
  assert_int_equal(deletions, 102);
}

TEST(a_stream_that_hits_waits_for_the_stream_that_casts) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 5);
  hetra_stream *casting = new_stream(), *hitting = new_stream();
  gate held = 0;
  block_until_open(casting, &held);
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_F16);
  HETRA_SCOPED_CASTS(first);
  HETRA_SCOPED_CASTS(second);
  const hetra_view *cast = lowered(&first, hetra_tensor_view(tensor), casting);
  assert_ptr_equal(lowered(&second, hetra_tensor_view(tensor), hitting), cast);
  float result[4] = {0};
  hetra_view out = hetra_view_1d(result, HETRA_F32, 4);
  assert_ok(hetra_copy(cast, &out, hitting));
  sleep_for(0.02);
  assert_false(stream_is_idle(hitting));
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(hitting));
  assert_true(result[3] == 5);
  hetra_tensor_release(tensor);
  hetra_stream_release(casting);
  hetra_stream_release(hitting);
}

TEST(a_cast_that_a_failed_stream_skipped_is_made_again) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 5);
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  assert_ok(hetra_stream_launch(stream, give_up, "broken"));
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_F16);
  HETRA_SCOPED_CASTS(casts);
  lowered(&casts, hetra_tensor_view(tensor), stream);
  open_gate(&held);
  assert_ok(hetra_stream_reset(stream));
  assert_true(lowered_value(hetra_tensor_view(tensor)) == 5);
  hetra_tensor_release(tensor);
  hetra_stream_release(stream);
}

TEST(a_bad_input_is_named_and_no_pointer_changes) {
  hetra_view good = hetra_view_1d((float[]){1}, HETRA_F32, 1),
             bad = hetra_view_1d(NULL, HETRA_F32, 1);
  const hetra_view *x = &good, *y = &bad, **inputs[] = {&x, &y, NULL};
  HETRA_SCOPED_AUTOCAST_GUARD(guard);
  enter(&guard, HETRA_F16);
  HETRA_SCOPED_CASTS(casts);
  assert_invalid(hetra_autocast_inputs(&casts, HETRA_CAST_LOWER, 2, inputs, NULL), "input 1",
                 "NULL");
  assert_invalid(hetra_autocast_inputs(&casts, HETRA_CAST_LOWER, 3, inputs, NULL), "input 2");
  assert_invalid(hetra_autocast_inputs(&casts, HETRA_CAST_LOWER, 17, inputs, NULL), "17");
  assert_invalid(hetra_autocast_inputs(&casts, 0, 1, inputs, NULL), "policy");
  assert_true(x == &good && y == &bad);
  lowered(&casts, x, NULL);
  assert_fails(hetra_autocast_inputs(&casts, HETRA_CAST_LOWER, 1, inputs, NULL),
               HETRA_ERROR_INVALID_STATE, "in use");
}
