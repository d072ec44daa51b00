#include "hetra/input_guard.h"

#include "authoring/temporary.h"
#include "tensor/operands.h"

#define KNOWN_FLAGS ((uint32_t)(HETRA_ARGUMENT_DENSE | HETRA_ARGUMENT_OUTPUT))

static bool is_output(const hetra_argument *argument) {
  return argument->flags & HETRA_ARGUMENT_OUTPUT;
}

static hetra_status add(hetra_operands *operands, const hetra_argument *argument) {
  return hetra_operands_add(operands, argument->name, *argument->view,
                            is_output(argument) ? HETRA_WRITE : HETRA_READ);
}

// Checks one argument by itself, and for overlap with each of those before it.
static hetra_status check_argument(const hetra_argument *arguments, int32_t index, bool *dense) {
  const hetra_argument *argument = &arguments[index];
  if (!argument->name || !argument->view) {
    return HETRA_INVALID("argument %d needs a name and the address of a view's pointer", index);
  }
  if (argument->flags & ~KNOWN_FLAGS) {
    return HETRA_INVALID("%s has unknown bits in its flags, 0x%x", argument->name, argument->flags);
  }
  if (!*argument->view) return HETRA_OK;
  hetra_operands pair;
  pair.count = 0;
  HETRA_TRY(add(&pair, argument));
  *dense = pair.list[0].extent.dense;
  for (const hetra_argument *other = arguments; other < argument; other++) {
    if (!*other->view || (!is_output(other) && !is_output(argument))) continue;
    // A view passed twice can point at only one of its two copies, and the other might be the one
    // copied back.
    if (other->view == argument->view) {
      return HETRA_INVALID("%s and %s have the address of one pointer; list it once, as an output",
                           argument->name, other->name);
    }
    if (!hetra_device_equal((*other->view)->device, (*argument->view)->device)) continue;
    pair.count = 1;
    HETRA_TRY(add(&pair, other));
  }
  return HETRA_OK;
}

static bool is_on_host(const hetra_argument *argument) {
  return (*argument->view)->device.type == HETRA_DEVICE_CPU;
}

static hetra_status choose_stream(int32_t count, const hetra_argument *arguments,
                                  hetra_stream **stream) {
  const hetra_argument *leader = NULL, *end = arguments + count;
  for (const hetra_argument *argument = arguments; argument < end; argument++) {
    if (!*argument->view) continue;
    if (!leader || (is_on_host(leader) && !is_on_host(argument))) leader = argument;
  }
  if (!leader) return hetra_stream_resolve(stream);
  hetra_device device = (*leader->view)->device;
  for (const hetra_argument *argument = arguments; argument < end; argument++) {
    const hetra_view *view = *argument->view;
    if (!view || hetra_device_equal(view->device, device)) continue;
    if (is_on_host(argument) && !is_on_host(leader)) continue;
    return HETRA_INVALID("%s is on %s but %s is on %s", argument->name,
                         hetra_device_label(view->device).text, leader->name,
                         hetra_device_label(device).text);
  }
  return hetra_stream_resolve_on(device, stream);
}

static hetra_status prepare(hetra_input_guard *guard, int32_t index, const hetra_argument *argument,
                            bool dense) {
  const hetra_view *view = *argument->view;
  if (!view) return HETRA_OK;
  if (is_output(argument)) guard->outputs[index] = view;
  if (!dense && (argument->flags & HETRA_ARGUMENT_DENSE)) {
    HETRA_TRY(hetra_temporary_create(view, view->dtype, guard->stream, &guard->copies[index]));
    view = hetra_tensor_view(guard->copies[index]);
  }
  return hetra_view_record_stream(view, guard->stream);
}

hetra_status hetra_input_guard_enter(hetra_input_guard *guard, int32_t count,
                                     const hetra_argument *arguments, hetra_stream *stream) {
  HETRA_REQUIRE(guard);
  HETRA_REQUIRE(arguments);
  if (guard->stream) return HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "the guard is already entered");
  if (count < 0 || count > HETRA_MAX_ARGUMENTS) {
    return HETRA_INVALID("there are %d arguments; there may be 0 to %d", count,
                         HETRA_MAX_ARGUMENTS);
  }
  bool dense[HETRA_MAX_ARGUMENTS] = {false};
  for (int32_t i = 0; i < count; i++) HETRA_TRY(check_argument(arguments, i, &dense[i]));
  HETRA_TRY(choose_stream(count, arguments, &stream));
  HETRA_TRY(hetra_stream_guard_enter(&guard->current, stream));
  guard->stream = stream;
  for (int32_t i = 0; i < count; i++) {
    hetra_status status = prepare(guard, i, &arguments[i], dense[i]);
    if (status == HETRA_OK) continue;
    hetra_input_guard_leave(guard);
    return status;
  }
  for (int32_t i = 0; i < count; i++) {
    if (guard->copies[i]) *arguments[i].view = hetra_tensor_view(guard->copies[i]);
    // Now as well as on commit, since an operation that gives up may have written already.
    hetra_view_bump_version(guard->outputs[i]);
  }
  return HETRA_OK;
}

hetra_status hetra_input_guard_commit(hetra_input_guard *guard) {
  HETRA_REQUIRE(guard);
  if (!guard->stream) return HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "the guard is not entered");
  hetra_status status = HETRA_OK;
  for (int32_t i = 0; i < HETRA_MAX_ARGUMENTS; i++) {
    const hetra_view *output = guard->outputs[i], *copy = hetra_tensor_view(guard->copies[i]);
    hetra_view_bump_version(output);
    if (status == HETRA_OK && output && copy) {
      status = hetra_temporary_copy(copy, output, guard->stream);
    }
  }
  hetra_input_guard_leave(guard);
  return status;
}

void hetra_input_guard_leave(hetra_input_guard *guard) {
  if (!guard || !guard->stream) return;
  for (int32_t i = 0; i < HETRA_MAX_ARGUMENTS; i++) hetra_tensor_release(guard->copies[i]);
  hetra_stream_guard_leave(&guard->current);
  *guard = (hetra_input_guard){0};
}
