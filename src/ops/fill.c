#include "base/util/float_mode.h"
#include "hetra/copy.h"
#include "ops/launch.h"
#include "ops/scalar.h"

static hetra_status encode_integer(hetra_dtype dtype, double value, uint64_t *bits) {
  hetra_integer_range range = hetra_dtype_integers(dtype);
  // One more than the greatest is a power of two, which a double holds even if it cannot hold that.
  if (value >= (double)range.least && value < (double)range.greatest + 1) {
    *bits = value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
    if (value == (value < 0 ? (double)(int64_t)*bits : (double)*bits)) return HETRA_OK;
  }
  return HETRA_INVALID("value is %.17g, but %s holds only the integers from %" PRId64
                       " to %" PRIu64,
                       value, hetra_dtype_name(dtype), range.least, range.greatest);
}

static HETRA_NOINLINE hetra_status encode(hetra_dtype dtype, double value, uint64_t *bits) {
  if (dtype == HETRA_F64) {
    memcpy(bits, &value, sizeof value);
  } else if (hetra_dtype_is_castable(dtype)) {
    *bits = hetra_scalar_encode(dtype, value);
  } else {
    HETRA_TRY(encode_integer(dtype, value, bits));
    *bits &= UINT64_MAX >> (64 - 8 * hetra_dtype_size(dtype));
  }
  return HETRA_OK;
}

hetra_status hetra_fill(double value, const hetra_view *output, hetra_stream *stream) {
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "output", output, HETRA_WRITE));
  hetra_kernel kernel = {.kind = HETRA_KERNEL_FILL, .generate.output = output};
  hetra_status status;
  WITH_IEEE_MODE(status = encode(output->dtype, value, &kernel.with.fill));
  return status == HETRA_OK ? hetra_launch(&kernel, &operands, stream) : status;
}
