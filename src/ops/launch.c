#include "ops/launch.h"

#include "ops/staging.h"

hetra_status hetra_launch(const hetra_kernel *kernel, const hetra_operands *operands,
                          hetra_stream *stream) {
  HETRA_TRY(hetra_operands_use(operands, &stream));
  if (operands->list[0].extent.count == 0) return HETRA_OK;
  if (!hetra_has_kernel(stream, kernel->kind)) return hetra_stage(kernel, operands, stream);
  return stream->table->kernel_launch(stream->native, kernel);
}

const char *hetra_kernel_name(hetra_kernel_kind kind) {
  switch (kind) {
    case HETRA_KERNEL_ADD_RMS_NORM: return "add_rms_norm";
    case HETRA_KERNEL_COPY: return "copy";
    case HETRA_KERNEL_FILL: return "fill";
    case HETRA_KERNEL_UNIFORM: return "uniform";
    case HETRA_KERNEL_NORMAL: return "normal";
    case HETRA_KERNEL_INTEGERS: return "integers";
    case HETRA_KERNEL_DROPOUT: return "dropout";
  }
  return NULL;
}
