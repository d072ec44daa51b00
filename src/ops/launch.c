#include "ops/launch.h"

hetra_status hetra_launch(const hetra_kernel *kernel, const hetra_operands *operands,
                          hetra_stream *stream) {
  HETRA_TRY(hetra_operands_use(operands, &stream));
  if (operands->list[0].extent.count == 0) return HETRA_OK;
  if (!stream->table->kernel_launch) return HETRA_UNSUPPORTED(stream->table, "kernels");
  return stream->table->kernel_launch(stream->native, kernel);
}

const char *hetra_kernel_name(hetra_kernel_kind kind) {
  switch (kind) {
    case HETRA_KERNEL_ADD_RMS_NORM: return "add_rms_norm";
  }
  return NULL;
}
