#include "check/data.h"

static hetra_dlpack_versioned *export_view(const hetra_view *view, hetra_stream *consumer) {
  hetra_tensor *tensor;
  struct DLManagedTensorVersioned *managed;
  must(hetra_tensor_from_view(view, &tensor));
  optional(hetra_tensor_to_dlpack(tensor, consumer, &managed));
  hetra_tensor_release(tensor);
  return (hetra_dlpack_versioned *)managed;
}

static void a_round_trip_shares_the_memory(hetra_device device) {
  twin data = new_twin(device, HETRA_F32, layouts[3]);
  hetra_dlpack_versioned *managed = export_view(&data.device, NULL);
  const hetra_dlpack_tensor *described = &managed->dl_tensor;
  expect(described->device_type == backend_of(device).dlpack_type, "the export has device type %d",
         described->device_type);
  hetra_tensor *imported;
  must(hetra_tensor_from_dlpack((struct DLManagedTensorVersioned *)managed, &imported));
  hetra_view view = *hetra_tensor_view(imported);
  expect(hetra_device_equal(view.device, device), "it came back on %s",
         hetra_device_label(view.device).text);
  twin input = new_twin(device, HETRA_F32, layouts[0]);
  must(hetra_copy(&input.device, &view, work_stream(device)));
  must(hetra_copy(&input.host, &data.host, host_stream()));
  expect_same(&data);
}

static void count_deletion(struct DLManagedTensorVersioned *managed) {
  atomic_fetch_add((atomic_int *)((hetra_dlpack_versioned *)managed)->manager_ctx, 1);
}

// The description is that of an export, but with a deleter that Hetra does not know for its own.
static void an_import_is_deleted_after_its_last_use(hetra_device device) {
  if (device.type == HETRA_DEVICE_CPU) device.index = 0;  // DLPack has one CPU
  hetra_stream *stream = new_stream(device);
  recorded_event(0, stream);
  twin data = new_twin(device, HETRA_F32, layouts[1]);
  hetra_dlpack_versioned foreign = *export_view(&data.device, NULL);
  atomic_int deletions = 0;
  foreign.manager_ctx = &deletions;
  foreign.deleter = count_deletion;
  hetra_tensor *imported;
  must(hetra_tensor_from_dlpack((struct DLManagedTensorVersioned *)&foreign, &imported));
  hetra_device found = hetra_tensor_view(imported)->device;
  if (found.type != device.type && found.type != HETRA_DEVICE_CPU) {
    skip("the %s back end has the same DLPack type", backend_of(found).name);
  }
  expect(hetra_device_equal(found, device), "it was taken for %s's",
         hetra_device_label(found).text);
  gate *shut = queue_gate(stream);
  must(hetra_view_record_stream(hetra_tensor_view(imported), stream));
  must(hetra_fill(3, hetra_tensor_view(imported), work_stream(device)));
  hetra_tensor_release(imported);
  must(hetra_fill(3, &data.host, host_stream()));
  expect_same(&data);
  expect(deletions == 0, "it was deleted while a stream could still use it");
  open_gate(shut);
  must(hetra_device_synchronize(device));
  expect(deletions == 1, "it was deleted %d times", deletions);
}

static void an_export_keeps_the_memory_until_it_is_deleted(hetra_device device) {
  hetra_tensor *tensor;
  must(hetra_tensor_create(device, HETRA_F32, 1, &(int64_t){1024}, &tensor));
  hetra_dlpack_versioned *managed = export_view(hetra_tensor_view(tensor), NULL);
  hetra_tensor_release(tensor);
  expect_statistic(device, "allocated_bytes.all.current", 4096);
  managed->deleter((struct DLManagedTensorVersioned *)managed);
  expect_statistic(device, "allocated_bytes.all.current", 0);
}

static void the_consumer_comes_after_the_producer(hetra_device device) {
  twin data = new_twin(device, HETRA_F32, layouts[0]);
  hetra_stream *producer = new_stream(device);
  recorded_event(0, producer);
  queue_pause(producer);
  must(hetra_fill(3, &data.device, producer));
  export_view(&data.device, work_stream(device));
  must(hetra_fill(3, &data.host, host_stream()));
  expect_same(&data);
}

const check dlpack_checks[] = {
    CHECK(a_round_trip_shares_the_memory),
    CHECK(an_import_is_deleted_after_its_last_use),
    CHECK(an_export_keeps_the_memory_until_it_is_deleted),
    CHECK(the_consumer_comes_after_the_producer),
    {0},
};
