// A module that wraps the one at $SOUND_MODULE, and breaks it in the way that $FAULT names.
#include <dlfcn.h>
#include <hetra/backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const hetra_backend *sound, *host;
static hetra_backend faulty;

static bool is(const char *fault) {
  const char *chosen = getenv("FAULT");
  return chosen && strcmp(chosen, fault) == 0;
}

static int32_t device_count(void) {
  while (is("counting_hangs")) pause();
  if (is("chatter")) puts("pass  a line from the driver");
  return is("no_devices") ? 0 : sound->device_count();
}

static hetra_status device_properties(int32_t device, hetra_device_properties *properties) {
  if (is("first_device_is_lost") && device == 0) {
    return hetra_fail(HETRA_ERROR_SYSTEM, "it fell off the bus");
  }
  return sound->device_properties(device, properties);
}

// The number by which the host streams know one of the devices.
static int32_t number_of(int32_t device) {
  hetra_device_type type = 0;
  if (hetra_backend_find("faulty", &type) != HETRA_OK) abort();
  return type * HETRA_MAX_DEVICES + device;
}

static hetra_status stream_create(int32_t device, int32_t priority, void **stream) {
  return host->stream_create(number_of(device), priority, stream);
}

static hetra_status device_start(int32_t device, void **stream) {
  return stream_create(device, 0, stream);
}

static hetra_status device_synchronize(int32_t device) {
  return is("device_does_not_wait") ? HETRA_OK : host->device_synchronize(number_of(device));
}

static hetra_status allocate(int32_t device, int64_t size, void **buffer) {
  static void *first;
  if (is("exits")) _exit(0);
  hetra_status status = sound->allocate(device, size, buffer);
  if (is("one_buffer_twice") && status == HETRA_OK && size == 2 << 20) {
    if (!first) first = *buffer;
    *buffer = first;
  }
  return is("wrong_out_of_memory") && status != HETRA_OK ? HETRA_ERROR_SYSTEM : status;
}

static hetra_status copy(void *stream, hetra_copy_kind kind, void *to, int64_t to_offset,
                         void *from, int64_t from_offset, int64_t size) {
  bool in = kind == HETRA_COPY_HOST_TO_DEVICE, out = kind == HETRA_COPY_DEVICE_TO_HOST;
  if (is("wrong_offset_in") && in && to_offset % 512) to_offset--;
  if (is("wrong_offset_out") && out && from_offset % 512) from_offset--;
  if (is("wrong_offset_within") && !in && !out && from_offset % 512) from_offset--;
  if (is("short_copy") && !in && !out && size > 1 << 20) size--;
  if (is("host_reads_a_handle") && out) memcpy((char *)to + to_offset, from, 1);
  if (!is("copy_out_of_turn")) {
    return sound->copy(stream, kind, to, to_offset, from, from_offset, size);
  }
  HETRA_TRY(stream_create(0, 0, &stream));
  HETRA_TRY(sound->copy(stream, kind, to, to_offset, from, from_offset, size));
  return host->stream_synchronize(stream);
}

static hetra_status stream_submit(void *stream, hetra_task task, void *argument, size_t size) {
  if (is("no_finish")) task.finish = NULL;
  if (!is("inline_streams")) return host->stream_submit(stream, task, argument, size);
  hetra_status status = task.run(argument);
  if (task.finish) task.finish(argument, status);
  return status;
}

static hetra_status stream_synchronize(void *stream) {
  while (is("hangs")) pause();
  hetra_status status = host->stream_synchronize(stream);
  return is("failure_is_forgotten") && host->stream_reset(stream) != HETRA_OK ? HETRA_OK : status;
}

static hetra_status event_query(void *event, bool *done) {
  hetra_status status = host->event_query(event, done);
  *done |= is("events_are_always_done");
  return status;
}

typedef struct late_wait {
  void *event;
} late_wait;

static hetra_status wait_late(void *argument) {
  return host->event_synchronize(((late_wait *)argument)->event);
}

static hetra_status stream_wait_event(void *stream, void *event) {
  if (is("missing_wait")) return HETRA_OK;
  if (!is("wait_binds_late")) return host->stream_wait_event(stream, event);
  late_wait wait = {event};
  return host->stream_submit(stream, (hetra_task){.run = wait_late}, &wait, sizeof wait);
}

static hetra_status event_elapsed(void *start, void *end, double *milliseconds) {
  HETRA_TRY(host->event_elapsed(start, end, milliseconds));
  if (is("microseconds")) *milliseconds *= 1000;
  return HETRA_OK;
}

// It claims every kernel under "idle_kernels", and does nothing for those that it lacks.
static hetra_status kernel_launch(void *stream, const hetra_kernel *kernel) {
  if (!(sound->kernels >> kernel->kind & 1)) return HETRA_OK;
  hetra_kernel changed = *kernel;
  hetra_view output = *kernel->generate.output;
  if (is("fill_ignores_strides") && output.rank && output.strides[output.rank - 1] > 1) {
    output.strides[output.rank - 1] = 1;
  }
  changed.generate.output = &output;
  return sound->kernel_launch(stream, &changed);
}

static void leave_out_optional_slots(void) {
  faulty.flags &= ~(uint32_t)HETRA_BACKEND_SET_DEVICE;
  faulty.dlpack_type = 0;
  faulty.device_free_memory = NULL;
  faulty.stream_create = NULL;
  faulty.stream_destroy = faulty.event_destroy = NULL;
  faulty.stream_reset = faulty.event_synchronize = NULL;
  faulty.event_create = NULL;
  faulty.event_record = faulty.stream_wait_event = NULL;
  faulty.event_query = NULL;
  faulty.event_elapsed = NULL;
  faulty.kernels = 0;
  faulty.kernel_launch = NULL;
}

__attribute__((constructor)) static void wrap(void) {
  const char *library;
  hetra_backend_entry entry;
  *(void **)&entry = dlsym(dlopen(getenv("SOUND_MODULE"), RTLD_NOW), "hetra_backend_module");
  sound = entry(&library);
  host = hetra_host_streams();
  faulty = *sound;
  faulty.device_start = device_start;
  faulty.stream_create = stream_create;
  faulty.stream_destroy = host->stream_destroy;
  faulty.stream_query = host->stream_query;
  faulty.stream_reset = host->stream_reset;
  faulty.event_create = host->event_create;
  faulty.event_destroy = host->event_destroy;
  faulty.event_record = host->event_record;
  faulty.event_synchronize = host->event_synchronize;
  faulty.name = "faulty";
  faulty.device_count = device_count;
  faulty.device_properties = device_properties;
  faulty.device_synchronize = device_synchronize;
  faulty.allocate = allocate;
  faulty.copy = copy;
  faulty.stream_submit = stream_submit;
  faulty.stream_synchronize = stream_synchronize;
  faulty.event_query = event_query;
  faulty.stream_wait_event = stream_wait_event;
  faulty.event_elapsed = event_elapsed;
  faulty.kernel_launch = kernel_launch;
  if (is("idle_kernels")) faulty.kernels = UINT64_MAX;
  if (is("claims_to_be_synchronous")) faulty.flags |= HETRA_BACKEND_SYNCHRONOUS;
  if (is("the_cpus_dlpack_type")) faulty.dlpack_type = 1;
  if (is("bare")) leave_out_optional_slots();
}

HETRA_BACKEND_MODULE(faulty);
