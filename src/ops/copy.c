#include "hetra/copy.h"

#include "ops/launch.h"
#include "ops/scalar.h"

static hetra_status check_match(const hetra_view *input, const hetra_view *output) {
  if (!hetra_view_same_shape(input, output)) {
    return HETRA_INVALID("output is %s but input is %s; a copy needs equal shapes",
                         hetra_view_describe(output).text, hetra_view_describe(input).text);
  }
  if (input->dtype == output->dtype ||
      (hetra_dtype_is_castable(input->dtype) && hetra_dtype_is_castable(output->dtype))) {
    return HETRA_OK;
  }
  return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                    "there is no cast from %s to %s; casts are among f32, f16, bf16, e4m3 and e5m2",
                    hetra_dtype_name(input->dtype), hetra_dtype_name(output->dtype));
}

hetra_status hetra_copy(const hetra_view *input, const hetra_view *output, hetra_stream *stream) {
  const hetra_kernel kernel = {.kind = HETRA_KERNEL_COPY, .operands = {input, output}};
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "input", input, HETRA_READ));
  HETRA_TRY(hetra_operands_add(&operands, "output", output, HETRA_WRITE));
  HETRA_TRY(check_match(input, output));
  return hetra_launch(&kernel, &operands, stream);
}
