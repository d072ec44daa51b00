// Entering and leaving a guard, beside one call through a function pointer.
#include "rounds.h"

static void nothing(void) {}

static void call_indirectly(void *context, int64_t count) {
  (void)context;
  void (*volatile function)(void) = nothing;
  for (int64_t i = 0; i < count; i++) function();
}

static void guard_device(void *context, int64_t count) {
  hetra_device device = *(hetra_device *)context;
  for (int64_t i = 0; i < count; i++) {
    HETRA_SCOPED_DEVICE_GUARD(guard);
    check(hetra_device_guard_enter(&guard, device));
  }
}

static void guard_stream(void *stream, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    HETRA_SCOPED_STREAM_GUARD(guard);
    check(hetra_stream_guard_enter(&guard, stream));
  }
}

int main(void) {
  // Two devices, so that each guard really changes the current one.
  setenv("HETRA_CPU_DEVICES", "2", 1);
  hetra_device device = hetra_cpu(1);
  hetra_stream *stream;
  check(hetra_stream_create(device, 0, &stream));
  arm peer = {call_indirectly, NULL};
  compare("device guard", "indirect call", (arm){guard_device, &device}, peer, 0.2);
  compare("stream guard", "indirect call", (arm){guard_stream, stream}, peer, 0.2);
  hetra_stream_release(stream);
  return 0;
}
