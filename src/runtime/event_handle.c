// The bytes by which an interprocess event travels.
#include "base/os/process.h"
#include "runtime/event.h"

#define MAGIC "hetra-e1"

typedef struct handle_fields {
  char magic[8];
  uint64_t checksum;  // of the rest
  char backend[48];
  uint8_t native[HETRA_BACKEND_EVENT_HANDLE];
} handle_fields;

static_assert(sizeof(handle_fields) == sizeof(hetra_event_handle), "a handle is its fields");

static uint64_t checksum_of(handle_fields fields) {
  fields.checksum = 0;
  return hetra_hash(HETRA_HASH_START, &fields, sizeof fields);
}

static hetra_status bind_if_unrecorded(hetra_event *event) {
  if (event->table) return HETRA_OK;
  hetra_stream *started;
  HETRA_TRY(hetra_default_stream(hetra_current_device(), &started));
  hetra_object_lock_acquire(&event->lock);
  hetra_status status = event->table ? HETRA_OK : hetra_event_bind(event, started->device);
  hetra_object_lock_release(&event->lock);
  return status;
}

hetra_status hetra_event_export(hetra_event *event, hetra_event_handle *handle) {
  HETRA_REQUIRE(event);
  HETRA_REQUIRE(handle);
  if (!(event->flags & HETRA_EVENT_INTERPROCESS)) {
    return HETRA_INVALID("the event was created without HETRA_EVENT_INTERPROCESS");
  }
  HETRA_TRY(bind_if_unrecorded(event));
  handle_fields fields = {MAGIC};
  memcpy(fields.backend, event->table->name, strlen(event->table->name));
  HETRA_TRY(event->table->event_export(event->native, fields.native));
  fields.checksum = checksum_of(fields);
  memcpy(handle->bytes, &fields, sizeof fields);
  return HETRA_OK;
}

hetra_status hetra_event_import(hetra_device device, const hetra_event_handle *handle,
                                hetra_event **event) {
  HETRA_REQUIRE(handle);
  HETRA_REQUIRE(event);
  handle_fields fields;
  memcpy(&fields, handle->bytes, sizeof fields);
  if (memcmp(fields.magic, MAGIC, sizeof fields.magic) != 0 ||
      fields.checksum != checksum_of(fields)) {
    return HETRA_INVALID("the handle did not come from hetra_event_export, or has been damaged");
  }
  HETRA_TRY(hetra_device_check(device));
  const hetra_backend *table = &hetra_driver_of(device)->table;
  if (strncmp(fields.backend, table->name, sizeof fields.backend) != 0) {
    return HETRA_INVALID("the handle is of the %.*s back end and cannot be opened on %s",
                         (int)sizeof fields.backend, fields.backend,
                         hetra_device_label(device).text);
  }
  if (!table->event_import) return HETRA_UNSUPPORTED(table, "interprocess events");
  hetra_stream *started;
  HETRA_TRY(hetra_default_stream(device, &started));
  hetra_event *opened;
  HETRA_TRY(hetra_event_create(HETRA_EVENT_INTERPROCESS, &opened));
  hetra_status status = table->event_import(device.index, fields.native, &opened->native);
  if (status != HETRA_OK) {
    hetra_event_release(opened);
    return status;
  }
  opened->device = device;
  opened->table = table;
  *event = opened;
  return HETRA_OK;
}
