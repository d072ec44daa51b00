// Tensors around the caller's memory, read-only tensors, and versions.
#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/tensors.h"

TEST(the_deleter_runs_once_after_the_last_tensor_and_the_queued_work) {
  float values[4] = {0};
  atomic_int deletions = 0;
  hetra_view own = hetra_view_1d(values, HETRA_F32, 4), half;
  hetra_tensor *whole = NULL, *part = NULL;
  assert_ok(hetra_tensor_wrap(&own, 0, count_deletion, &deletions, &whole));
  assert_ok(hetra_view_slice(hetra_tensor_view(whole), 0, 2, 4, 1, &half));
  assert_ok(hetra_tensor_from_view(&half, &part));
  hetra_tensor_release(whole);
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  assert_ok(hetra_fill(5, &half, stream));
  hetra_tensor_release(part);
  assert_int_equal(deletions, 0);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(deletions, 1);
  assert_memory_equal(values, ((float[]){0, 0, 5, 5}), sizeof values);
  hetra_stream_release(stream);
}

TEST(a_wrapped_view_may_run_backwards_but_not_grow) {
  float values[4] = {1, 2, 3, 4};
  hetra_view own = hetra_view_1d(&values[3], HETRA_F32, 3);
  own.strides[0] = -1;
  hetra_tensor *tensor = NULL, *longer = NULL;
  assert_ok(hetra_tensor_wrap(&own, 0, NULL, NULL, &tensor));
  hetra_view view = *hetra_tensor_view(tensor);
  assert_ptr_equal(hetra_view_address(&view), &values[3]);
  view.shape[0] = 4;
  assert_invalid(hetra_tensor_from_view(&view, &longer), "-4 to 12");
  hetra_tensor_release(tensor);
}

TEST(a_refused_wrap_leaves_the_memory_with_the_caller) {
  float values[4];
  atomic_int deletions = 0;
  hetra_tensor *tensor = NULL, *other = constant_tensor(HETRA_F32, 4, 0);
  hetra_view own = hetra_view_1d(values, HETRA_F32, 4);
  assert_invalid(hetra_tensor_wrap(&own, 6, count_deletion, &deletions, &tensor), "0x6");
  assert_invalid(hetra_tensor_wrap(hetra_tensor_view(other), 0, NULL, NULL, &tensor), "already");
  own.device = mock_register(mock_table("mock"), 0);
  own.strides[0] = -1;
  assert_invalid(hetra_tensor_wrap(&own, 0, count_deletion, &deletions, &tensor), "byte -12");
  assert_true(!tensor && deletions == 0);
  hetra_tensor_release(other);
}

TEST(a_read_only_tensor_is_refused_as_an_output_by_name) {
  float values[2] = {3, 3}, result[2];
  hetra_view own = hetra_view_1d(values, HETRA_F32, 2), out = hetra_view_1d(result, HETRA_F32, 2);
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_wrap(&own, HETRA_TENSOR_READ_ONLY, NULL, NULL, &tensor));
  const hetra_view *view = hetra_tensor_view(tensor);
  assert_true(hetra_view_is_read_only(view) && !hetra_view_is_read_only(&own));
  hetra_norm norm = {sizeof norm, .gamma = &own, .norm_out = &out};
  assert_ok(hetra_add_rms_norm(view, &norm, NULL));
  norm = (hetra_norm){sizeof norm, .gamma = &out, .norm_out = view};
  assert_invalid(hetra_add_rms_norm(view, &norm, NULL), "norm_out", "read-only");
  assert_invalid(hetra_copy(&out, view, NULL), "output", "read-only");
  assert_invalid(hetra_fill(0, view, NULL), "output", "read-only");
  assert_invalid(hetra_random_normal(NULL, 0, 1, view, NULL), "output", "read-only");
  assert_true(values[0] == 3 && values[1] == 3 && hetra_view_version(view) == 0);
  hetra_tensor_release(tensor);
}

#define assert_writes(call)                           \
  do {                                                \
    uint64_t before = hetra_view_version(target);     \
    assert_ok(call);                                  \
    assert_true(hetra_view_version(target) > before); \
  } while (0)

TEST(each_write_through_hetra_bumps_the_version_and_no_read_does) {
  hetra_tensor *read = constant_tensor(HETRA_F32, 4, 1),
               *written = constant_tensor(HETRA_F32, 4, 1);
  const hetra_view *source = hetra_tensor_view(read), *target = hetra_tensor_view(written);
  uint64_t unwritten = hetra_view_version(source);
  hetra_group *group = NULL;
  assert_ok(hetra_group_create(NULL, &group));
  hetra_norm norm = {sizeof norm, .gamma = source, .norm_out = target};
  hetra_view one;
  assert_ok(hetra_view_select(target, 0, 3, &one));
  assert_writes(hetra_fill(2, &one, NULL));
  assert_writes(hetra_copy(source, target, NULL));
  assert_writes(hetra_add_rms_norm(source, &norm, NULL));
  assert_writes(hetra_random_uniform(NULL, 0, 1, target, NULL));
  assert_writes(hetra_dropout(NULL, 0.5F, source, target, NULL, NULL));
  assert_writes(hetra_all_gather(group, source, target, NULL));
  assert_int_equal(hetra_view_version(source), unwritten);
  hetra_view_bump_version(source);
  assert_int_equal(hetra_view_version(source), unwritten + 1);
  hetra_group_release(group);
  hetra_tensor_release(read);
  hetra_tensor_release(written);
}
