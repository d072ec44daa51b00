// Finding allocators, each made on first use and never torn down, and their settings.
#include "base/os/error.h"
#include "base/os/fork.h"
#include "base/os/heap.h"
#include "base/os/pages.h"
#include "memory/allocator.h"

static _Atomic(hetra_allocator *) allocators[HETRA_MAX_DEVICE_TYPES][HETRA_PINNED_INDEX + 1];
static hetra_lock creation_lock;

hetra_allocator *hetra_allocator_find(hetra_device_type type, int32_t index) {
  // Acquire pairs with the store that fills the slot.
  return atomic_load_explicit(&allocators[type][index], memory_order_acquire);
}

static void for_each_allocator(void (*function)(hetra_allocator *)) {
  for (hetra_device_type type = 0; type < HETRA_MAX_DEVICE_TYPES; type++) {
    for (int32_t index = 0; index <= HETRA_PINNED_INDEX; index++) {
      hetra_allocator *allocator = hetra_allocator_find(type, index);
      if (allocator) function(allocator);
    }
  }
}

static void freeze(hetra_allocator *allocator) { hetra_lock_acquire(&allocator->lock); }
static void thaw(hetra_allocator *allocator) { hetra_lock_release(&allocator->lock); }

// The threads that were in the middle of calling the driver are not in the child.
static void thaw_in_child(hetra_allocator *allocator) {
  allocator->promised = allocator->leaving = 0;
  thaw(allocator);
}

static void before_fork(void) { for_each_allocator(freeze); }
static void in_parent(void) { for_each_allocator(thaw); }
static void in_child(void) { for_each_allocator(thaw_in_child); }

static HETRA_COLD hetra_allocator *create(hetra_device device, int32_t index) {
  static hetra_fork_hook hook = {HETRA_FORK_MEMORY, &creation_lock, before_fork, in_parent,
                                 in_child};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&creation_lock);
  hetra_allocator *allocator = hetra_allocator_find(device.type, index);
  if (!allocator && (allocator = HETRA_NEW(hetra_allocator))) {
    allocator->table = &hetra_driver_of(device)->table;
    allocator->pinned = index == HETRA_PINNED_INDEX;
    allocator->device = allocator->pinned ? hetra_cpu(0) : device;
    allocator->host_accessible = hetra_device_is_host_accessible(allocator->device);
    allocator->poisons = allocator->host_accessible && hetra_pages_can_poison();
    allocator->limit = HETRA_NO_MEMORY_LIMIT;
    allocator->max_split_size = INT64_MAX;
    // Made-up addresses differ between devices, and stay exact as JavaScript's numbers.
    allocator->next_address = (uint64_t)(device.index + 1) << 46;
    atomic_store(&allocators[device.type][index], allocator);
  }
  hetra_lock_release(&creation_lock);
  return allocator;
}

static hetra_status find_or_create(hetra_device device, int32_t index,
                                   hetra_allocator **allocator) {
  hetra_allocator *found = hetra_allocator_find(device.type, index);
  if (HETRA_UNLIKELY(!found)) found = create(device, index);
  if (!found) return HETRA_ERROR_OUT_OF_MEMORY;
  *allocator = found;
  return HETRA_OK;
}

hetra_status hetra_device_allocator(hetra_device device, hetra_allocator **allocator) {
  HETRA_REQUIRE(allocator);
  HETRA_TRY(hetra_device_check(device));
  return find_or_create(device, device.index, allocator);
}

hetra_status hetra_pinned_allocator(hetra_device device, hetra_allocator **allocator) {
  HETRA_REQUIRE(allocator);
  hetra_stream *started;
  HETRA_TRY(hetra_default_stream(device, &started));
  return find_or_create(device, HETRA_PINNED_INDEX, allocator);
}

hetra_allocator_label hetra_allocator_name(const hetra_allocator *allocator) {
  hetra_allocator_label label = {""};
  if (allocator->pinned) {
    hetra_append(label.text, sizeof label.text, "pinned memory of %s", allocator->table->name);
  } else {
    hetra_append(label.text, sizeof label.text, "%s", hetra_device_label(allocator->device).text);
  }
  return label;
}

static hetra_status total_memory(hetra_device device, int64_t *bytes) {
  hetra_device_properties properties = {.struct_size = sizeof properties};
  HETRA_TRY(hetra_device_get_properties(device, &properties));
  *bytes = properties.total_memory;
  if (*bytes > 0) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED, "%s does not say how much memory it has",
                    hetra_device_label(device).text);
}

hetra_status hetra_device_free_memory(hetra_device device, int64_t *bytes) {
  HETRA_REQUIRE(bytes);
  HETRA_TRY(hetra_device_check(device));
  const hetra_backend *table = &hetra_driver_of(device)->table;
  if (table->device_free_memory) {
    hetra_stream *started;
    HETRA_TRY(hetra_default_stream(device, &started));
    return table->device_free_memory(device.index, bytes);
  }
  int64_t left;
  HETRA_TRY(total_memory(device, &left));
  hetra_allocator *allocator = hetra_allocator_find(device.type, device.index);
  if (allocator) {
    hetra_lock_acquire(&allocator->lock);
    left -= hetra_tally_current(&allocator->tallies.reserved_bytes);
    hetra_lock_release(&allocator->lock);
  }
  *bytes = hetra_max(left, 0);
  return HETRA_OK;
}

hetra_status hetra_memory_set_limit(hetra_allocator *allocator, int64_t bytes) {
  HETRA_REQUIRE(allocator);
  if (bytes < 0) return HETRA_INVALID("a memory limit of %" PRId64 " bytes is negative", bytes);
  hetra_lock_acquire(&allocator->lock);
  allocator->limit = bytes;
  hetra_lock_release(&allocator->lock);
  return HETRA_OK;
}

hetra_status hetra_memory_set_fraction(hetra_allocator *allocator, double fraction) {
  HETRA_REQUIRE(allocator);
  if (!(fraction >= 0 && fraction <= 1)) {
    return HETRA_INVALID("the memory fraction is %g; it must be from 0 to 1", fraction);
  }
  if (fraction == 1) return hetra_memory_set_limit(allocator, HETRA_NO_MEMORY_LIMIT);
  int64_t total;
  HETRA_TRY(total_memory(allocator->device, &total));
  return hetra_memory_set_limit(allocator, (int64_t)(fraction * (double)total));
}

hetra_status hetra_memory_get_fraction(hetra_allocator *allocator, double *fraction) {
  HETRA_REQUIRE(allocator);
  HETRA_REQUIRE(fraction);
  hetra_lock_acquire(&allocator->lock);
  int64_t limit = allocator->limit, total = limit;
  hetra_lock_release(&allocator->lock);
  if (limit != HETRA_NO_MEMORY_LIMIT) HETRA_TRY(total_memory(allocator->device, &total));
  *fraction = limit < total ? (double)limit / (double)total : 1;
  return HETRA_OK;
}

hetra_status hetra_memory_set_max_split_size(hetra_allocator *allocator, int64_t bytes) {
  HETRA_REQUIRE(allocator);
  if (bytes != -1 && bytes <= HETRA_SHARED_SEGMENT) {
    return HETRA_INVALID("max_split_size is %" PRId64 " bytes; it must be over 20 MiB, or -1",
                         bytes);
  }
  hetra_lock_acquire(&allocator->lock);
  allocator->max_split_size = bytes == -1 ? INT64_MAX : bytes;
  hetra_lock_release(&allocator->lock);
  return HETRA_OK;
}
