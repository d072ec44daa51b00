// The thread's current device and streams, and the guards that change them for a scope.
#include "base/os/heap.h"
#include "hetra/guard.h"
#include "runtime/stream.h"

// A device packs into one word, laid out as it arrives in a register, so that a guard saves it with
// one move. The flags take bits of the type that no device has.
#define DEVICE_IS_SET (UINT64_C(1) << 8)
#define GUARD_IS_ENTERED (UINT64_C(1) << 9)

// A stream's slot is NULL for the default stream. With this bit it owns a reference; without, a
// guard holds the stream, which keeps atomics off the guard's path.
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

// How many devices of each type have been found fit to be current. It only saves asking again.
static _Atomic uint32_t settable[HETRA_MAX_DEVICE_TYPES];

static uint64_t pack(hetra_device device) {
  return (uint64_t)(uint32_t)device.index << 32 | (uint32_t)device.type | DEVICE_IS_SET;
}

hetra_device hetra_current_device(void) {
  uint64_t packed = current.device ? current.device : atomic_load(&default_device);
  return (hetra_device){(uint8_t)packed, (int32_t)(packed >> 32)};
}

HETRA_INLINE bool is_known_settable(hetra_device device) {
  return (uint32_t)device.type < HETRA_MAX_DEVICE_TYPES &&
         (uint32_t)device.index < atomic_load(&settable[(uint32_t)device.type]);
}

static hetra_status check_settable(hetra_device device) {
  if (HETRA_LIKELY(is_known_settable(device))) return HETRA_OK;
  HETRA_TRY(hetra_device_check(device));
  const hetra_backend *table = &hetra_driver_of(device)->table;
  bool any = table->flags & HETRA_BACKEND_SET_DEVICE;
  atomic_store(&settable[device.type], any ? (uint32_t)hetra_device_count(device.type) : 1);
  if (any || device.index == 0) return HETRA_OK;
  return HETRA_UNSUPPORTED(table, "setting a device other than its first");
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
  if (!slots) return;
  current.streams = NULL;
  for (int type = 0; type < HETRA_MAX_DEVICE_TYPES; type++) {
    for (int index = 0; index < HETRA_MAX_DEVICES; index++) replace(&slots->of[type][index], 0);
  }
  hetra_heap_free(slots);
}

static HETRA_COLD hetra_status allocate_slots(void) {
  HETRA_TRY(hetra_thread_on_exit(&current.on_exit, free_slots));
  current.streams = HETRA_NEW(stream_slots);
  return current.streams ? HETRA_OK : HETRA_ERROR_OUT_OF_MEMORY;
}

HETRA_INLINE hetra_status find_slot(hetra_device device, uintptr_t **slot) {
  if (HETRA_UNLIKELY(!current.streams)) HETRA_TRY(allocate_slots());
  *slot = &current.streams->of[device.type][device.index];
  return HETRA_OK;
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
  uintptr_t *slot;
  HETRA_TRY(find_slot(stream->device, &slot));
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
  if (HETRA_LIKELY(guard->saved)) current.device = guard->saved & ~GUARD_IS_ENTERED;
  guard->saved = 0;
}

HETRA_INLINE void leave_stream(hetra_stream_guard *guard) {
  uintptr_t *slot = guard->slot;
  guard->slot = NULL;
  if (HETRA_LIKELY(slot)) replace(slot, guard->saved);
}

// The usual case of each entry is a leaf function with no frame, and the rest is set aside.
static HETRA_COLD hetra_status enter_device_slowly(hetra_device_guard *guard, hetra_device device) {
  if (!guard) return HETRA_INVALID("hetra_device_guard_enter: guard is NULL");
  HETRA_TRY(check_settable(device));
  enter_device(guard, device);
  return HETRA_OK;
}

hetra_status hetra_device_guard_enter(hetra_device_guard *guard, hetra_device device) {
  if (HETRA_UNLIKELY(!guard || guard->saved || !is_known_settable(device))) {
    return enter_device_slowly(guard, device);
  }
  enter_device(guard, device);
  return HETRA_OK;
}

void hetra_device_guard_leave(hetra_device_guard *guard) {
  if (HETRA_LIKELY(guard)) leave_device(guard);
}

HETRA_INLINE void enter_stream(hetra_stream_guard *guard, hetra_stream *stream, uintptr_t *slot) {
  enter_device(&guard->device, stream->device);
  guard->slot = slot;
  guard->saved = *slot;
  *slot = (uintptr_t)stream;
}

static HETRA_COLD hetra_status enter_stream_slowly(hetra_stream_guard *guard,
                                                   hetra_stream *stream) {
  if (!guard) return HETRA_INVALID("hetra_stream_guard_enter: guard is NULL");
  if (!stream) return HETRA_OK;
  HETRA_TRY(check_settable(stream->device));
  uintptr_t *slot;
  HETRA_TRY(find_slot(stream->device, &slot));
  leave_stream(guard);
  enter_stream(guard, stream, slot);
  return HETRA_OK;
}

hetra_status hetra_stream_guard_enter(hetra_stream_guard *guard, hetra_stream *stream) {
  stream_slots *slots = current.streams;
  if (HETRA_UNLIKELY(!guard || !stream || guard->device.saved || !slots ||
                     !(stream->table->flags & HETRA_BACKEND_SET_DEVICE))) {
    return enter_stream_slowly(guard, stream);
  }
  enter_stream(guard, stream, &slots->of[stream->device.type][stream->device.index]);
  return HETRA_OK;
}

void hetra_stream_guard_leave(hetra_stream_guard *guard) {
  if (HETRA_UNLIKELY(!guard)) return;
  leave_device(&guard->device);
  leave_stream(guard);
}
