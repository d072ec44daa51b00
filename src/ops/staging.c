#include "ops/staging.h"

#include "hetra/copy.h"
#include "hetra/tensor.h"
#include "kernel/packed_kernel.h"
#include "memory/pinned.h"
#include "ops/mirror.h"

// A view that the host cannot address. An operation in place names it twice, and has one of these.
typedef struct staged {
  const hetra_operand *operand;
  bool read, written;
  hetra_mirror mirror;
  hetra_allocation memory;
} staged;

typedef struct stage {
  int32_t count;
  staged list[HETRA_MAX_KERNEL_OPERANDS];
  hetra_allocation terms;  // end to end
  int64_t term_bytes;
} stage;

static staged *find(stage *all, const hetra_view *view) {
  for (int32_t i = 0; i < all->count; i++) {
    if (all->list[i].operand->view == view) return &all->list[i];
  }
  return NULL;
}

static void collect(const hetra_operands *operands, stage *all) {
  all->count = 0;
  all->terms = (hetra_allocation){0};
  all->term_bytes = operands->list[0].extent.count * operands->list[0].extent.element_size;
  for (int32_t i = 0; i < operands->count; i++) {
    const hetra_operand *operand = &operands->list[i];
    if (!operand->extent.count || hetra_device_is_host_accessible(operand->view->device)) continue;
    staged *entry = find(all, operand->view);
    if (!entry) {
      entry = &all->list[all->count++];
      *entry = (staged){operand};
    }
    *(operand->access == HETRA_WRITE ? &entry->written : &entry->read) = true;
    entry->read |= operand->partly;
  }
}

static hetra_status allocate(staged *entry, hetra_stream *stream) {
  hetra_mirror_plan(entry->operand, !entry->written, &entry->mirror);
  HETRA_TRY(hetra_allocate_for_staging(entry->mirror.size, stream, &entry->memory));
  entry->mirror.view.data = entry->memory.data;
  return HETRA_OK;
}

// Without events, only the host can order two streams.
static hetra_status follow(hetra_stream *stream, hetra_stream *leader) {
  return leader->table->event_create ? hetra_stream_wait_stream(stream, leader)
                                     : hetra_stream_synchronize(leader);
}

static hetra_status transfer(const staged *entry, hetra_copy_kind kind, hetra_stream *stream) {
  const hetra_view *view = entry->operand->view;
  if (hetra_device_equal(view->device, stream->device)) {
    return hetra_mirror_transfer(&entry->mirror, kind, entry->memory.data, 0, stream);
  }
  // A device's memory is reached only through its own streams.
  hetra_stream *own;
  HETRA_TRY(hetra_current_stream(view->device, &own));
  HETRA_TRY(hetra_view_record_stream(view, own));
  HETRA_TRY(hetra_allocation_record_stream(&entry->memory, own));
  HETRA_TRY(follow(own, stream));
  HETRA_TRY(hetra_mirror_transfer(&entry->mirror, kind, entry->memory.data, 0, own));
  return follow(stream, own);
}

static hetra_status run_on_host(void *packed) {
  return hetra_driver_of(hetra_cpu(0))->table.kernel_launch(NULL, hetra_kernel_unpack(packed));
}

static hetra_status submit(const hetra_kernel *kernel, stage *all, hetra_stream *stream) {
  hetra_packed_kernel task;
  size_t size = hetra_kernel_pack(kernel, &task);
  for (int i = 0; i < HETRA_MAX_KERNEL_OPERANDS; i++) {
    const staged *entry = find(all, kernel->operands[i]);
    if (entry) task.views[i] = entry->mirror.view;
  }
  for (int32_t i = 0; i < kernel->term_count; i++) {
    if (kernel->terms[i].data) task.terms[i] = (hetra_term){all->terms.data, i * all->term_bytes};
  }
  return hetra_stream_submit_named(stream, hetra_kernel_name(kernel->kind),
                                   (hetra_task){.run = run_on_host}, &task, size);
}

static hetra_status fetch_terms(const hetra_kernel *kernel, stage *all, hetra_stream *stream) {
  HETRA_TRY(hetra_allocate_for_staging(kernel->term_count * all->term_bytes, stream, &all->terms));
  for (int32_t i = 0; i < kernel->term_count; i++) {
    if (!kernel->terms[i].data) continue;
    hetra_view to =
        hetra_view_1d((char *)all->terms.data + i * all->term_bytes, HETRA_U8, all->term_bytes);
    hetra_view from = hetra_view_1d(kernel->terms[i].data, HETRA_U8, all->term_bytes);
    from.offset = kernel->terms[i].offset;
    from.device = stream->device;
    HETRA_TRY(hetra_copy(&from, &to, stream));
  }
  return HETRA_OK;
}

static hetra_status queue(const hetra_kernel *kernel, stage *all, hetra_stream *stream) {
  staged *end = all->list + all->count;
  for (staged *entry = all->list; entry < end; entry++) HETRA_TRY(allocate(entry, stream));
  for (staged *entry = all->list; entry < end; entry++) {
    if (entry->read) HETRA_TRY(transfer(entry, HETRA_COPY_DEVICE_TO_HOST, stream));
  }
  if (kernel->term_count) HETRA_TRY(fetch_terms(kernel, all, stream));
  HETRA_TRY(submit(kernel, all, stream));
  for (staged *entry = all->list; entry < end; entry++) {
    if (entry->written) HETRA_TRY(transfer(entry, HETRA_COPY_HOST_TO_DEVICE, stream));
  }
  return HETRA_OK;
}

hetra_status hetra_stage(const hetra_kernel *kernel, const hetra_operands *operands,
                         hetra_stream *stream) {
  // Better refused here than as a failure that sticks to the stream.
  const char *isa;
  HETRA_TRY(hetra_cpu_isa(&isa));
  stage all;
  collect(operands, &all);
  hetra_status status = queue(kernel, &all, stream);
  for (int32_t i = 0; i < all.count; i++) hetra_free(&all.list[i].memory);
  hetra_free(&all.terms);
  return status;
}
