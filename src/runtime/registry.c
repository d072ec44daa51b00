#include "runtime/registry.h"

#include <stdio.h>

#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/heap.h"
#include "base/util/sized.h"
#include "runtime/inheritance.h"
#include "runtime/module.h"
#include "runtime/table.h"

_Atomic(hetra_driver *) hetra_drivers[HETRA_MAX_DEVICE_TYPES];

static void register_builtin(void) {
  static hetra_driver cpu = {.device_count = -1};
  cpu.table = *hetra_builtin_backend();
  atomic_store_explicit(&hetra_drivers[HETRA_DEVICE_CPU], &cpu, memory_order_release);
}

hetra_driver *hetra_driver_find(hetra_device_type type) {
  static hetra_once once = HETRA_ONCE_INIT;
  hetra_run_once(&once, register_builtin);
  if (type < 0 || type >= HETRA_MAX_DEVICE_TYPES) return NULL;
  return hetra_driver_of((hetra_device){type, 0});
}

// Slots fill in order, so two back ends with one name meet at the same slot.
static hetra_status claim_slot(hetra_driver *driver, hetra_device_type *type) {
  for (hetra_device_type slot = 0; slot < HETRA_MAX_DEVICE_TYPES; slot++) {
    hetra_driver *holder = hetra_driver_find(slot);
    bool claimed = !holder && atomic_compare_exchange_strong(&hetra_drivers[slot], &holder, driver);
    if (claimed || (driver->origin && holder->origin == driver->origin)) {
      *type = slot;
      return HETRA_OK;
    }
    if (strcmp(holder->table.name, driver->table.name) == 0) {
      return HETRA_FAIL(HETRA_ERROR_BUSY, "a back end named %s is registered already",
                        driver->table.name);
    }
  }
  return HETRA_FAIL(HETRA_ERROR_BUSY, "no slot for the %s back end: at most %d can be registered",
                    driver->table.name, HETRA_MAX_DEVICE_TYPES);
}

static hetra_status enrol(const hetra_backend *backend, bool is_static, hetra_device_type *type) {
  hetra_driver *driver = HETRA_NEW(hetra_driver);
  if (!driver) return HETRA_ERROR_OUT_OF_MEMORY;
  atomic_init(&driver->device_count, -1);
  driver->origin = is_static ? backend : NULL;
  hetra_device_type slot = -1;
  hetra_status status = hetra_table_read(backend, &driver->table, &driver->has_host_streams);
  if (status == HETRA_OK) status = claim_slot(driver, &slot);
  if (hetra_driver_find(slot) != driver) hetra_heap_free(driver);
  if (status == HETRA_OK && type) *type = slot;
  return status;
}

hetra_status hetra_backend_register(const hetra_backend *backend, hetra_device_type *type) {
  HETRA_REQUIRE(backend);
  return enrol(backend, false, type);
}

hetra_status hetra_driver_register_once(const hetra_backend *backend, hetra_device_type *type) {
  HETRA_REQUIRE(backend);
  return enrol(backend, true, type);
}

int32_t hetra_backend_count(void) {
  hetra_ignore(hetra_modules_discover());
  int32_t count = 0;
  while (hetra_driver_find(count)) count++;
  return count;
}

static hetra_device_type registered_as(const char *name, size_t length) {
  hetra_driver *driver;
  for (hetra_device_type type = 0; (driver = hetra_driver_find(type)); type++) {
    if (strncmp(driver->table.name, name, length) == 0 && !driver->table.name[length]) return type;
  }
  return -1;
}

// -1 if there is none, even among the modules.
static hetra_device_type type_named(const char *name, size_t length, hetra_status *search) {
  *search = registered_as(name, length) >= 0 ? HETRA_OK : hetra_modules_discover();
  return registered_as(name, length);
}

static hetra_status find_type(const char *name, size_t length, hetra_device_type *type) {
  hetra_status search;
  hetra_device_type found = type_named(name, length, &search);
  if (found >= 0) {
    *type = found;
    return HETRA_OK;
  }
  HETRA_TRY(search);
  char wanted[128] = "", rest[HETRA_MESSAGE_SIZE] = "";
  hetra_append(wanted, sizeof wanted, "%.*s", (int)length, name);
  for (hetra_device_type i = 0; i < hetra_backend_count(); i++) {
    hetra_append(rest, sizeof rest, "%s%s", i ? ", " : "", hetra_driver_find(i)->table.name);
  }
  hetra_modules_explain(wanted, rest, sizeof rest);
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no back end named \"%s\"; present: %s", wanted,
                    rest);
}

bool hetra_backend_is_present(const char *name) {
  return name && type_named(name, strlen(name), &(hetra_status){0}) >= 0;
}

hetra_status hetra_backend_find(const char *name, hetra_device_type *type) {
  HETRA_REQUIRE(name);
  HETRA_REQUIRE(type);
  return find_type(name, strlen(name), type);
}

static hetra_status no_such_type(hetra_device_type type) {
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "no back end has device type %d", type);
}

hetra_status hetra_backend_get_info(hetra_device_type type, hetra_backend_info *info) {
  hetra_driver *driver = hetra_driver_find(type);
  if (!driver) return no_such_type(type);
  const hetra_backend *table = &driver->table;
  hetra_backend_info ours = {.name = table->name,
                             .version = table->version,
                             .communication_library = table->communication_library,
                             .dlpack_type = table->dlpack_type,
                             .synchronous = table->flags & HETRA_BACKEND_SYNCHRONOUS,
                             .supports_set_device = table->flags & HETRA_BACKEND_SET_DEVICE,
                             .host_accessible = table->flags & HETRA_BACKEND_HOST_ACCESSIBLE};
  return HETRA_SIZED_WRITE(hetra_backend_info, host_accessible, &ours, info);
}

bool hetra_backend_has_kernel(hetra_device_type type, hetra_kernel_kind kind) {
  hetra_driver *driver = hetra_driver_find(type);
  return driver && (unsigned)kind < 64 && (driver->table.kernels >> kind & 1);
}

int32_t hetra_device_count(hetra_device_type type) {
  hetra_driver *driver = hetra_driver_find(type);
  if (!driver) return 0;
  if (atomic_load(&driver->device_count) < 0) {
    hetra_drivers_prepare_for_fork();
    hetra_lock_acquire(&driver->lock);
    if (atomic_load(&driver->device_count) < 0) {
      int64_t count = hetra_max(0, hetra_min(driver->table.device_count(), HETRA_MAX_DEVICES));
      atomic_store(&driver->device_count, (int32_t)count);
    }
    hetra_lock_release(&driver->lock);
  }
  return atomic_load(&driver->device_count);
}

hetra_status hetra_device_check_slowly(hetra_device device) {
  hetra_driver *driver = hetra_driver_find(device.type);
  if (!driver) return no_such_type(device.type);
  int32_t count = hetra_device_count(device.type);
  if (device.index >= 0 && device.index < count) return HETRA_OK;
  bool explains = count == 0 && driver->table.absence;
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no device %s; the %s back end has %d%s%s",
                    hetra_device_label(device).text, driver->table.name, count,
                    explains ? ": " : "", explains ? driver->table.absence() : "");
}

hetra_status hetra_device_parse(const char *text, hetra_device *device) {
  HETRA_REQUIRE(text);
  HETRA_REQUIRE(device);
  size_t length = strcspn(text, ":");
  const char *rest = text + length;
  int64_t index = 0;
  if (*rest++ && (!hetra_scan_integer(&rest, &index) || *rest || index > INT32_MAX)) {
    return HETRA_INVALID("\"%s\" is not a device; write one as \"cpu\" or \"cpu:0\"", text);
  }
  hetra_device parsed = {.index = (int32_t)index};
  HETRA_TRY(find_type(text, length, &parsed.type));
  HETRA_TRY(hetra_device_check(parsed));
  *device = parsed;
  return HETRA_OK;
}

hetra_label hetra_device_label(hetra_device device) {
  hetra_driver *driver = hetra_driver_find(device.type);
  hetra_label label;
  snprintf(label.text, sizeof label.text, "%s:%d", driver ? driver->table.name : "unknown",
           device.index);
  return label;
}
