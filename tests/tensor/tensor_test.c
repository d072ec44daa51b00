#include "support/mock_backend.h"
#include "support/streams.h"

static hetra_tensor *new_tensor(hetra_device device, int64_t rows, int64_t columns) {
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_create(device, HETRA_F32, 2, (int64_t[]){rows, columns}, &tensor));
  return tensor;
}

static hetra_tensor *filled(int64_t rows, int64_t columns, float value) {
  hetra_tensor *tensor = new_tensor(hetra_cpu(0), rows, columns);
  float *values = hetra_view_address(hetra_tensor_view(tensor));
  for (int64_t i = 0; i < rows * columns; i++) values[i] = value;
  return tensor;
}

TEST(a_new_tensor_is_dense_and_aligned) {
  hetra_tensor *tensor = filled(3, 5, 1);
  const hetra_view *view = hetra_tensor_view(tensor);
  assert_true(hetra_view_is_dense(view) && view->storage && view->dtype == HETRA_F32);
  assert_true(view->rank == 2 && view->shape[0] == 3 && view->shape[1] == 5);
  assert_int_equal((uintptr_t)hetra_view_address(view) % 512, 0);
  hetra_tensor_release(tensor);
}

TEST(an_empty_tensor_takes_no_device_memory) {
  hetra_tensor *tensor = new_tensor(mock_register(mock_table("mock"), 0), 0, 5);
  assert_int_equal(mock.live_buffers, 0);
  assert_true(hetra_view_is_dense(hetra_tensor_view(tensor)));
  hetra_tensor_release(tensor);
}

TEST(an_impossible_tensor_is_refused_with_its_size) {
  hetra_tensor *tensor = NULL;
  hetra_device cpu = hetra_cpu(0);
  assert_fails(hetra_tensor_create(cpu, HETRA_F32, 2, (int64_t[]){INT64_MAX, 2}, &tensor),
               HETRA_ERROR_OVERFLOW, "9223372036854775807");
  assert_fails(hetra_tensor_create(cpu, HETRA_U8, 1, (int64_t[]){INT64_C(1) << 60}, &tensor),
               HETRA_ERROR_OUT_OF_MEMORY, "1152921504606846976");
  assert_invalid(hetra_tensor_create(cpu, HETRA_F32, 1, (int64_t[]){-1}, &tensor), "negative");
  assert_fails(hetra_tensor_create(hetra_cpu(40), HETRA_F32, 0, NULL, &tensor),
               HETRA_ERROR_NOT_FOUND, "cpu:40");
  assert_null(tensor);
}

TEST(memory_lives_until_the_last_tensor_that_shares_it_goes) {
  hetra_tensor *whole = new_tensor(mock_register(mock_table("mock"), 1), 4, 6), *column = NULL;
  hetra_view view = *hetra_tensor_view(whole);
  view.shape[1] = 1;
  view.strides[0] = -6;
  view.offset = 23 * sizeof(float);
  assert_ok(hetra_tensor_from_view(&view, &column));
  hetra_tensor_release(whole);
  hetra_tensor_release(hetra_tensor_retain(column));
  hetra_allocator *allocator;
  assert_ok(hetra_device_allocator(view.device, &allocator));
  assert_ok(hetra_memory_empty_cache(allocator));
  assert_int_equal(mock.live_buffers, 1);
  assert_int_equal(hetra_tensor_view(column)->offset, view.offset);
  hetra_tensor_release(column);
  assert_ok(hetra_memory_empty_cache(allocator));
  assert_int_equal(mock.live_buffers, 0);
}

TEST(a_view_that_leaves_its_tensor_is_refused) {
  hetra_tensor *whole = filled(4, 6, 0), *part = NULL;
  const hetra_view original = *hetra_tensor_view(whole);
  hetra_view view = original;
  view.offset = 4;
  assert_invalid(hetra_tensor_from_view(&view, &part), "4 to 100", "96");
  view = original;
  view.strides[1] = -1;
  assert_invalid(hetra_tensor_from_view(&view, &part), "-20");
  view = original;
  view.dtype = HETRA_F64;
  assert_invalid(hetra_tensor_from_view(&view, &part), "192", "96");
  view = original;
  view.data = (float *)view.data + 1;
  assert_invalid(hetra_tensor_from_view(&view, &part), "offset");
  view = hetra_view_1d(original.data, HETRA_F32, 1);
  assert_invalid(hetra_tensor_from_view(&view, &part), "caller's own memory");
  assert_null(part);
  hetra_tensor_release(whole);
}

TEST(tensors_may_be_released_while_an_operation_on_them_is_queued) {
  hetra_tensor *input = filled(2, 4, 2), *gamma = filled(1, 4, 3), *output = filled(2, 4, 0);
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  hetra_norm norm = {.struct_size = sizeof norm,
                     .gamma = hetra_tensor_view(gamma),
                     .norm_out = hetra_tensor_view(output)};
  assert_ok(hetra_add_rms_norm(hetra_tensor_view(input), &norm, stream));
  hetra_tensor_release(input);
  hetra_tensor_release(gamma);
  hetra_stream_release(stream);
  hetra_tensor *usurper = filled(2, 4, -9);
  open_gate(&held);
  assert_ok(hetra_device_synchronize(hetra_cpu(0)));
  assert_memory_equal(hetra_view_address(hetra_tensor_view(output)),
                      ((float[]){3, 3, 3, 3, 3, 3, 3, 3}), 8 * sizeof(float));
  hetra_tensor_release(output);
  hetra_tensor_release(usurper);
}

static hetra_status check_sevens(void *values) {
  return ((float *)values)[3] == 7 ? HETRA_OK : give_up("the memory was reused");
}

TEST(recording_a_stream_keeps_memory_for_the_callers_own_work) {
  hetra_tensor *tensor = filled(1, 4, 7);
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  const hetra_view *view = hetra_tensor_view(tensor);
  assert_ok(hetra_stream_launch(stream, check_sevens, hetra_view_address(view)));
  assert_ok(hetra_view_record_stream(view, stream));
  hetra_tensor_release(tensor);
  hetra_tensor *usurper = filled(1, 4, -9);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_tensor_release(usurper);
  hetra_stream_release(stream);
}
