#include "ops/mirror.h"

#include "hetra/memory.h"
#include "ops/launch.h"
#include "runtime/trace.h"

#define SMALL_GAP 256  // bytes that cost less to move than a copy costs to queue
#define FEW_RUNS 8     // that cost less to queue than a kernel and its scratch memory

// The dimensions that move through memory, finest first. Returns how many.
static int32_t sort_dimensions(const hetra_view *view, int32_t *order) {
  int32_t count = 0;
  for (int32_t i = 0; i < view->rank; i++) {
    if (view->shape[i] == 1 || view->strides[i] == 0) continue;
    int32_t j = count++;
    for (;
         j > 0 && hetra_magnitude(view->strides[order[j - 1]]) > hetra_magnitude(view->strides[i]);
         j--) {
      order[j] = order[j - 1];
    }
    order[j] = i;
  }
  return count;
}

static hetra_view on_host(const hetra_view *view, int64_t offset) {
  hetra_view moved = *view;
  moved.data = NULL;
  moved.offset = offset;
  moved.storage = NULL;
  moved.device = hetra_cpu(0);
  return moved;
}

void hetra_mirror_plan(const hetra_operand *original, bool keep_small_gaps, hetra_mirror *mirror) {
  const hetra_view *view = original->view;
  const hetra_extent *extent = &original->extent;
  int64_t element = extent->element_size, span = extent->end - extent->begin;
  *mirror = (hetra_mirror){original, on_host(view, 0), element, element};
  int32_t order[HETRA_MAX_RANK], count = sort_dimensions(view, order);
  for (int32_t i = 0; i < count; i++) {
    int64_t length = view->shape[order[i]], stride = view->strides[order[i]];
    mirror->view.strides[order[i]] = (stride < 0 ? -mirror->size : mirror->size) / element;
    if (stride < 0) mirror->view.offset += (length - 1) * mirror->size;
    if (mirror->depth == 0 && hetra_magnitude(stride) * element == mirror->run) {
      mirror->run *= length;
    } else {
      mirror->outer[mirror->depth].size = length;
      mirror->outer[mirror->depth++].pitch = hetra_magnitude(stride) * element;
    }
    mirror->size *= length;
  }
  if (keep_small_gaps && (span - mirror->size) / SMALL_GAP < mirror->size / mirror->run) {
    *mirror = (hetra_mirror){original, on_host(view, view->offset - extent->begin), span, span};
  }
}

bool hetra_mirror_matches(const hetra_mirror *mirror, const hetra_view *view) {
  bool same = view->dtype == mirror->view.dtype;
  for (int32_t i = 0; same && i < view->rank; i++) {
    same = view->shape[i] == 1 || view->strides[i] == mirror->view.strides[i];
  }
  return same;
}

typedef struct byte_copy {
  hetra_copy_kind kind;
  void *to, *from;
  int64_t to_offset, from_offset, size;
} byte_copy;

static hetra_status queue_copy(hetra_stream *stream, const void *argument) {
  const byte_copy *copy = argument;
  return stream->table->copy(stream->native, copy->kind, copy->to, copy->to_offset, copy->from,
                             copy->from_offset, copy->size);
}

static hetra_status copy_bytes(hetra_stream *stream, hetra_copy_kind kind, void *device,
                               int64_t device_offset, void *other, int64_t offset, int64_t size) {
  byte_copy copy = kind == HETRA_COPY_DEVICE_TO_HOST
                       ? (byte_copy){kind, other, device, offset, device_offset, size}
                       : (byte_copy){kind, device, other, device_offset, offset, size};
  if (!hetra_tracing()) return queue_copy(stream, &copy);
  static const char *const names[] = {[HETRA_COPY_HOST_TO_DEVICE] = "copy to device",
                                      [HETRA_COPY_DEVICE_TO_HOST] = "copy to host",
                                      [HETRA_COPY_WITHIN_DEVICE] = "copy within device"};
  return hetra_traced_work(stream, &(hetra_slice){"copy", names[kind], {{"bytes", size}}},
                           queue_copy, &copy);
}

static hetra_status transfer_runs(const hetra_mirror *mirror, hetra_copy_kind kind, void *data,
                                  int64_t offset, hetra_stream *stream) {
  for (int64_t run = 0; run < mirror->size / mirror->run; run++) {
    int64_t at = mirror->original->extent.begin, rest = run;
    for (int32_t i = 0; i < mirror->depth; rest /= mirror->outer[i++].size) {
      at += rest % mirror->outer[i].size * mirror->outer[i].pitch;
    }
    HETRA_TRY(copy_bytes(stream, kind, mirror->original->view->data, at, data,
                         offset + run * mirror->run, mirror->run));
  }
  return HETRA_OK;
}

// The device's own copy kernel gathers into `scratch` or scatters from it, and one copy does the
// rest.
static hetra_status transfer_packed(const hetra_mirror *mirror, hetra_copy_kind kind, void *data,
                                    int64_t offset, const hetra_allocation *scratch,
                                    hetra_stream *stream) {
  hetra_view original = *mirror->original->view, packed = mirror->view;
  packed.data = scratch->data;
  packed.offset += scratch->offset;
  packed.device = original.device;
  for (int32_t i = 0; i < packed.rank; i++) {
    if (packed.strides[i] == 0) packed.shape[i] = original.shape[i] = 1;
  }
  const hetra_kernel gather = {HETRA_KERNEL_COPY, .copy = {.input = &original, .output = &packed}};
  const hetra_kernel scatter = {HETRA_KERNEL_COPY, .copy = {.input = &packed, .output = &original}};
  bool to_host = kind == HETRA_COPY_DEVICE_TO_HOST;
  if (to_host) HETRA_TRY(hetra_queue_kernel(stream, &gather));
  HETRA_TRY(copy_bytes(stream, kind, scratch->data, scratch->offset, data, offset, mirror->size));
  return to_host ? HETRA_OK : hetra_queue_kernel(stream, &scatter);
}

hetra_status hetra_mirror_transfer(const hetra_mirror *mirror, hetra_copy_kind kind, void *data,
                                   int64_t offset, hetra_stream *stream) {
  if (!stream->table->copy) return HETRA_UNSUPPORTED(stream->table, "copies");
  if (mirror->size / mirror->run <= FEW_RUNS || !hetra_has_kernel(stream, HETRA_KERNEL_COPY)) {
    return transfer_runs(mirror, kind, data, offset, stream);
  }
  hetra_allocator *allocator;
  hetra_allocation scratch;
  HETRA_TRY(hetra_device_allocator(stream->device, &allocator));
  HETRA_TRY(hetra_allocate(allocator, mirror->size, stream, &scratch));
  hetra_status status = transfer_packed(mirror, kind, data, offset, &scratch, stream);
  hetra_free(&scratch);
  return status;
}
