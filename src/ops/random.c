// The random fills' argument checks.
#include <float.h>
#include <math.h>

#include "base/util/float_mode.h"
#include "ops/generator.h"
#include "ops/launch.h"
#include "ops/norm.h"
#include "ops/scalar.h"

static hetra_status launch_draw(hetra_generator *generator, hetra_kernel *kernel,
                                const hetra_operands *operands, hetra_stream *stream) {
  hetra_device device = operands->list[0].view->device;
  int64_t count = operands->list[0].extent.count;
  HETRA_TRY(hetra_stream_resolve_on(device, &stream));
  HETRA_TRY(hetra_stream_refuse_capture(stream, "a random draw: each replay would repeat it"));
  if (!generator) HETRA_TRY(hetra_default_generator(device, &generator));
  HETRA_TRY(hetra_generator_take(generator, count, &kernel->with.draw));
  hetra_status status = hetra_launch(kernel, operands, stream);
  if (status != HETRA_OK) hetra_generator_give_back(generator, count, &kernel->with.draw);
  return status;
}

static hetra_status check_float_output(const hetra_view *output, hetra_operands *operands) {
  operands->count = 0;
  HETRA_TRY(hetra_operands_add(operands, "output", output, HETRA_WRITE));
  if (hetra_dtype_is_arithmetic(output->dtype)) return HETRA_OK;
  return HETRA_INVALID("output is %s; it must be f32, f16 or bf16",
                       hetra_view_describe(output).text);
}

static HETRA_NOINLINE hetra_status plan_uniform(hetra_dtype dtype, float low, float high,
                                                hetra_draw *draw) {
  double largest = hetra_scalar_largest(dtype);
  double least = hetra_scalar_at_least(dtype, low), greatest = hetra_scalar_below(dtype, high);
  const char *fault = !(low < high)                            ? "low must be less than high"
                      : least < -largest || greatest > largest ? "it goes beyond the finite values"
                      : least > greatest                       ? "no value lies in it"
                      : high - low > FLT_MAX                   ? "its width overflows f32"
                                                               : NULL;
  if (fault) {
    return HETRA_INVALID("cannot draw %s from [%.9g, %.9g): %s", hetra_dtype_name(dtype),
                         (double)low, (double)high, fault);
  }
  draw->from.uniform.low = low;
  draw->from.uniform.width = high - low;
  draw->from.uniform.least = (float)least;
  draw->from.uniform.greatest = (float)greatest;
  return HETRA_OK;
}

hetra_status hetra_random_uniform(hetra_generator *generator, float low, float high,
                                  const hetra_view *output, hetra_stream *stream) {
  hetra_operands operands;
  HETRA_TRY(check_float_output(output, &operands));
  hetra_kernel kernel = {.kind = HETRA_KERNEL_UNIFORM, .generate.output = output};
  hetra_status status;
  WITH_IEEE_MODE(status = plan_uniform(output->dtype, low, high, &kernel.with.draw));
  return status == HETRA_OK ? launch_draw(generator, &kernel, &operands, stream) : status;
}

hetra_status hetra_random_normal(hetra_generator *generator, float mean, float deviation,
                                 const hetra_view *output, hetra_stream *stream) {
  hetra_operands operands;
  HETRA_TRY(check_float_output(output, &operands));
  if (!isfinite(mean)) return HETRA_INVALID("mean is %g; it must be finite", (double)mean);
  if (!isfinite(deviation) || deviation < 0) {
    return HETRA_INVALID("deviation is %g; it must be finite and not negative", (double)deviation);
  }
  hetra_kernel kernel = {.kind = HETRA_KERNEL_NORMAL,
                         .generate.output = output,
                         .with.draw.from.normal = {mean, deviation}};
  return launch_draw(generator, &kernel, &operands, stream);
}

static hetra_status check_integers(hetra_dtype dtype, int64_t low, int64_t high) {
  if (low >= high || (uint64_t)high - (uint64_t)low > UINT64_C(1) << 32) {
    return HETRA_INVALID("the range is [%" PRId64 ", %" PRId64 "); it must span 1 to 2^32 values",
                         low, high);
  }
  hetra_integer_range held = hetra_dtype_integers(dtype);
  if (low >= held.least && (high <= 0 || (uint64_t)high - 1 <= held.greatest)) return HETRA_OK;
  return HETRA_INVALID("the range is [%" PRId64 ", %" PRId64
                       "), but %s holds every integer only from %" PRId64 " to %" PRIu64,
                       low, high, hetra_dtype_name(dtype), held.least, held.greatest);
}

hetra_status hetra_random_integers(hetra_generator *generator, int64_t low, int64_t high,
                                   const hetra_view *output, hetra_stream *stream) {
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "output", output, HETRA_WRITE));
  HETRA_TRY(check_integers(output->dtype, low, high));
  hetra_kernel kernel = {.kind = HETRA_KERNEL_INTEGERS,
                         .generate.output = output,
                         .with.draw.from.integers = {low, high - low}};
  return launch_draw(generator, &kernel, &operands, stream);
}

static HETRA_NOINLINE hetra_status plan_dropout(float probability, hetra_draw *draw) {
  if (!(probability >= 0 && probability <= 1)) {
    return HETRA_INVALID("probability is %g; it must be from 0 to 1", (double)probability);
  }
  draw->from.dropout.probability = probability;
  draw->from.dropout.scale = probability < 1 ? 1 / (1 - probability) : 0;
  return HETRA_OK;
}

static hetra_status check_mask(const hetra_view *mask, hetra_operands *operands) {
  const hetra_view *input = operands->list[0].view;
  HETRA_TRY(hetra_operands_add(operands, "mask", mask, HETRA_WRITE));
  if (mask->dtype == HETRA_BOOL && hetra_view_same_shape(mask, input)) return HETRA_OK;
  return HETRA_INVALID("mask is %s; for input %s it must be bool, in that shape",
                       hetra_view_describe(mask).text, hetra_view_describe(input).text);
}

hetra_status hetra_dropout(hetra_generator *generator, float probability, const hetra_view *input,
                           const hetra_view *output, const hetra_view *mask, hetra_stream *stream) {
  hetra_operands operands;
  HETRA_TRY(hetra_check_input(input, &operands));
  HETRA_TRY(hetra_operands_add_like_first(&operands, "output", output, HETRA_WRITE));
  if (mask) HETRA_TRY(check_mask(mask, &operands));
  hetra_kernel kernel = {.kind = HETRA_KERNEL_DROPOUT,
                         .dropout = {.input = input, .output = output, .mask = mask}};
  hetra_status status;
  WITH_IEEE_MODE(status = plan_dropout(probability, &kernel.with.draw));
  return status == HETRA_OK ? launch_draw(generator, &kernel, &operands, stream) : status;
}
