#include "ops/norm.h"

#include <math.h>

#include "base/util/sized.h"
#include "ops/launch.h"

hetra_status hetra_check_arithmetic(const hetra_view *input) {
  if (hetra_dtype_is_arithmetic(input->dtype)) return HETRA_OK;
  return HETRA_INVALID("input is %s; it must be f32, f16 or bf16", hetra_view_describe(input).text);
}

hetra_status hetra_check_input(const hetra_view *input, hetra_operands *operands) {
  operands->count = 0;
  HETRA_TRY(hetra_operands_add(operands, "input", input, HETRA_READ));
  return hetra_check_arithmetic(input);
}

hetra_status hetra_check_norm_shapes(const hetra_view *input, const hetra_view *gamma, float eps,
                                     float weight_bias) {
  if (!isfinite(eps) || eps < 0) {
    return HETRA_INVALID("eps is %g; it must be finite and not negative", (double)eps);
  }
  if (!isfinite(weight_bias))
    return HETRA_INVALID("weight_bias is %g; it must be finite", (double)weight_bias);
  int64_t hidden = hetra_view_row_length(input);
  if (input->rank == 0 || hidden == 0) {
    return HETRA_INVALID("input is %s; a norm needs rows of at least one element",
                         hetra_view_describe(input).text);
  }
  bool fits = hetra_view_row_length(gamma) == hidden &&
              (gamma->dtype == input->dtype || gamma->dtype == HETRA_F32);
  for (int32_t i = 0; i + 1 < gamma->rank; i++) fits &= gamma->shape[i] == 1;
  if (fits) return HETRA_OK;
  return HETRA_INVALID("gamma is %s; for input %s it must be one row, in that dtype or f32",
                       hetra_view_describe(gamma).text, hetra_view_describe(input).text);
}

hetra_status hetra_check_norm_of(const hetra_norm_rules *rules, const hetra_norm *options,
                                 hetra_operands *operands, hetra_norm *norm) {
  HETRA_TRY(HETRA_SIZED_READ(hetra_norm, weight_bias, options, norm));
  HETRA_TRY(hetra_operands_add(operands, "gamma", norm->gamma, HETRA_READ_ONLY));
  HETRA_TRY(hetra_check_norm_shapes(rules->input, norm->gamma, norm->eps, norm->weight_bias));
  const char *model = rules->residual == rules->input ? "input" : "this rank's shard of input";
  if (norm->residual_in) {
    HETRA_TRY(hetra_operands_add_like(operands, "residual_in", norm->residual_in, HETRA_READ, model,
                                      rules->residual));
  }
  if (norm->residual_out) {
    HETRA_TRY(hetra_operands_add_like(operands, "residual_out", norm->residual_out, HETRA_WRITE,
                                      model, rules->residual));
  }
  if (rules->quantised && !norm->norm_out) return HETRA_OK;
  return hetra_operands_add_like(operands, "norm_out", norm->norm_out, HETRA_WRITE, "input",
                                 rules->input);
}

hetra_status hetra_add_rms_norm(const hetra_view *input, const hetra_norm *norm,
                                hetra_stream *stream) {
  hetra_operands operands;
  hetra_norm ours;
  HETRA_TRY(hetra_check_input(input, &operands));
  HETRA_TRY(hetra_check_norm_of(&(hetra_norm_rules){input, input}, norm, &operands, &ours));
  hetra_kernel kernel = {.kind = HETRA_KERNEL_ADD_RMS_NORM,
                         .norm = {.input = input,
                                  .residual_in = ours.residual_in,
                                  .gamma = ours.gamma,
                                  .residual_out = ours.residual_out,
                                  .norm_out = ours.norm_out},
                         .with.norm = {ours.eps, ours.weight_bias}};
  return hetra_launch(&kernel, &operands, stream);
}
