#include "hetra/collectives.h"

#include "base/rows.h"
#include "comm/call.h"

typedef struct transfer {
  hetra_call call;
  hetra_rows input, output;
} transfer;

hetra_status hetra_barrier(hetra_group *group, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  hetra_call call = {group, {.collective = HETRA_COLLECTIVE_BARRIER}, .body = hetra_call_agree};
  return hetra_call_submit(&call, sizeof call, NULL, stream);
}

// The root fills one slot while the others empty the one before.
static hetra_status run_broadcast(hetra_channel *channel, const hetra_call *call) {
  const hetra_rows *buffer = &((const transfer *)call)->input;
  int32_t root = call->description.root;
  int64_t total = buffer->count * buffer->length, first = 0;
  do {
    int64_t count = hetra_min(total - first, HETRA_SLOT_BYTES / buffer->element_size);
    if (channel->rank == root && channel->size > 1) {
      hetra_rows_read(buffer, first, count, hetra_channel_outbox(channel));
    }
    HETRA_TRY(hetra_channel_exchange(channel));
    if (channel->rank != root) {
      hetra_rows_write(buffer, first, count, hetra_channel_inbox(channel, root));
    }
    first += count;
  } while (first < total);
  return HETRA_OK;
}

hetra_status hetra_broadcast(hetra_group *group, const hetra_view *buffer, int32_t root,
                             hetra_stream *stream) {
  HETRA_REQUIRE(group);
  if (root < 0 || root >= group->channel.size) {
    return HETRA_INVALID("root is %d; the group has ranks 0 to %d", root, group->channel.size - 1);
  }
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "buffer", buffer,
                               root == group->channel.rank ? HETRA_READ : HETRA_WRITE));
  transfer job;
  job.call = (hetra_call){group, hetra_description_of(HETRA_COLLECTIVE_BROADCAST, buffer),
                          .body = run_broadcast};
  job.call.description.root = root;
  hetra_rows_init(&job.input, buffer, operands.list[0].extent.element_size);
  return hetra_call_submit(&job.call, offsetof(transfer, output), &operands, stream);
}

static hetra_status run_all_gather(hetra_channel *channel, const hetra_call *call) {
  const transfer *job = (const transfer *)call;
  int64_t total = job->input.count * job->input.length, first = 0;
  do {
    int64_t count = hetra_min(total - first, HETRA_SLOT_BYTES / job->input.element_size);
    hetra_rows_read(&job->input, first, count, hetra_channel_outbox(channel));
    hetra_rows_write(&job->output, channel->rank * total + first, count,
                     hetra_channel_outbox(channel));
    HETRA_TRY(hetra_channel_exchange(channel));
    for (int32_t i = 1; i < channel->size; i++) {
      int32_t rank = (channel->rank + i) % channel->size;
      hetra_rows_write(&job->output, rank * total + first, count,
                       hetra_channel_inbox(channel, rank));
    }
    first += count;
  } while (first < total);
  return HETRA_OK;
}

// Whether the input is this rank's own part of the output.
static bool gathers_in_place(const hetra_operand *output, const hetra_view *input,
                             const hetra_extent *extent, int32_t rank) {
  uintptr_t part = (uintptr_t)hetra_view_address(output->view) +
                   (uintptr_t)(rank * extent->count * extent->element_size);
  return output->extent.dense && extent->dense && (uintptr_t)hetra_view_address(input) == part &&
         hetra_device_equal(input->device, output->view->device);
}

hetra_status hetra_all_gather(hetra_group *group, const hetra_view *input, const hetra_view *output,
                              hetra_stream *stream) {
  HETRA_REQUIRE(group);
  hetra_extent extent;
  HETRA_TRY(hetra_view_check("input", input, &extent));
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, "output", output, HETRA_WRITE));
  int64_t needed;
  if (output->dtype != input->dtype ||
      !hetra_multiply(extent.count, group->channel.size, &needed) ||
      operands.list[0].extent.count != needed) {
    return HETRA_INVALID(
        "output is %s; it must have the dtype and %d times the elements of input, %s",
        hetra_view_describe(output).text, group->channel.size, hetra_view_describe(input).text);
  }
  if (!gathers_in_place(operands.list, input, &extent, group->channel.rank)) {
    HETRA_TRY(hetra_operands_add(&operands, "input", input, HETRA_READ_ONLY));
  }
  transfer job;
  job.call = (hetra_call){group, hetra_description_of(HETRA_COLLECTIVE_ALL_GATHER, input),
                          .body = run_all_gather};
  hetra_rows_init(&job.input, input, extent.element_size);
  hetra_rows_init(&job.output, output, extent.element_size);
  return hetra_call_submit(&job.call, sizeof job, &operands, stream);
}
