#include "runtime/registry.h"

#include <stdio.h>

#include "base/config.h"
#include "base/error.h"
#include "base/heap.h"
#include "base/sized.h"

#define MAX_NAME_LENGTH 31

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

static const char *missing_slot(const hetra_backend *table) {
#define NEEDS(slot) \
  if (!table->slot) return #slot
  NEEDS(version);
  NEEDS(communication_library);
  NEEDS(device_count);
  NEEDS(device_properties);
  NEEDS(device_start);
  NEEDS(device_synchronize);
  NEEDS(allocate);
  NEEDS(free);
  NEEDS(stream_submit);
  NEEDS(stream_query);
  NEEDS(stream_synchronize);
  if (table->stream_create) NEEDS(stream_destroy);
  if (!table->event_create) return NULL;
  NEEDS(event_destroy);
  NEEDS(event_record);
  NEEDS(event_query);
  NEEDS(event_synchronize);
  NEEDS(stream_wait_event);
#undef NEEDS
  return NULL;
}

static hetra_status read_table(const hetra_backend *backend, hetra_backend *table) {
  if (backend->abi != HETRA_BACKEND_ABI) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                      "the back end is too %s: it has table ABI %u and this library has %u",
                      backend->abi < HETRA_BACKEND_ABI ? "old" : "new", backend->abi,
                      HETRA_BACKEND_ABI);
  }
  HETRA_TRY(hetra_sized_read("hetra_backend", backend,
                             HETRA_SIZE_THROUGH(hetra_backend, row_kernel), table, sizeof *table));
  const char *name = table->name ? table->name : "";
  size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_");
  if (length == 0 || length > MAX_NAME_LENGTH || name[length]) {
    return HETRA_INVALID("a back end's name is 1 to %d of a-z, 0-9 and _, not \"%s\"",
                         MAX_NAME_LENGTH, name);
  }
  const char *slot = missing_slot(table);
  return slot ? HETRA_INVALID("the %s back end's table lacks %s", name, slot) : HETRA_OK;
}

// Slots fill in order, so two back ends with one name meet at the same slot.
static hetra_status claim_slot(hetra_driver *driver, hetra_device_type *type) {
  for (hetra_device_type slot = 0; slot < HETRA_MAX_DEVICE_TYPES; slot++) {
    hetra_driver *holder = hetra_driver_find(slot);
    if (!holder && atomic_compare_exchange_strong(&hetra_drivers[slot], &holder, driver)) {
      if (type) *type = slot;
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

hetra_status hetra_backend_register(const hetra_backend *backend, hetra_device_type *type) {
  HETRA_REQUIRE(backend);
  hetra_driver *driver = HETRA_NEW(hetra_driver);
  if (!driver) return HETRA_ERROR_OUT_OF_MEMORY;
  atomic_init(&driver->device_count, -1);
  hetra_status status = read_table(backend, &driver->table);
  if (status == HETRA_OK) status = claim_slot(driver, type);
  if (status != HETRA_OK) hetra_heap_free(driver);
  return status;
}

int32_t hetra_backend_count(void) {
  int32_t count = 0;
  while (hetra_driver_find(count)) count++;
  return count;
}

// -1 if there is none.
static hetra_device_type type_named(const char *name, size_t length) {
  hetra_driver *driver;
  for (hetra_device_type type = 0; (driver = hetra_driver_find(type)); type++) {
    if (strncmp(driver->table.name, name, length) == 0 && !driver->table.name[length]) return type;
  }
  return -1;
}

static hetra_status find_type(const char *name, size_t length, hetra_device_type *type) {
  hetra_device_type found = type_named(name, length);
  if (found >= 0) {
    *type = found;
    return HETRA_OK;
  }
  char names[HETRA_MAX_DEVICE_TYPES * (MAX_NAME_LENGTH + 3)] = "";
  for (hetra_device_type i = 0; i < hetra_backend_count(); i++) {
    hetra_append(names, sizeof names, "%s%s", i ? ", " : "", hetra_driver_find(i)->table.name);
  }
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no back end named \"%.*s\"; present: %s",
                    (int)length, name, names);
}

bool hetra_backend_is_present(const char *name) {
  return name && type_named(name, strlen(name)) >= 0;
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
  return hetra_sized_write("hetra_backend_info", &ours, sizeof ours,
                           HETRA_SIZE_THROUGH(hetra_backend_info, host_accessible), info);
}

int32_t hetra_device_count(hetra_device_type type) {
  hetra_driver *driver = hetra_driver_find(type);
  if (!driver) return 0;
  if (atomic_load(&driver->device_count) < 0) {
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
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no device %s; the %s back end has %d",
                    hetra_device_label(device).text, driver->table.name, count);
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
