// Streams and events are the CPU's underneath.
#include "support/remote_backend.h"

#include "runtime/registry.h"
#include "support/mock_backend.h"
#include "support/streams.h"

struct remote_state remote;

typedef struct handle {
  int32_t device;
  char *memory;
  int64_t size;
} handle;

typedef struct queue {
  int32_t device;
  hetra_stream *worker;
} queue;

void *remote_buffer(hetra_device device, void *memory, size_t size) {
  handle *buffer = allocate(1, sizeof *buffer);
  *buffer = (handle){device.index, memory, (int64_t)size};
  return buffer;
}

static char *reach(const queue *from, const handle *buffer, int64_t offset, int64_t size) {
  assert_true(buffer->device == from->device || remote.reaches_peers);
  assert_true(offset >= 0 && size > 0 && offset + size <= buffer->size);
  return buffer->memory + offset;
}

static int32_t device_count(void) { return 2; }

static hetra_status allocate_buffer(int32_t device, int64_t size, void **buffer) {
  *buffer = remote_buffer((hetra_device){0, device}, allocate((size_t)size, 1), (size_t)size);
  remote.buffer_bytes += size;
  return HETRA_OK;
}

static void free_buffer(int32_t device, void *buffer, int64_t size) {
  handle *freed = buffer;
  assert_true(freed->device == device && freed->size == size);
  free(freed->memory);
  free(freed);
  remote.buffer_bytes -= size;
}

static hetra_status stream_create(int32_t device, int32_t priority, void **stream) {
  (void)priority;
  hetra_stream *underlying;
  HETRA_TRY(hetra_stream_create(hetra_cpu(0), 0, &underlying));
  queue *created = allocate(1, sizeof *created);
  *created = (queue){device, underlying};
  *stream = created;
  return HETRA_OK;
}

static hetra_status device_start(int32_t device, void **stream) {
  return stream_create(device, 0, stream);
}

static hetra_status device_synchronize(int32_t device) {
  (void)device;
  return hetra_device_synchronize(hetra_cpu(0));
}

static hetra_stream *worker(void *stream) { return ((queue *)stream)->worker; }

static void stream_destroy(void *stream) {
  hetra_stream_release(worker(stream));
  free(stream);
}

static hetra_status stream_submit(void *stream, hetra_task task, void *argument, size_t size) {
  remote.host_tasks++;
  return hetra_stream_submit(worker(stream), task, argument, size);
}

static hetra_status stream_query(void *stream, bool *idle) {
  return hetra_stream_query(worker(stream), idle);
}

static hetra_status stream_synchronize(void *stream) {
  return hetra_stream_synchronize(worker(stream));
}

static hetra_status event_create(int32_t device, uint32_t flags, void **event) {
  (void)device;
  hetra_event *underlying;
  HETRA_TRY(hetra_event_create(flags, &underlying));
  *event = underlying;
  return HETRA_OK;
}

static void event_destroy(void *event) { hetra_event_release(event); }

static hetra_status event_record(void *event, void *stream) {
  return hetra_event_record(event, worker(stream));
}

static hetra_status event_query(void *event, bool *done) { return hetra_event_query(event, done); }

static hetra_status event_synchronize(void *event) { return hetra_event_synchronize(event); }

static hetra_status stream_wait_event(void *stream, void *event) {
  return hetra_stream_wait_event(worker(stream), event);
}

typedef struct move {
  char *to, *from;
  size_t size;
} move;

static hetra_status run_move(void *argument) {
  const move *m = argument;
  assert_true(m->to + m->size <= m->from || m->from + m->size <= m->to);
  memcpy(m->to, m->from, m->size);
  return HETRA_OK;
}

static hetra_status queue_move(void *stream, move m) {
  return hetra_stream_submit(worker(stream), (hetra_task){run_move}, &m, sizeof m);
}

static hetra_status copy(void *stream, hetra_copy_kind kind, void *to, int64_t to_offset,
                         void *from, int64_t from_offset, int64_t size) {
  remote.copies++;
  move m = {.size = (size_t)size};
  m.to = kind == HETRA_COPY_DEVICE_TO_HOST ? (char *)to + to_offset
                                           : reach(stream, to, to_offset, size);
  m.from = kind == HETRA_COPY_HOST_TO_DEVICE ? (char *)from + from_offset
                                             : reach(stream, from, from_offset, size);
  if (kind != HETRA_COPY_DEVICE_TO_HOST) remote.bytes_written += size;
  return queue_move(stream, m);
}

static char *element_of(void *stream, const hetra_view *view, int64_t index) {
  int64_t size = hetra_dtype_size(view->dtype), offset = view->offset;
  for (int32_t i = view->rank - 1; i >= 0; index /= view->shape[i--]) {
    offset += index % view->shape[i] * view->strides[i] * size;
  }
  return reach(stream, view->data, offset, size);
}

static hetra_status kernel_launch(void *stream, const hetra_kernel *kernel) {
  const hetra_view *from = kernel->copy.input, *to = kernel->copy.output;
  assert_true(kernel->kind == HETRA_KERNEL_COPY && from->dtype == to->dtype);
  remote.kernels++;
  int64_t count;
  HETRA_TRY(hetra_view_count(to, &count));
  size_t size = (size_t)hetra_dtype_size(to->dtype);
  for (int64_t i = 0; i < count; i++) {
    HETRA_TRY(
        queue_move(stream, (move){element_of(stream, to, i), element_of(stream, from, i), size}));
  }
  return HETRA_OK;
}

hetra_backend remote_table(void) {
  hetra_backend table = mock_table("remote");
  table.device_count = device_count;
  table.device_start = device_start;
  table.device_synchronize = device_synchronize;
  table.allocate = allocate_buffer;
  table.free = free_buffer;
  table.copy = copy;
  table.stream_create = stream_create;
  table.stream_destroy = stream_destroy;
  table.stream_submit = stream_submit;
  table.stream_query = stream_query;
  table.stream_synchronize = stream_synchronize;
  table.event_create = event_create;
  table.event_destroy = event_destroy;
  table.event_record = event_record;
  table.event_query = event_query;
  table.event_synchronize = event_synchronize;
  table.stream_wait_event = stream_wait_event;
  return table;
}

void remote_add_copy_kernel(hetra_backend *table) {
  table->kernels = 1 << HETRA_KERNEL_COPY;
  table->kernel_launch = kernel_launch;
}

// Handles are looked at only when the kernel runs, so one that has been freed by then is noticed.
typedef struct queued_kernel {
  queue stream;
  hetra_kernel kernel;
  hetra_view views[HETRA_MAX_KERNEL_OPERANDS];
  hetra_term terms[16];
} queued_kernel;

static char *start_of(const queued_kernel *queued, const handle *buffer) {
  static char zeros[1 << 25];
  if (!buffer) return NULL;
  char *memory = reach(&queued->stream, buffer, 0, buffer->size);
  return remote.peers_read_zeros && buffer->device != queued->stream.device ? zeros : memory;
}

static hetra_status run_kernel(void *argument) {
  queued_kernel *queued = argument;
  hetra_kernel *kernel = &queued->kernel;
  for (int i = 0; i < HETRA_MAX_KERNEL_OPERANDS; i++) {
    if (!kernel->operands[i]) continue;
    queued->views[i].data = start_of(queued, queued->views[i].data);
    queued->views[i].device = hetra_cpu(0);
    kernel->operands[i] = &queued->views[i];
  }
  bool has_shifts = kernel->kind == HETRA_KERNEL_REDUCE && kernel->reduce.shifts;
  for (int32_t i = 0; i < kernel->term_count; i++) {
    queued->terms[i].data = start_of(queued, queued->terms[i].data);
    if (has_shifts)
      queued->terms[i].offset += ((int64_t *)hetra_view_address(&queued->views[2]))[i];
  }
  if (has_shifts) kernel->reduce.shifts = NULL;
  kernel->terms = queued->terms;
  return hetra_driver_of(hetra_cpu(0))->table.kernel_launch(NULL, kernel);
}

static hetra_status launch_any_kernel(void *stream, const hetra_kernel *kernel) {
  queued_kernel queued = {*(queue *)stream, *kernel};
  assert_true(kernel->term_count <= (int32_t)COUNT_OF(queued.terms));
  for (int i = 0; i < HETRA_MAX_KERNEL_OPERANDS; i++) {
    if (kernel->operands[i]) queued.views[i] = *kernel->operands[i];
  }
  for (int32_t i = 0; i < kernel->term_count; i++) queued.terms[i] = kernel->terms[i];
  remote.kernels++;
  return hetra_stream_submit(worker(stream), (hetra_task){run_kernel}, &queued, sizeof queued);
}

void remote_add_all_kernels(hetra_backend *table) {
  table->kernels = UINT64_MAX;
  table->kernel_launch = launch_any_kernel;
}

static hetra_status allocate_pinned(int64_t size, void **memory) {
  if (posix_memalign(memory, 512, (size_t)size) == 0) return HETRA_OK;
  return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no pinned memory");
}

static void free_pinned(void *memory, int64_t size) {
  (void)size;
  free(memory);
}

static hetra_status device_reach(int32_t device, int32_t peer) {
  assert_int_not_equal(device, peer);
  remote.reaches_peers = true;
  return HETRA_OK;
}

static hetra_status buffer_export(int32_t device, void *buffer, void *name) {
  (void)buffer, (void)name;
  return hetra_fail(HETRA_ERROR_UNSUPPORTED, "remote:%d keeps its buffers to itself", device);
}

static hetra_status buffer_import(int32_t device, const void *name, void **buffer) {
  fail_at(__FILE__, __LINE__, "remote:%d imports %p to %p", device, name, (void *)buffer);
}

static void buffer_close(int32_t device, void *buffer) {
  fail_at(__FILE__, __LINE__, "remote:%d closes %p", device, buffer);
}

void remote_add_peer_memory(hetra_backend *table) {
  remote_add_all_kernels(table);
  table->allocate_pinned = allocate_pinned;
  table->free_pinned = free_pinned;
  table->peer_memory = "remote-ipc";
  table->buffer_export = buffer_export;
  table->buffer_import = buffer_import;
  table->buffer_close = buffer_close;
  table->device_reach = device_reach;
}
