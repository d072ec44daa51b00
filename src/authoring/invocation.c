#include "authoring/invocation.h"

#include "base/os/error.h"
#include "base/os/heap.h"
#include "base/util/sized.h"
#include "tensor/view.h"

static hetra_status check_list(const char *name, const void *list, int32_t count) {
  if (count < 0 || count > HETRA_MAX_ARGUMENTS) {
    return HETRA_INVALID("there are %d %s; there may be 0 to %d", count, name, HETRA_MAX_ARGUMENTS);
  }
  if (count == 0 || list) return HETRA_OK;
  return HETRA_INVALID("there are %d %s, but their list is NULL", count, name);
}

hetra_status hetra_invocation_read(const hetra_invocation *theirs, hetra_tensor **outputs,
                                   hetra_invocation *ours) {
  HETRA_TRY(HETRA_SIZED_READ(hetra_invocation, options_size, theirs, ours));
  if (!ours->function) return HETRA_INVALID("the invocation's function is NULL");
  if (!ours->options != !ours->options_size) {
    return HETRA_INVALID("options is %sNULL but options_size is %zu", ours->options ? "not " : "",
                         ours->options_size);
  }
  HETRA_TRY(check_list("inputs", ours->inputs, ours->input_count));
  HETRA_TRY(check_list("outputs", outputs, ours->output_count));
  for (int32_t i = 0; i < ours->input_count; i++) {
    hetra_extent extent;
    const hetra_view *view = ours->inputs[i];
    hetra_status status = view ? hetra_view_check("the view", view, &extent) : HETRA_OK;
    if (status != HETRA_OK) return HETRA_FAIL(status, "input %d: %s", i, hetra_error_message());
  }
  return HETRA_OK;
}

typedef struct attempt {
  const hetra_invocation *invocation;
  hetra_tensor *outputs[HETRA_MAX_ARGUMENTS];
} attempt;

static hetra_status call(void *argument) {
  attempt *made = argument;
  const hetra_invocation *invocation = made->invocation;
  return invocation->function(invocation->inputs, invocation->options, made->outputs);
}

hetra_status hetra_invocation_run(const hetra_invocation *invocation, hetra_tensor **outputs) {
  attempt made = {.invocation = invocation};
  hetra_status status = hetra_call_user_directly(call, &made);
  for (int32_t i = 0; i < HETRA_MAX_ARGUMENTS; i++) {
    if (status == HETRA_OK && i < invocation->output_count) {
      outputs[i] = made.outputs[i];
    } else {
      hetra_tensor_release(made.outputs[i]);
    }
  }
  return status;
}

hetra_status hetra_kept_call_init(hetra_kept_call *kept, const hetra_invocation *invocation) {
  if (invocation->options) {
    kept->options = hetra_heap_allocate(invocation->options_size, alignof(max_align_t));
    if (!kept->options) return HETRA_ERROR_OUT_OF_MEMORY;
    memcpy(kept->options, invocation->options, invocation->options_size);
  }
  for (int32_t i = 0; i < invocation->input_count; i++) {
    if (!invocation->inputs[i]) continue;
    HETRA_TRY(hetra_tensor_from_view(invocation->inputs[i], &kept->tensors[i]));
    kept->views[i] = hetra_tensor_view(kept->tensors[i]);
  }
  kept->invocation = *invocation;
  kept->invocation.inputs = kept->views;
  kept->invocation.options = kept->options;
  kept->device = hetra_current_device();
  kept->autocast = hetra_autocast_current();
  return HETRA_OK;
}

void hetra_kept_call_drop(hetra_kept_call *kept) {
  for (int32_t i = 0; i < HETRA_MAX_ARGUMENTS; i++) hetra_tensor_release(kept->tensors[i]);
  hetra_heap_free(kept->options);
}

static bool casts_alike(hetra_autocast_state a, hetra_autocast_state b) {
  return a.enabled == b.enabled && (!a.enabled || a.dtype == b.dtype);
}

bool hetra_kept_call_matches(const hetra_kept_call *kept, const hetra_invocation *invocation) {
  const hetra_invocation *old = &kept->invocation;
  bool same = old->function == invocation->function &&
              old->input_count == invocation->input_count &&
              old->output_count == invocation->output_count &&
              old->options_size == invocation->options_size &&
              (!old->options || !memcmp(old->options, invocation->options, old->options_size));
  for (int32_t i = 0; same && i < old->input_count; i++) {
    const hetra_view *a = old->inputs[i], *b = invocation->inputs[i];
    same = a && b ? hetra_view_is_identical(a, b) : a == b;
  }
  return same && hetra_device_equal(kept->device, hetra_current_device()) &&
         casts_alike(kept->autocast, hetra_autocast_current());
}
