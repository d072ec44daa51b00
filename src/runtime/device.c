#include "runtime/device.h"

#include "base/util/sized.h"

hetra_status hetra_device_get_properties(hetra_device device, hetra_device_properties *properties) {
  HETRA_TRY(hetra_device_check(device));
  hetra_device_properties ours = {.struct_size = sizeof ours};
  HETRA_TRY(hetra_driver_of(device)->table.device_properties(device.index, &ours));
  ours.name[sizeof ours.name - 1] = '\0';
  return HETRA_SIZED_WRITE(hetra_device_properties, is_gpu, &ours, properties);
}

hetra_status hetra_device_utilization(hetra_device device, int32_t *percent) {
  HETRA_REQUIRE(percent);
  HETRA_TRY(hetra_device_check(device));
  const hetra_backend *table = &hetra_driver_of(device)->table;
  if (!table->device_utilization) return HETRA_UNSUPPORTED(table, "measuring utilisation");
  if (hetra_device_is_started(device)) return table->device_utilization(device.index, percent);
  *percent = 0;
  return HETRA_OK;
}

const char *hetra_backend_absence(hetra_device_type type) {
  const hetra_driver *driver = hetra_driver_find(type);
  if (!driver || hetra_device_count(type) > 0) return NULL;
  return driver->table.absence ? driver->table.absence() : "it does not say why";
}

hetra_status hetra_device_native(hetra_device device, void **native) {
  HETRA_REQUIRE(native);
  HETRA_TRY(hetra_device_check(device));
  const hetra_backend *table = &hetra_driver_of(device)->table;
  if (!table->device_native) return HETRA_UNSUPPORTED(table, "native device handles");
  *native = table->device_native(device.index);
  return HETRA_OK;
}

hetra_status hetra_device_adopt_context(hetra_device device, void *context) {
  HETRA_REQUIRE(context);
  HETRA_TRY(hetra_device_check(device));
  hetra_driver *driver = hetra_driver_of(device);
  if (!driver->table.device_adopt) return HETRA_UNSUPPORTED(&driver->table, "adopting a context");
  hetra_lock_acquire(&driver->lock);  // which starting a device holds
  bool started = hetra_device_is_started(device);
  hetra_status status = started ? HETRA_OK : driver->table.device_adopt(device.index, context);
  hetra_lock_release(&driver->lock);
  if (!started) return status;
  return HETRA_FAIL(HETRA_ERROR_INVALID_STATE,
                    "%s has started; give it a context before its first stream or memory",
                    hetra_device_label(device).text);
}

bool hetra_device_is_started(hetra_device device) {
  return hetra_device_is_known(device) &&
         atomic_load(&hetra_driver_of(device)->default_streams[device.index]);
}

hetra_status hetra_device_synchronize(hetra_device device) {
  HETRA_TRY(hetra_device_check(device));
  if (!hetra_device_is_started(device)) return HETRA_OK;
  return hetra_driver_of(device)->table.device_synchronize(hetra_stream_slot_device(device));
}

static hetra_status select_row_kernel(hetra_row_kernel *kernel, const char **isa) {
  HETRA_TRY(hetra_device_check(hetra_cpu(0)));
  return hetra_driver_of(hetra_cpu(0))->table.row_kernel(kernel, isa);
}

hetra_status hetra_host_row_kernel(hetra_row_kernel *kernel) {
  const char *isa;
  return select_row_kernel(kernel, &isa);
}

hetra_status hetra_cpu_isa(const char **name) {
  HETRA_REQUIRE(name);
  hetra_row_kernel kernel;
  return select_row_kernel(&kernel, name);
}
