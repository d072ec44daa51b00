// tests/python/test_dlpack.py checks the layouts against PyTorch's and NumPy's.
#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"
#include "support/tensors.h"

typedef struct DLManagedTensorVersioned versioned;
typedef struct DLManagedTensor legacy;

static float values[8];
static int64_t shape[2];
static atomic_int deletions;

static void delete_versioned(versioned *self) {
  count_deletion(((hetra_dlpack_versioned *)self)->manager_ctx);
}

static void delete_legacy(legacy *self) {
  count_deletion(((hetra_dlpack_legacy *)self)->manager_ctx);
}

// f32[2, 3] without strides, from the third of `values`.
static hetra_dlpack_versioned foreign(void) {
  shape[0] = 2;
  shape[1] = 3;
  return (hetra_dlpack_versioned){
      1, 7, &deletions, delete_versioned, 0, {values, 1, 0, 2, {2, 32, 1}, shape, NULL, 8}};
}

static hetra_dlpack_versioned *export(hetra_tensor *tensor, hetra_stream *consumer) {
  versioned *managed = NULL;
  assert_ok(hetra_tensor_to_dlpack(tensor, consumer, &managed));
  return (hetra_dlpack_versioned *)managed;
}

static void finish_with(hetra_dlpack_versioned *managed) { managed->deleter((versioned *)managed); }

TEST(an_import_honours_the_offset_and_is_deleted_once_after_queued_work) {
  hetra_dlpack_versioned modern = foreign();
  hetra_dlpack_legacy old = {modern.dl_tensor, &deletions, delete_legacy};
  hetra_tensor *tensors[2] = {NULL};
  assert_ok(hetra_tensor_from_dlpack((versioned *)&modern, &tensors[0]));
  assert_ok(hetra_tensor_from_legacy_dlpack((legacy *)&old, &tensors[1]));
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  for (int32_t i = 0; i < 2; i++) {
    hetra_view row;
    assert_ok(hetra_view_select(hetra_tensor_view(tensors[i]), 0, i, &row));
    assert_ok(hetra_fill(i + 1, &row, stream));
    hetra_tensor_release(tensors[i]);
  }
  assert_int_equal(deletions, 0);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  assert_int_equal(deletions, 2);
  assert_memory_equal(values, ((float[]){0, 0, 1, 1, 1, 2, 2, 2}), sizeof values);
  hetra_stream_release(stream);
}

#define assert_refused(edit, status, ...)                                                    \
  do {                                                                                       \
    hetra_dlpack_versioned bad = foreign();                                                  \
    hetra_tensor *tensor = NULL;                                                             \
    edit;                                                                                    \
    assert_fails(hetra_tensor_from_dlpack((versioned *)&bad, &tensor), status, __VA_ARGS__); \
    assert_true(!tensor && deletions == 0);                                                  \
  } while (0)

TEST(a_malformed_descriptor_is_refused_and_stays_the_callers) {
  const hetra_status invalid = HETRA_ERROR_INVALID_ARGUMENT;
  int64_t wild[2] = {INT64_MAX, 1};
  assert_refused(bad.major = 2, HETRA_ERROR_INCOMPATIBLE, "DLPack 2.7");
  assert_refused(bad.dl_tensor.ndim = -1, invalid, "rank -1");
  assert_refused((bad.dl_tensor.ndim = 9, bad.dl_tensor.strides = wild), invalid, "rank 9");
  assert_refused(bad.dl_tensor.shape = NULL, invalid, "shape is NULL");
  assert_refused(shape[1] = -3, invalid, "negative");
  assert_refused(shape[1] = INT64_MAX, HETRA_ERROR_OVERFLOW, "size");
  assert_refused(bad.dl_tensor.strides = wild, HETRA_ERROR_OVERFLOW, "strides");
  assert_refused(bad.dl_tensor.data = NULL, invalid, "data is NULL");
  assert_refused(bad.dl_tensor.byte_offset = 2, invalid, "aligned");
  assert_refused(bad.dl_tensor.byte_offset = UINT64_MAX - 3, HETRA_ERROR_OVERFLOW, "byte_offset");
  assert_refused(bad.dl_tensor.device_type = 8, HETRA_ERROR_NOT_FOUND, "device type 8");
  mock_register(mock_table("mock"), 0);
  assert_refused((bad.dl_tensor.device_type = 12, bad.dl_tensor.device_id = 3),
                 HETRA_ERROR_NOT_FOUND, "mock:3");
}

TEST(a_dtype_that_hetra_lacks_is_refused_by_name) {
  const hetra_status unsupported = HETRA_ERROR_UNSUPPORTED;
  assert_refused(bad.dl_tensor.dtype.lanes = 4, unsupported, "lanes 4");
  assert_refused(bad.dl_tensor.dtype.bits = 128, unsupported, "float", "bits 128");
  assert_refused(bad.dl_tensor.dtype.code = 200, unsupported, "code 200");
  assert_refused((bad.dl_tensor.dtype = (hetra_dlpack_dtype){17, 4, 1}), unsupported, "float4");
  assert_refused((bad.dl_tensor.dtype = (hetra_dlpack_dtype){17, 4, 2}, bad.flags = 4), unsupported,
                 "padded");
}

TEST(the_read_only_flag_travels_both_ways) {
  hetra_dlpack_versioned theirs = foreign();
  theirs.flags = HETRA_DLPACK_READ_ONLY;
  theirs.deleter = NULL;
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_from_dlpack((versioned *)&theirs, &tensor));
  assert_invalid(hetra_fill(0, hetra_tensor_view(tensor), NULL), "read-only");
  hetra_dlpack_versioned *ours = export(tensor, NULL);
  assert_int_equal(ours->flags, HETRA_DLPACK_READ_ONLY);
  legacy *old = NULL;
  assert_fails(hetra_tensor_to_legacy_dlpack(tensor, NULL, &old), HETRA_ERROR_UNSUPPORTED,
               "read-only");
  hetra_tensor_release(tensor);
  finish_with(ours);
}

static hetra_status dawdle(void *unused) {
  (void)unused;
  sleep_for(0.05);
  return HETRA_OK;
}

TEST(an_export_waits_for_the_tensors_streams_and_no_others) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 0);
  hetra_stream *writer = new_stream(), *unrelated = new_stream();
  gate held = 0;
  block_until_open(unrelated, &held);
  assert_ok(hetra_stream_launch(writer, dawdle, NULL));
  assert_ok(hetra_fill(9, hetra_tensor_view(tensor), writer));
  hetra_stream_release(writer);
  hetra_dlpack_versioned *managed = export(tensor, unrelated);
  hetra_tensor_release(tensor);
  assert_true(((float *)managed->dl_tensor.data)[3] == 9);
  finish_with(managed);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(unrelated));
  hetra_stream_release(unrelated);
}

TEST(an_export_waits_for_the_stream_that_the_tensor_was_created_for) {
  hetra_stream *stream = new_stream();
  HETRA_SCOPED_STREAM_GUARD(guard);
  assert_ok(hetra_stream_guard_enter(&guard, stream));
  assert_ok(hetra_stream_launch(NULL, dawdle, NULL));
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 6);
  hetra_stream_guard_leave(&guard);
  hetra_dlpack_versioned *managed = export(tensor, NULL);
  assert_true(((float *)managed->dl_tensor.data)[3] == 6);
  finish_with(managed);
  hetra_tensor_release(tensor);
  hetra_stream_release(stream);
}

TEST(a_tensor_whose_write_was_skipped_is_not_exported) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 0);
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  assert_ok(hetra_stream_launch(stream, give_up, "no input"));
  assert_ok(hetra_fill(9, hetra_tensor_view(tensor), stream));
  open_gate(&held);
  versioned *managed = NULL;
  assert_fails(hetra_tensor_to_dlpack(tensor, NULL, &managed), HETRA_ERROR_ABORTED, "no input");
  assert_null(managed);
  hetra_tensor_release(tensor);
  hetra_stream_release(stream);
}

TEST(a_round_trip_keeps_the_version_unless_the_descriptor_was_edited) {
  hetra_tensor *tensor = constant_tensor(HETRA_BF16, 4, 0), *same = NULL, *edited = NULL;
  assert_ok(hetra_tensor_from_dlpack((versioned *)export(tensor, NULL), &same));
  uint64_t version = hetra_view_version(hetra_tensor_view(tensor));
  assert_ok(hetra_fill(1, hetra_tensor_view(same), NULL));
  assert_true(hetra_view_version(hetra_tensor_view(tensor)) > version);
  hetra_dlpack_versioned *managed = export(tensor, NULL);
  managed->dl_tensor.shape[0] = 2;
  assert_ok(hetra_tensor_from_dlpack((versioned *)managed, &edited));
  assert_int_equal(hetra_tensor_view(edited)->shape[0], 2);
  assert_int_equal(hetra_tensor_view(tensor)->shape[0], 4);
  hetra_tensor_release(tensor);
  hetra_tensor_release(same);
  hetra_tensor_release(edited);
}

static void *waiting_stream;

static hetra_status note_wait(void *stream, void *event) {
  assert_non_null(event);
  waiting_stream = stream;
  return HETRA_OK;
}

static hetra_status must_not_block(void *stream) {
  return waiting_stream ? HETRA_OK : hetra_fail(HETRA_ERROR_ABORTED, "blocked on %p", stream);
}

TEST(device_memory_travels_as_a_handle_and_an_offset_and_its_consumer_waits) {
  hetra_backend table = mock_table("mock");
  mock_add_streams_and_events(&table);
  table.stream_wait_event = note_wait;
  table.stream_synchronize = must_not_block;
  hetra_dlpack_versioned theirs = foreign();
  hetra_device device = mock_register(table, 2);
  theirs.dl_tensor.device_type = 12;
  theirs.dl_tensor.device_id = 2;
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_from_dlpack((versioned *)&theirs, &tensor));
  const hetra_view *view = hetra_tensor_view(tensor);
  assert_true(hetra_device_equal(view->device, device) && view->data == values &&
              view->offset == 8);
  hetra_stream *consumer = NULL;
  assert_ok(hetra_stream_create(device, 0, &consumer));
  hetra_dlpack_versioned *ours = export(tensor, consumer);
  assert_non_null(waiting_stream);
  assert_true(ours->dl_tensor.data == values && ours->dl_tensor.byte_offset == 8);
  assert_true(ours->dl_tensor.device_type == 12 && ours->dl_tensor.device_id == 2);
  hetra_tensor_release(tensor);
  assert_int_equal(deletions, 0);
  finish_with(ours);
  assert_int_equal(deletions, 1);
  hetra_stream_release(consumer);
}

TEST(cuda_memory_travels_as_the_address_of_its_first_element) {
  hetra_backend table = mock_table("mock");
  table.dlpack_type = 2;
  hetra_view whole = hetra_view_1d(values, HETRA_F32, 8), tail, head, returned;
  whole.device = mock_register(table, 0);
  assert_ok(hetra_view_slice(&whole, 0, 2, 8, 1, &tail));
  assert_ok(hetra_view_slice(&whole, 0, 0, 6, 1, &head));
  hetra_dlpack_tensor described;
  assert_ok(hetra_view_to_dlpack(&tail, &described));
  assert_true(described.data == &values[2] && described.byte_offset == 0);
  assert_ok(hetra_view_from_dlpack(&described, &returned));
  returned.device = whole.device;  // the CUDA back end comes first, where it is built
  assert_invalid(hetra_copy(&head, &returned, NULL), "overlaps");
}

TEST(a_description_becomes_a_checked_view_and_back_without_being_taken_over) {
  hetra_dlpack_tensor theirs = foreign().dl_tensor, ours;
  hetra_view view;
  assert_ok(hetra_view_from_dlpack(&theirs, &view));
  assert_ptr_equal(hetra_view_address(&view), &values[2]);
  assert_null(view.storage);
  assert_ok(hetra_view_to_dlpack(&view, &ours));
  assert_ptr_equal(ours.data, &values[2]);
  assert_ptr_equal(ours.shape, view.shape);
  assert_int_equal(ours.strides[0], 3);
  assert_memory_equal(&ours.dtype, &theirs.dtype, sizeof ours.dtype);
  theirs.byte_offset = 2;
  assert_int_equal(hetra_view_from_dlpack(&theirs, &view), HETRA_ERROR_INVALID_ARGUMENT);
  view.device.index = HETRA_MAX_DEVICES;
  assert_int_not_equal(hetra_view_to_dlpack(&view, &ours), HETRA_OK);
}

TEST(a_view_is_busy_until_the_streams_that_used_its_memory_have_passed) {
  hetra_tensor *tensor = constant_tensor(HETRA_F32, 4, 1);
  const hetra_view *view = hetra_tensor_view(tensor);
  hetra_stream *stream = new_stream();
  gate held = 0;
  bool idle = false;
  block_until_open(stream, &held);
  assert_ok(hetra_view_query(view, &idle));
  assert_true(idle);
  assert_ok(hetra_fill(2, view, stream));
  assert_ok(hetra_view_query(view, &idle));
  assert_false(idle);
  open_gate(&held);
  assert_ok(hetra_view_synchronize(view));
  assert_true(first_value(view) == 2);
  hetra_stream_release(stream);
  hetra_tensor_release(tensor);
}
