#include "hetra/autocast.h"

#include "authoring/cast_cache.h"
#include "authoring/temporary.h"
#include "tensor/view.h"

static HETRA_THREAD_LOCAL struct {
  hetra_autocast_state state;
  int32_t depth;
} autocast = {.state = {.dtype = HETRA_F16, .cache_enabled = true}};

hetra_autocast_state hetra_autocast_current(void) { return autocast.state; }

hetra_status hetra_autocast_guard_enter(hetra_autocast_guard *guard, hetra_autocast_state state) {
  HETRA_REQUIRE(guard);
  if (!state.enabled) state.dtype = autocast.state.dtype;
  if (state.dtype != HETRA_F16 && state.dtype != HETRA_BF16) {
    return HETRA_INVALID("autocast's dtype is %s; it must be f16 or bf16",
                         hetra_dtype_name(state.dtype));
  }
  if (!guard->entered) {
    *guard = (hetra_autocast_guard){autocast.state, true};
    autocast.depth++;
  }
  autocast.state = state;
  return HETRA_OK;
}

void hetra_autocast_guard_leave(hetra_autocast_guard *guard) {
  if (!guard || !guard->entered) return;
  guard->entered = false;
  autocast.state = guard->saved;
  if (--autocast.depth == 0) hetra_cast_cache_clear();
}

void hetra_autocast_clear_cache(void) { hetra_cast_cache_clear(); }

// 0 for a dtype that is left alone. Each holds every value of those of lesser width.
static int32_t width_of(hetra_dtype dtype) {
  switch (dtype) {
    case HETRA_E4M3:
    case HETRA_E5M2: return 1;
    case HETRA_F16:
    case HETRA_BF16: return 2;
    case HETRA_F32: return 4;
    default: return 0;
  }
}

static hetra_dtype wider(hetra_dtype a, hetra_dtype b) {
  if (a == b || width_of(a) > width_of(b)) return a;
  if (width_of(a) < width_of(b)) return b;
  return width_of(a) == 1 ? HETRA_F16 : HETRA_F32;
}

static bool is_eligible(const hetra_view *view) { return view && width_of(view->dtype); }

static hetra_dtype target_of(hetra_cast_policy policy, int32_t count,
                             const hetra_view **const *inputs) {
  if (policy == HETRA_CAST_LOWER) return autocast.state.dtype;
  if (policy == HETRA_CAST_F32) return HETRA_F32;
  hetra_dtype widest = 0;
  for (int32_t i = 0; i < count; i++) {
    if (is_eligible(*inputs[i])) widest = wider(widest, (*inputs[i])->dtype);
  }
  return widest;
}

static hetra_status check_call(const hetra_casts *casts, hetra_cast_policy policy, int32_t count,
                               const hetra_view **const *inputs) {
  if (policy < HETRA_CAST_LOWER || policy > HETRA_CAST_WIDEST) {
    return HETRA_INVALID("%d is not a cast policy", policy);
  }
  if (count < 0 || count > HETRA_MAX_ARGUMENTS) {
    return HETRA_INVALID("there are %d inputs; there may be 0 to %d", count, HETRA_MAX_ARGUMENTS);
  }
  for (int32_t i = 0; i < count; i++) {
    if (!inputs || !inputs[i]) return HETRA_INVALID("the address of input %d is NULL", i);
  }
  for (int32_t i = 0; i < HETRA_MAX_ARGUMENTS; i++) {
    if (casts->tensors[i]) return HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "casts is already in use");
  }
  return HETRA_OK;
}

static hetra_status cast_input(int32_t index, const hetra_view *view, hetra_dtype dtype,
                               hetra_stream *stream, hetra_tensor **cast) {
  hetra_extent extent;
  hetra_status status = hetra_view_check("the view", view, &extent);
  if (status == HETRA_OK) {
    status = autocast.state.cache_enabled ? hetra_cast_cache_get(view, dtype, stream, cast)
                                          : hetra_temporary_create(view, dtype, stream, cast);
  }
  if (status == HETRA_OK && stream) {
    status = hetra_view_record_stream(hetra_tensor_view(*cast), stream);
  }
  if (status == HETRA_OK) return HETRA_OK;
  return HETRA_FAIL(status, "cannot cast input %d to %s: %s", index, hetra_dtype_name(dtype),
                    hetra_error_message());
}

// The current stream of the first input that is off the host, so that host inputs keep its order.
static hetra_status find_stream(int32_t count, const hetra_view **const *inputs,
                                hetra_stream **stream) {
  for (int32_t i = 0; i < count && !*stream; i++) {
    const hetra_view *view = *inputs[i];
    if (view && view->device.type != HETRA_DEVICE_CPU) {
      HETRA_TRY(hetra_current_stream(view->device, stream));
    }
  }
  return HETRA_OK;
}

hetra_status hetra_autocast_inputs(hetra_casts *casts, hetra_cast_policy policy, int32_t count,
                                   const hetra_view **const *inputs, hetra_stream *stream) {
  HETRA_REQUIRE(casts);
  HETRA_TRY(check_call(casts, policy, count, inputs));
  if (!autocast.state.enabled) return HETRA_OK;
  HETRA_TRY(find_stream(count, inputs, &stream));
  hetra_dtype dtype = target_of(policy, count, inputs);
  for (int32_t i = 0; i < count; i++) {
    if (!is_eligible(*inputs[i]) || (*inputs[i])->dtype == dtype) continue;
    hetra_status status = cast_input(i, *inputs[i], dtype, stream, &casts->tensors[i]);
    if (status == HETRA_OK) continue;
    hetra_casts_release(casts);
    return status;
  }
  for (int32_t i = 0; i < count; i++) {
    if (casts->tensors[i]) *inputs[i] = hetra_tensor_view(casts->tensors[i]);
  }
  return HETRA_OK;
}

void hetra_casts_release(hetra_casts *casts) {
  for (int32_t i = 0; casts && i < HETRA_MAX_ARGUMENTS; i++) {
    hetra_tensor_release(casts->tensors[i]);
    casts->tensors[i] = NULL;
  }
}
