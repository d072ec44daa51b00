#include "ops/moe.h"

#include "base/util/sized.h"
#include "ops/launch.h"

#define RESULT "the experts' sum"

static hetra_status add_experts(const hetra_moe *moe, hetra_operands *operands) {
  const hetra_view *experts = moe->experts, *map = moe->index_map;
  HETRA_TRY(hetra_operands_add(operands, "experts", experts, HETRA_READ_ONLY));
  if (!hetra_dtype_is_arithmetic(experts->dtype) || experts->rank != (map ? 2 : 3)) {
    return HETRA_INVALID("experts is %s; it must be f32, f16 or bf16, and %s",
                         hetra_view_describe(experts).text,
                         map ? "[rows, H] with an index_map" : "[E, T, H] without an index_map");
  }
  if (!map) return HETRA_OK;
  HETRA_TRY(hetra_operands_add(operands, "index_map", map, HETRA_READ_ONLY));
  if (map->dtype == HETRA_I32 && map->rank == 2) return HETRA_OK;
  return HETRA_INVALID("index_map is %s; it must be i32 [T, top_k]", hetra_view_describe(map).text);
}

static hetra_status add_weights(const hetra_moe *moe, hetra_operands *operands) {
  const hetra_view *weights = moe->weights, *map = moe->index_map;
  HETRA_TRY(hetra_operands_add(operands, "weights", weights, HETRA_READ_ONLY));
  hetra_view model = hetra_view_dense(NULL, HETRA_F32, 2, (map ? map : moe->experts)->shape);
  bool dtype_fits = weights->dtype == HETRA_F32 || (map && weights->dtype == moe->experts->dtype);
  if (dtype_fits && hetra_view_same_shape(weights, &model)) return HETRA_OK;
  return HETRA_INVALID("weights is %s; it must be %s%s", hetra_view_describe(weights).text,
                       hetra_view_describe(&model).text,
                       map ? ", or that in the experts' dtype" : "");
}

hetra_status hetra_check_moe(const hetra_moe *options, hetra_operands *operands, hetra_moe *moe,
                             hetra_view *x) {
  HETRA_TRY(HETRA_SIZED_READ(hetra_moe, addend, options, moe));
  HETRA_TRY(add_experts(moe, operands));
  if (moe->weights) HETRA_TRY(add_weights(moe, operands));
  const hetra_view *experts = moe->experts;
  int64_t count, tokens = moe->index_map ? moe->index_map->shape[0] : experts->shape[1];
  *x = hetra_view_2d(NULL, experts->dtype, tokens, hetra_view_row_length(experts));
  x->device = experts->device;
  HETRA_TRY(hetra_view_check_shape(RESULT, x, &count));
  if (!moe->addend) return HETRA_OK;
  return hetra_operands_add_like(operands, "addend", moe->addend, HETRA_READ, RESULT, x);
}

hetra_status hetra_moe_combine(const hetra_moe *moe, const hetra_view *output,
                               hetra_stream *stream) {
  hetra_operands operands;
  hetra_moe ours;
  hetra_view x;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "output", output, HETRA_WRITE));
  HETRA_TRY(hetra_check_moe(moe, &operands, &ours, &x));
  if (output->dtype != x.dtype || !hetra_view_same_shape(output, &x)) {
    return HETRA_INVALID("output is %s but " RESULT " is %s", hetra_view_describe(output).text,
                         hetra_view_describe(&x).text);
  }
  hetra_kernel kernel = {.kind = HETRA_KERNEL_MOE,
                         .moe = {.output = output,
                                 .experts = ours.experts,
                                 .index_map = ours.index_map,
                                 .weights = ours.weights,
                                 .addend = ours.addend}};
  return hetra_launch(&kernel, &operands, stream);
}
