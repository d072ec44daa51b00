#include "hetra/checkpoint.h"

#include "authoring/invocation.h"
#include "base/os/heap.h"
#include "hetra/guard.h"

// The user's generators, and the default ones of the inputs' devices, the current device and the
// host.
#define MAX_GENERATORS (2 * HETRA_MAX_ARGUMENTS + 2)

struct hetra_checkpoint {
  hetra_references references;
  hetra_kept_call call;
  uint64_t versions[HETRA_MAX_ARGUMENTS];  // of its inputs
  int32_t generator_count;
  hetra_generator *generators[MAX_GENERATORS];
  hetra_random_state states[MAX_GENERATORS];
};

static void keep_generator(hetra_checkpoint *checkpoint, hetra_generator *generator) {
  for (int32_t i = 0; i < checkpoint->generator_count; i++) {
    if (checkpoint->generators[i] == generator) return;
  }
  checkpoint->generators[checkpoint->generator_count++] = hetra_generator_retain(generator);
}

static hetra_status keep_default_generator(hetra_checkpoint *checkpoint, hetra_device device) {
  hetra_generator *generator;
  HETRA_TRY(hetra_default_generator(device, &generator));
  keep_generator(checkpoint, generator);
  return HETRA_OK;
}

static hetra_status get_states(const hetra_checkpoint *checkpoint, hetra_random_state *states) {
  for (int32_t i = 0; i < checkpoint->generator_count; i++) {
    HETRA_TRY(hetra_generator_get_state(checkpoint->generators[i], &states[i]));
  }
  return HETRA_OK;
}

// Cannot fail: the generators exist, and the states came from them.
static void set_states(const hetra_checkpoint *checkpoint, const hetra_random_state *states) {
  for (int32_t i = 0; i < checkpoint->generator_count; i++) {
    hetra_ignore(hetra_generator_set_state(checkpoint->generators[i], &states[i]));
  }
}

static hetra_status keep(hetra_checkpoint *checkpoint, const hetra_invocation *invocation,
                         int32_t generator_count, hetra_generator *const *generators) {
  HETRA_TRY(hetra_kept_call_init(&checkpoint->call, invocation));
  for (int32_t i = 0; i < generator_count; i++) {
    // NULL means a default generator, and those are kept below.
    if (generators[i]) keep_generator(checkpoint, generators[i]);
  }
  HETRA_TRY(keep_default_generator(checkpoint, hetra_cpu(0)));
  HETRA_TRY(keep_default_generator(checkpoint, checkpoint->call.device));
  for (int32_t i = 0; i < invocation->input_count; i++) {
    const hetra_view *input = invocation->inputs[i];
    checkpoint->versions[i] = hetra_view_version(input);
    if (input) HETRA_TRY(keep_default_generator(checkpoint, input->device));
  }
  return get_states(checkpoint, checkpoint->states);
}

hetra_status hetra_checkpoint_create(const hetra_invocation *invocation, int32_t generator_count,
                                     hetra_generator *const *generators, hetra_tensor **outputs,
                                     hetra_checkpoint **checkpoint) {
  HETRA_REQUIRE(checkpoint);
  if (generator_count < 0 || generator_count > HETRA_MAX_ARGUMENTS) {
    return HETRA_INVALID("there are %d generators; there may be 0 to %d", generator_count,
                         HETRA_MAX_ARGUMENTS);
  }
  if (generator_count > 0) HETRA_REQUIRE(generators);
  hetra_invocation ours;
  HETRA_TRY(hetra_invocation_read(invocation, outputs, &ours));
  for (int32_t i = 0; i < ours.input_count; i++) {
    if (!ours.inputs[i] || ours.inputs[i]->storage) continue;
    return HETRA_INVALID(
        "input %d is the caller's own memory, which a checkpoint cannot keep; wrap it in a tensor",
        i);
  }
  hetra_checkpoint *created = HETRA_NEW(hetra_checkpoint);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  created->references = 1;
  hetra_status status = keep(created, &ours, generator_count, generators);
  if (status == HETRA_OK) status = hetra_invocation_run(&created->call.invocation, outputs);
  if (status == HETRA_OK) {
    *checkpoint = created;
  } else {
    hetra_checkpoint_release(created);
  }
  return status;
}

hetra_status hetra_checkpoint_recompute(const hetra_checkpoint *checkpoint,
                                        hetra_tensor **outputs) {
  HETRA_REQUIRE(checkpoint);
  const hetra_kept_call *call = &checkpoint->call;
  if (call->invocation.output_count > 0) HETRA_REQUIRE(outputs);
  for (int32_t i = 0; i < call->invocation.input_count; i++) {
    uint64_t version = hetra_view_version(call->views[i]);
    if (version == checkpoint->versions[i]) continue;
    return HETRA_FAIL(HETRA_ERROR_INVALID_STATE,
                      "input %d has been written since the checkpoint: its version was %" PRIu64
                      " and is %" PRIu64,
                      i, checkpoint->versions[i], version);
  }
  HETRA_SCOPED_DEVICE_GUARD(device);
  HETRA_TRY(hetra_device_guard_enter(&device, call->device));
  HETRA_SCOPED_AUTOCAST_GUARD(autocast);
  HETRA_TRY(hetra_autocast_guard_enter(&autocast, call->autocast));
  hetra_random_state present[MAX_GENERATORS];
  HETRA_TRY(get_states(checkpoint, present));
  set_states(checkpoint, checkpoint->states);
  hetra_status status = hetra_invocation_run(&call->invocation, outputs);
  set_states(checkpoint, present);
  return status;
}

hetra_checkpoint *hetra_checkpoint_retain(hetra_checkpoint *checkpoint) {
  if (checkpoint) hetra_reference_add(&checkpoint->references);
  return checkpoint;
}

void hetra_checkpoint_release(hetra_checkpoint *checkpoint) {
  if (!checkpoint || !hetra_reference_drop(&checkpoint->references)) return;
  for (int32_t i = 0; i < checkpoint->generator_count; i++) {
    hetra_generator_release(checkpoint->generators[i]);
  }
  hetra_kept_call_drop(&checkpoint->call);
  hetra_heap_free(checkpoint);
}
