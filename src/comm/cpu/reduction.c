#include "comm/cpu/reduction.h"

#include "comm/group/buffers.h"
#include "comm/sync/health.h"
#include "runtime/device.h"

// A zero-copy input can cost another step, and below this size copying it is faster.
#define SMALLEST_ZERO_COPY (INT64_C(64) * 1024)

// Up to this many bytes, two ranks send a sharded row's residual with its terms and save a step.
// For a longer row the second step costs less than the residual does.
#define LARGEST_SWAPPED_RESIDUAL 3072

hetra_description hetra_reduction_with_checksum(const hetra_reduction *job) {
  const hetra_row *norm = &job->stages;
  hetra_norm_parameters parameters = {
      norm->gamma,
      job->input.length,
      hetra_element_size(norm->gamma_dtype),
      norm->eps,
      norm->weight_bias,
      job->quant.options.format ? hetra_quant_rows_factor(&job->quant) : 0};
  return hetra_description_with(&job->call.description, &parameters);
}

static hetra_status reduce(hetra_channel *channel, const hetra_call *call) {
  const hetra_reduction *job = (const hetra_reduction *)call;
  // Every lane checks the experts' whole index map before its first step, so none writes if an
  // index is bad.
  hetra_status status = job->mixes ? hetra_moe_rows_check(&job->moe) : HETRA_OK;
  if (status != HETRA_OK) {
    return hetra_channel_fail(
        channel, HETRA_FAIL(status, "on rank %d, %s", channel->rank, hetra_error_message()));
  }
  bool owners_finish = job->sharded && call->description.algorithm == HETRA_ALGORITHM_TWO_SHOT;
  hetra_description with_checksum;
  if (job->sharded && !owners_finish) {
    with_checksum = hetra_reduction_with_checksum(job);
    hetra_channel_begin(channel, call->sequence, &with_checksum);
  }
  HETRA_TRY(owners_finish ? hetra_reduce_sharded(channel, job)
                          : hetra_reduce_replicated(channel, job));
  if (job->quant.options.format && channel->lane == 0) hetra_quant_rows_pad(&job->quant);
  return HETRA_OK;
}

// Two-shot costs a second step. In return each rank sums only its share, and reads about two
// inputs' worth instead of one for each rank, so the threshold falls as ranks are added. Two ranks
// read no less. They gain only where sums need rounding to 16 bits, and only above 32 KiB, where
// that outweighs the step. The choice may depend only on what the ranks agree about.
static hetra_algorithm faster_algorithm(const hetra_reduction *job, int64_t bytes) {
  int32_t ranks = job->call.group->channel.size;
  bool rounds = job->stages.dtype == HETRA_F16 || job->stages.dtype == HETRA_BF16;
  int64_t threshold = ranks > 2 ? 64 * 1024 / ranks : ranks == 2 && rounds ? 32 * 1024 : INT64_MAX;
  if (job->sharded) {  // two-shot then divides the norm too, if every rank has a row
    if (hetra_channel_swaps_slots(&job->call.group->channel)) threshold = LARGEST_SWAPPED_RESIDUAL;
    threshold = job->input.count < ranks ? hetra_min(threshold, HETRA_LARGEST_SHARDED_ONE_SHOT) : 0;
  }
  return bytes > threshold ? HETRA_ALGORITHM_TWO_SHOT : HETRA_ALGORITHM_ONE_SHOT;
}

static bool overwrites(const hetra_operands *operands, const void *input) {
  for (int32_t i = 0; i < operands->count; i++) {
    const hetra_operand *operand = &operands->list[i];
    if (operand->access == HETRA_WRITE && hetra_view_address(operand->view) == input) return true;
  }
  return false;
}

static int64_t zero_copy_offset_of(const hetra_reduction *job, const hetra_operands *operands,
                                   int64_t bytes) {
  hetra_group *group = job->call.group;
  if (bytes < SMALLEST_ZERO_COPY || !job->is_dense ||
      !hetra_reduction_allows_zero_copy(&group->channel)) {
    return HETRA_NOT_A_BUFFER;
  }
  // In one-shot, peers may still be reading the input when this rank writes its outputs. In
  // two-shot an element has one reader, and is written only once that rank has posted its sum.
  bool all_read = job->call.description.algorithm == HETRA_ALGORITHM_ONE_SHOT;
  if (all_read && overwrites(operands, job->input.data)) return HETRA_NOT_A_BUFFER;
  return hetra_buffer_offset(group, job->input.data);
}

// A large output bypasses the caches, unless it overwrites an input, whose lines are cached anyway.
// A small one is faster through them.
static bool wants_non_temporal(const hetra_reduction *job, int64_t bytes) {
  if (bytes < HETRA_NON_TEMPORAL_BYTES || job->quant.options.format) return false;
  if (!job->stages.gamma.data) return job->output.data != job->input.data;
  const char *norm = job->norm_out.data;
  return job->residual_out.data && norm != job->input.data && norm != job->residual_in.data;
}

static uint64_t hash_options(const hetra_call *call) {
  const hetra_reduction *job = (const hetra_reduction *)call;
  const hetra_quantizer *quant = &job->quant.options;
  const float scalars[] = {job->stages.eps, job->stages.weight_bias,
                           quant->format ? quant->scale_value : 0};
  return hetra_hash(HETRA_HASH_START, scalars, sizeof scalars);
}

// Sets up a plain all-reduce, to which stages may be added.
static void init_job(hetra_reduction *job, hetra_group *group, const hetra_description *description,
                     const hetra_view *input, const hetra_view *output) {
  int64_t size = hetra_element_size(input->dtype);
  job->call = (hetra_call){group, *description, .body = reduce, .hash_options = hash_options,
                           .is_divisible = true};
  job->stages = (hetra_row){.dtype = input->dtype, .combiner = description->combiner};
  job->sharded = job->mixes = false;
  job->quant.options.format = 0;
  hetra_rows_init(&job->input, input, size);
  hetra_rows_init(&job->output, output, size);
  job->is_dense = hetra_rows_are_dense(&job->input);
}

static void init_norm(hetra_reduction *job, const hetra_fused *call) {
  const hetra_norm *norm = &call->norm;
  int64_t size = job->input.element_size;
  hetra_rows gamma;
  hetra_rows_init(&gamma, norm->gamma, hetra_element_size(norm->gamma->dtype));
  job->stages.gamma = hetra_rows_strip(&gamma, 0, 0);
  job->stages.gamma_dtype = norm->gamma->dtype;
  job->stages.eps = norm->eps;
  job->stages.weight_bias = norm->weight_bias;
  hetra_rows_init(&job->residual_in, norm->residual_in, size);
  hetra_rows_init(&job->residual_out, norm->residual_out, size);
  hetra_rows_init(&job->norm_out, norm->norm_out, size);
  job->owned = call->owned;
  job->sharded = call->sharded && job->call.group->channel.size > 1;
  const hetra_checked_quant *quant = &call->quant;
  if (!quant->options.format) return;
  hetra_quant_rows_init(&job->quant, &quant->options, job->input.length, quant->quant_out,
                        quant->scale_out, quant->scale_factor);
}

// Chooses the kernel, the algorithm, and how the input is read and the output written.
static hetra_status plan(hetra_reduction *job, const hetra_operands *operands) {
  HETRA_TRY(hetra_host_row_kernel(&job->kernel));
  hetra_description *call = &job->call.description;
  int64_t bytes = call->rows * call->columns * job->input.element_size;
  if (call->algorithm == HETRA_ALGORITHM_AUTO) {
    call->algorithm = (uint8_t)faster_algorithm(job, bytes);
  }
  // Without a norm the rows can be joined into one, which takes fewer calls of the kernel.
  if (!job->stages.gamma.data && job->input.data && hetra_rows_can_join(&job->input) &&
      hetra_rows_can_join(&job->output)) {
    hetra_rows_join(&job->input);
    hetra_rows_join(&job->output);
  }
  job->zero_copy_offset = zero_copy_offset_of(job, operands, bytes);
  job->non_temporal = wants_non_temporal(job, bytes);
  return HETRA_OK;
}

hetra_status hetra_reduction_submit(hetra_group *group, const hetra_fused *call,
                                    hetra_stream *stream) {
  hetra_reduction job;
  init_job(&job, group, &call->description, call->input, call->output);
  const hetra_moe *moe = &call->moe;
  job.mixes = moe->experts;
  if (job.mixes) {
    hetra_moe_rows_init(&job.moe, moe->experts, moe->index_map, moe->weights, moe->addend);
  }
  if (call->norm.gamma) init_norm(&job, call);
  HETRA_TRY(plan(&job, &call->operands));
  return hetra_call_submit(&job.call, sizeof job, &call->operands, stream);
}

hetra_status hetra_reduction_submit_plain(hetra_group *group, const hetra_operands *operands,
                                          hetra_operator combiner, hetra_stream *stream) {
  const hetra_view *input = operands->list[0].view;
  hetra_description description = hetra_description_of(HETRA_COLLECTIVE_ALL_REDUCE, input);
  description.combiner = (uint8_t)combiner;
  hetra_reduction job;
  init_job(&job, group, &description, input, operands->list[1].view);
  HETRA_TRY(plan(&job, operands));
  return hetra_call_submit(&job.call, sizeof job, operands, stream);
}
