// The thread's current device and streams, and the guards that change them for a scope.
#include "base/heap.h"
#include "hetra/guard.h"
#include "runtime/stream.h"

// A device packs into one word, so that a guard saves it with one move.
#define DEVICE_IS_SET (UINT64_C(1) << 63)
#define GUARD_IS_ENTERED (UINT64_C(1) << 62)

// A stream's slot is NULL for the default stream. With this bit it owns a reference; without, a
// guard has lent the stream, which keeps atomics off the guard's path.
#define SLOT_OWNS ((uintptr_t)1)

typedef struct stream_slots {
  uintptr_t of[HETRA_MAX_DEVICE_TYPES][HETRA_MAX_DEVICES];
} stream_slots;

static HETRA_THREAD_LOCAL struct {
  uint64_t device;        // 0: the process's default
  stream_slots *streams;  // NULL until one is set
  hetra_thread_exit on_exit;
} current;

static _Atomic uint64_t default_device;

static uint64_t pack(hetra_device device) {
  return DEVICE_IS_SET | (uint64_t)device.type << 32 | (uint32_t)device.index;
}

hetra_device hetra_current_device(void) {
  uint64_t packed = current.device ? current.device : atomic_load(&default_device);
  return (hetra_device){(uint8_t)(packed >> 32), (int32_t)packed};
}

static HETRA_COLD hetra_status check_settable_slowly(hetra_device device) {
  HETRA_TRY(hetra_device_check(device));
  const hetra_backend *table = &hetra_driver_of(device)->table;
  if (device.index == 0 || (table->flags & HETRA_BACKEND_SET_DEVICE)) return HETRA_OK;
  return HETRA_UNSUPPORTED(table, "setting a device other than its first");
}

HETRA_INLINE hetra_status check_settable(hetra_device device) {
  bool settable = hetra_device_is_known(device) &&
                  (hetra_driver_of(device)->table.flags & HETRA_BACKEND_SET_DEVICE);
  return HETRA_LIKELY(settable) ? HETRA_OK : check_settable_slowly(device);
}

void hetra_set_device_unchecked(hetra_device device) { current.device = pack(device); }

hetra_status hetra_set_device(hetra_device device) {
  HETRA_TRY(check_settable(device));
  current.device = pack(device);
  return HETRA_OK;
}

hetra_status hetra_exchange_device(hetra_device device, hetra_device *previous) {
  HETRA_REQUIRE(previous);
  hetra_device before = hetra_current_device();
  HETRA_TRY(hetra_set_device(device));
  *previous = before;
  return HETRA_OK;
}

hetra_status hetra_set_default_device(hetra_device device) {
  HETRA_TRY(check_settable(device));
  atomic_store(&default_device, pack(device));
  return HETRA_OK;
}

static hetra_stream *stream_in(uintptr_t slot) {
  return (hetra_stream *)(slot & ~SLOT_OWNS);  // NOLINT(performance-no-int-to-ptr)
}

static void replace(uintptr_t *slot, uintptr_t value) {
  uintptr_t old = *slot;
  *slot = value;
  if (HETRA_UNLIKELY(old & SLOT_OWNS)) hetra_stream_release(stream_in(old));
}

static void free_slots(void) {
  stream_slots *slots = current.streams;
  current.streams = NULL;
  for (int type = 0; type < HETRA_MAX_DEVICE_TYPES; type++) {
    for (int index = 0; index < HETRA_MAX_DEVICES; index++) replace(&slots->of[type][index], 0);
  }
  hetra_heap_free(slots);
}

static HETRA_COLD bool allocate_slots(void) {
  current.streams = HETRA_NEW(stream_slots);
  if (current.streams) hetra_thread_on_exit(&current.on_exit, free_slots);
  return current.streams;
}

// NULL if out of memory.
HETRA_INLINE uintptr_t *slot_of(hetra_device device) {
  if (HETRA_UNLIKELY(!current.streams) && !allocate_slots()) return NULL;
  return &current.streams->of[device.type][device.index];
}

hetra_status hetra_current_stream(hetra_device device, hetra_stream **stream) {
  HETRA_REQUIRE(stream);
  HETRA_TRY(hetra_device_check(device));
  uintptr_t slot = current.streams ? current.streams->of[device.type][device.index] : 0;
  if (!slot) return hetra_default_stream(device, stream);
  *stream = stream_in(slot);
  return HETRA_OK;
}

hetra_status hetra_set_stream(hetra_stream *stream) {
  HETRA_REQUIRE(stream);
  uintptr_t *slot = slot_of(stream->device);
  if (!slot) return HETRA_ERROR_OUT_OF_MEMORY;
  replace(slot, (uintptr_t)hetra_stream_retain(stream) | SLOT_OWNS);
  return HETRA_OK;
}

hetra_status hetra_exchange_stream(hetra_stream *stream, hetra_stream **previous) {
  HETRA_REQUIRE(stream);
  HETRA_REQUIRE(previous);
  hetra_stream *before;
  HETRA_TRY(hetra_current_stream(stream->device, &before));
  hetra_stream_retain(before);
  hetra_status status = hetra_set_stream(stream);
  if (status == HETRA_OK) {
    *previous = before;
  } else {
    hetra_stream_release(before);
  }
  return status;
}

HETRA_INLINE void enter_device(hetra_device_guard *guard, hetra_device device) {
  if (!guard->saved) guard->saved = current.device | GUARD_IS_ENTERED;
  current.device = pack(device);
}

HETRA_INLINE void leave_device(hetra_device_guard *guard) {
  if (guard->saved) current.device = guard->saved & ~GUARD_IS_ENTERED;
  guard->saved = 0;
}

HETRA_INLINE void leave_stream(hetra_stream_guard *guard) {
  uintptr_t *slot = guard->slot;
  guard->slot = NULL;
  if (slot) replace(slot, guard->saved);
}

hetra_status hetra_device_guard_enter(hetra_device_guard *guard, hetra_device device) {
  HETRA_REQUIRE(guard);
  HETRA_TRY(check_settable(device));
  enter_device(guard, device);
  return HETRA_OK;
}

void hetra_device_guard_leave(hetra_device_guard *guard) {
  if (guard) leave_device(guard);
}

hetra_status hetra_stream_guard_enter(hetra_stream_guard *guard, hetra_stream *stream) {
  HETRA_REQUIRE(guard);
  if (!stream) return HETRA_OK;
  if (HETRA_UNLIKELY(!(stream->table->flags & HETRA_BACKEND_SET_DEVICE))) {
    HETRA_TRY(check_settable_slowly(stream->device));
  }
  uintptr_t *slot = slot_of(stream->device);
  if (!slot) return HETRA_ERROR_OUT_OF_MEMORY;
  leave_stream(guard);
  guard->slot = slot;
  guard->saved = *slot;
  *slot = (uintptr_t)stream;
  enter_device(&guard->device, stream->device);
  return HETRA_OK;
}

void hetra_stream_guard_leave(hetra_stream_guard *guard) {
  if (!guard) return;
  leave_device(&guard->device);
  leave_stream(guard);
}
