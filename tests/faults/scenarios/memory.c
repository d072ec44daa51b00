// Scenarios of the allocator, tensors and DLPack.
#include "faults/sweep.h"
#include "support/tensors.h"

#define MIB (INT64_C(1) << 20)

#define OWNED_ALLOCATION(name) hetra_allocation name __attribute__((cleanup(hetra_free))) = {0}

static int64_t statistic(hetra_allocator *allocator, const char *key) {
  int64_t value = -1;
  assert_ok(hetra_memory_statistic(allocator, key, &value));
  return value;
}

SCENARIO(the_allocator) {
  hetra_allocator *allocator, *pinned;
  STEP(hetra_device_allocator(hetra_cpu(0), &allocator));
  STEP(hetra_pinned_allocator(hetra_cpu(0), &pinned));
  assert_int_equal(statistic(allocator, "allocation.all.current"), 0);
  OWNED_ALLOCATION(small);
  OWNED_ALLOCATION(neighbour);
  OWNED_ALLOCATION(large);
  OWNED_ALLOCATION(staging);
  OWNED(hetra_peak_scope, scope);
  HELD_STREAM(stream, closed);
  STEP(hetra_peak_scope_begin(allocator, &scope));
  STEP(hetra_allocate(allocator, 512, NULL, &small));
  STEP(hetra_allocate(allocator, 512, NULL, &neighbour));
  STEP(hetra_allocate(allocator, 12 * MIB, stream, &large));
  STEP(hetra_allocate(pinned, 512, stream, &staging));
  STEP(hetra_allocation_record_stream(&small, stream));
  assert_int_equal(statistic(allocator, "allocated_bytes.all.current"), 12 * MIB + 1024);
  hetra_free(&small);
  assert_int_equal(statistic(allocator, "active.all.current"), 3);
  open_gate(closed);
  STEP(hetra_memory_empty_cache(allocator));
  assert_int_equal(statistic(allocator, "active.all.current"), 2);
  return HETRA_OK;
}

SCENARIO(reports_on_memory) {
  hetra_allocator *allocator;
  STEP(hetra_device_allocator(hetra_cpu(0), &allocator));
  STEP(hetra_memory_record_history(allocator, 100));
  for (int i = 0; i < 40; i++) {
    OWNED_ALLOCATION(memory);
    STEP(hetra_allocate(allocator, 1, NULL, &memory));
  }
  OWNED(report, summary);
  OWNED(report, snapshot);
  OWNED(report, pinned);
  STEP(hetra_memory_summary(allocator, &summary));
  STEP(hetra_memory_snapshot(HETRA_DEVICE_CPU, &snapshot));
  STEP(hetra_pinned_snapshot(HETRA_DEVICE_CPU, &pinned));
  assert_contains(summary, "cpu:0", "Fragmentation");
  assert_contains(snapshot, "segments", "free_completed");
  assert_contains(pinned, "segments");
  return HETRA_OK;
}

// Each tensor that was made calls its deleter once, and one that was not never does.
typedef struct external_memory {
  float memory[4];
  atomic_int made, deleted;
} external_memory;

static void await_deletions(external_memory *self) { await_count(&self->deleted, self->made); }

SCENARIO(tensors) {
  external_memory external __attribute__((cleanup(await_deletions))) = {0};
  OWNED(hetra_tensor, plain);
  OWNED(hetra_tensor, pinned);
  OWNED(hetra_tensor, alias);
  OWNED(hetra_stream, fresh);
  OWNED(hetra_tensor, wrapped);
  HELD_STREAM(stream, closed);
  STEP(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){4}, &plain));
  STEP(hetra_tensor_create_pinned(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){4}, &pinned));
  STEP(hetra_tensor_from_view(hetra_tensor_view(plain), &alias));
  STEP(hetra_tensor_wrap(FLOATS(external.memory), 0, count_deletion, &external.deleted, &wrapped));
  external.made++;
  // Its worker starts only as the tensor is released.
  STEP(hetra_stream_create(hetra_cpu(0), 0, &fresh));
  STEP(hetra_view_record_stream(hetra_tensor_view(wrapped), fresh));
  STEP(hetra_fill(7, hetra_tensor_view(alias), stream));
  STEP(hetra_copy(hetra_tensor_view(plain), hetra_tensor_view(wrapped), stream));
  bool idle;
  STEP(hetra_view_query(hetra_tensor_view(wrapped), &idle));
  assert_true(!idle && external.deleted == 0);
  open_gate(closed);
  STEP(hetra_view_synchronize(hetra_tensor_view(wrapped)));
  assert_floats(external.memory, 7, 7, 7, 7);
  return HETRA_OK;
}

typedef struct DLManagedTensorVersioned versioned;
typedef struct DLManagedTensor legacy;

static void drop_versioned(versioned **managed) {
  if (*managed) ((hetra_dlpack_versioned *)*managed)->deleter(*managed);
}

static void drop_legacy(legacy **managed) {
  if (*managed) ((hetra_dlpack_legacy *)*managed)->deleter(*managed);
}

// An import that fails leaves the descriptor with the caller, who deletes it.
SCENARIO(dlpack) {
  OWNED(hetra_stream, stream);
  OWNED(hetra_tensor, original);
  OWNED(hetra_tensor, second);
  OWNED(hetra_tensor, third);
  OWNED(versioned, modern);
  OWNED(legacy, old);
  STEP(hetra_stream_create(hetra_cpu(0), 0, &stream));
  STEP(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){2}, &original));
  STEP(hetra_fill(3, hetra_tensor_view(original), stream));
  STEP(hetra_tensor_to_dlpack(original, NULL, &modern));
  STEP(hetra_tensor_from_dlpack(modern, &second));
  modern = NULL;
  STEP(hetra_tensor_to_legacy_dlpack(second, stream, &old));
  STEP(hetra_tensor_from_legacy_dlpack(old, &third));
  old = NULL;
  assert_floats(hetra_view_address(hetra_tensor_view(third)), 3, 3);
  return HETRA_OK;
}
