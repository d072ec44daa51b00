#include "runtime/device.h"

#include "base/sized.h"

hetra_status hetra_device_get_properties(hetra_device device, hetra_device_properties *properties) {
  HETRA_TRY(hetra_device_check(device));
  hetra_device_properties ours = {.struct_size = sizeof ours};
  HETRA_TRY(hetra_driver_of(device)->table.device_properties(device.index, &ours));
  ours.name[sizeof ours.name - 1] = '\0';
  return hetra_sized_write("hetra_device_properties", &ours, sizeof ours,
                           HETRA_SIZE_THROUGH(hetra_device_properties, core_count), properties);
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

bool hetra_device_is_started(hetra_device device) {
  return hetra_device_is_known(device) &&
         atomic_load(&hetra_driver_of(device)->default_streams[device.index]);
}

hetra_status hetra_device_synchronize(hetra_device device) {
  HETRA_TRY(hetra_device_check(device));
  if (!hetra_device_is_started(device)) return HETRA_OK;
  return hetra_driver_of(device)->table.device_synchronize(device.index);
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
