// The collectives' arguments: checked, and turned into a routing or a reduction.
#include "comm/collectives.h"

#include "comm/cpu/reduction.h"
#include "comm/cpu/routing.h"
#include "comm/device/calls.h"

hetra_status hetra_barrier(hetra_group *group, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  HETRA_TRY(hetra_stream_resolve(&stream));
  HETRA_TRY(hetra_stream_refuse_capture(stream, "a barrier"));
  hetra_call call = {group, {.collective = HETRA_COLLECTIVE_BARRIER}, .body = hetra_call_agree};
  return hetra_call_submit(&call, sizeof call, NULL, stream);
}

// ---- Checks

// A call as it was made. Checking it lists its views in `operands`, the input first.
typedef struct request {
  hetra_collective collective;
  hetra_side input, output;
  int32_t root;
  hetra_operator combiner;
} request;

static bool is_defined(hetra_operator combiner, hetra_dtype dtype) {
  if (dtype == HETRA_F64 || hetra_dtype_is_arithmetic(dtype)) return combiner <= HETRA_MAXIMUM;
  if (dtype == HETRA_BOOL) return combiner != HETRA_AVERAGE;
  return dtype >= HETRA_I8 && dtype <= HETRA_U64;
}

static hetra_status check_combiner(hetra_operator combiner, const hetra_view *input) {
  if ((uint32_t)combiner > HETRA_BIT_XOR) {
    return HETRA_INVALID("combiner is %d, which is not an operator", combiner);
  }
  hetra_dtype dtype = input->dtype;
  if (is_defined(combiner, dtype)) return HETRA_OK;
  return HETRA_INVALID("combiner is the %s, which is not defined for input's dtype, %s",
                       hetra_operator_name(combiner), hetra_dtype_name(dtype));
}

// Checks that `whole` can be cut as asked, and finds this rank's part of it.
static hetra_status find_own_part(const hetra_channel *channel, const hetra_operand *whole,
                                  const int64_t *counts, const char *name, hetra_range *own) {
  int64_t elements = whole->extent.count, total = 0;
  if (!counts) {
    int64_t each = elements / channel->size;
    *own = (hetra_range){channel->rank * each, each};
    if (each * channel->size == elements) return HETRA_OK;
    return HETRA_INVALID("%s is %s, which has no %d equal parts", whole->name,
                         hetra_view_describe(whole->view).text, channel->size);
  }
  for (int32_t rank = 0; rank < channel->size; rank++) {
    if (rank == channel->rank) *own = (hetra_range){total, counts[rank]};
    if (counts[rank] < 0 || counts[rank] > elements) {
      return HETRA_INVALID("%s[%d] is %" PRId64 ", and %s is %s", name, rank, counts[rank],
                           whole->name, hetra_view_describe(whole->view).text);
    }
    if (!hetra_add(total, counts[rank], &total)) total = INT64_MAX;
  }
  if (total == elements) return HETRA_OK;
  return HETRA_INVALID("%s add up to %" PRId64 " elements, but %s is %s", name, total, whole->name,
                       hetra_view_describe(whole->view).text);
}

// For a call that cuts one view. Tells whether the other is this rank's own part of it.
static hetra_status check_part(const hetra_channel *channel, const hetra_operand *whole,
                               const int64_t *counts, const hetra_operand *part, bool *in_place) {
  hetra_range own = {0};
  HETRA_TRY(find_own_part(channel, whole, counts, "counts", &own));
  if (part->extent.count != own.count) {
    return HETRA_INVALID("%s is %s, but rank %d's part of %s, %s, has %" PRId64 " elements",
                         part->name, hetra_view_describe(part->view).text, channel->rank,
                         whole->name, hetra_view_describe(whole->view).text, own.count);
  }
  *in_place = whole->extent.dense && part->extent.dense && part->view->data &&
              hetra_device_equal(whole->view->device, part->view->device) &&
              (part->view->data == whole->view->data ||
               hetra_device_is_host_accessible(whole->view->device)) &&
              (uintptr_t)part->view->data + (uint64_t)part->extent.begin ==
                  (uintptr_t)whole->view->data +
                      (uint64_t)(whole->extent.begin + own.first * whole->extent.element_size);
  return HETRA_OK;
}

// For a call that cuts both. Whether uneven parts match is for the ranks to find out together.
static hetra_status check_wholes(const hetra_channel *channel, const request *r,
                                 const hetra_operand *input, const hetra_operand *output) {
  hetra_range sent = {0}, received = {0};
  HETRA_TRY(find_own_part(channel, input, r->input.counts, "input_counts", &sent));
  HETRA_TRY(find_own_part(channel, output, r->output.counts, "output_counts", &received));
  if (r->input.counts || sent.count == received.count) return HETRA_OK;
  return HETRA_INVALID("output is %s; it must have as many elements as input, %s",
                       hetra_view_describe(output->view).text,
                       hetra_view_describe(input->view).text);
}

// Adds the output to `operands`, which has the input.
static hetra_status check_output(const hetra_channel *channel, const request *r,
                                 hetra_operands *operands) {
  bool cuts_input = r->input.cut == HETRA_CUT_PARTS, cuts_output = r->output.cut == HETRA_CUT_PARTS;
  if (!cuts_input && !cuts_output) {
    return hetra_operands_add_like_first(operands, "output", r->output.view, HETRA_WRITE);
  }
  // At first by itself, since it may be allowed to overlap the input.
  hetra_operands alone;
  alone.count = 0;
  HETRA_TRY(hetra_operands_add(&alone, "output", r->output.view, HETRA_WRITE));
  const hetra_operand *input = operands->list, *output = alone.list;
  if (output->view->dtype != input->view->dtype) {
    return HETRA_INVALID("output is %s; it must have the dtype of input, %s",
                         hetra_view_describe(output->view).text,
                         hetra_view_describe(input->view).text);
  }
  bool in_place = false;
  HETRA_TRY(!cuts_output  ? check_part(channel, input, r->input.counts, output, &in_place)
            : !cuts_input ? check_part(channel, output, r->output.counts, input, &in_place)
                          : check_wholes(channel, r, input, output));
  if (!in_place) return hetra_operands_add(operands, "output", output->view, HETRA_WRITE);
  operands->list[operands->count++] = *output;
  return HETRA_OK;
}

static hetra_status check(const hetra_channel *channel, const request *r,
                          hetra_operands *operands) {
  if (r->root < 0 || r->root >= channel->size) {
    return HETRA_INVALID("root is %d; the group has ranks 0 to %d", r->root, channel->size - 1);
  }
  bool one_buffer = r->collective == HETRA_COLLECTIVE_BROADCAST;
  operands->count = 0;
  if (!r->input.cut) {
    return hetra_operands_add(operands, one_buffer ? "buffer" : "output", r->output.view,
                              HETRA_WRITE);
  }
  // Where both sides are uneven, a part could be overwritten before it had been sent.
  hetra_access access = r->input.counts && r->output.counts ? HETRA_READ_ONLY : HETRA_READ;
  HETRA_TRY(hetra_operands_add(operands, one_buffer ? "buffer" : "input", r->input.view, access));
  if (hetra_combines(r->collective)) HETRA_TRY(check_combiner(r->combiner, r->input.view));
  return r->output.cut ? check_output(channel, r, operands) : HETRA_OK;
}

// Ranks must agree on the shape of a view that all of them have and that is not cut. Of a whole
// they need agree only on the number of elements, and on uneven counts they agree later.
static hetra_description describe(const request *r, const hetra_operands *operands) {
  bool by_input = r->input.cut && r->input.cut != HETRA_CUT_PARTS;
  hetra_description call =
      hetra_description_of(r->collective, by_input ? r->input.view : r->output.view);
  if (r->input.counts || r->output.counts) {
    call.rows = call.columns = HETRA_UNEVEN;
  } else if (r->collective == HETRA_COLLECTIVE_ALL_TO_ALL) {
    call.rows = 1;
    call.columns = operands->list[0].extent.count;
  }
  call.root = r->root;
  call.combiner = (uint8_t)r->combiner;
  return call;
}

static hetra_status submit(hetra_group *group, const request *r, hetra_stream *stream) {
  hetra_operands operands;
  HETRA_TRY(check(&group->channel, r, &operands));
  bool on_device = hetra_is_on_device(&operands);
  if (r->collective == HETRA_COLLECTIVE_ALL_REDUCE && !on_device) {
    return hetra_reduction_submit_plain(group, &operands, r->combiner, stream);
  }
  hetra_routing routing = {describe(r, &operands), r->input, r->output};
  return (on_device ? hetra_device_collective : hetra_routing_submit)(group, &routing, &operands,
                                                                      stream);
}

// ---- The calls

static hetra_side everyone(const hetra_view *view) {
  return (hetra_side){HETRA_CUT_EVERYONE, view};
}
static hetra_side root_alone(const hetra_view *view) { return (hetra_side){HETRA_CUT_ROOT, view}; }

static hetra_side parts(const hetra_view *view, const int64_t *counts) {
  return (hetra_side){HETRA_CUT_PARTS, view, counts};
}

static hetra_side only_if(bool condition, hetra_side side) {
  return condition ? side : (hetra_side){HETRA_CUT_NOTHING};
}

hetra_status hetra_broadcast(hetra_group *group, const hetra_view *buffer, int32_t root,
                             hetra_stream *stream) {
  HETRA_REQUIRE(group);
  bool is_root = root == group->channel.rank;
  request r = {HETRA_COLLECTIVE_BROADCAST, only_if(is_root, everyone(buffer)),
               only_if(!is_root, root_alone(buffer)), root};
  return submit(group, &r, stream);
}

hetra_status hetra_all_gather(hetra_group *group, const hetra_view *input, const hetra_view *output,
                              hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = {HETRA_COLLECTIVE_ALL_GATHER, everyone(input), parts(output, NULL)};
  return submit(group, &r, stream);
}

hetra_status hetra_all_gather_uneven(hetra_group *group, const hetra_view *input,
                                     const hetra_view *output, const int64_t *counts,
                                     hetra_stream *stream) {
  HETRA_REQUIRE(group);
  HETRA_REQUIRE(counts);
  request r = {HETRA_COLLECTIVE_ALL_GATHER, everyone(input), parts(output, counts)};
  return submit(group, &r, stream);
}

hetra_status hetra_gather(hetra_group *group, const hetra_view *input, const hetra_view *output,
                          int32_t root, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = {HETRA_COLLECTIVE_GATHER, root_alone(input),
               only_if(root == group->channel.rank, parts(output, NULL)), root};
  return submit(group, &r, stream);
}

hetra_status hetra_scatter(hetra_group *group, const hetra_view *input, const hetra_view *output,
                           int32_t root, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = {HETRA_COLLECTIVE_SCATTER, only_if(root == group->channel.rank, parts(input, NULL)),
               root_alone(output), root};
  return submit(group, &r, stream);
}

hetra_status hetra_all_to_all(hetra_group *group, const hetra_view *input, const hetra_view *output,
                              hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = {HETRA_COLLECTIVE_ALL_TO_ALL, parts(input, NULL), parts(output, NULL)};
  return submit(group, &r, stream);
}

hetra_status hetra_all_to_all_uneven(hetra_group *group, const hetra_view *input,
                                     const int64_t *input_counts, const hetra_view *output,
                                     const int64_t *output_counts, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  HETRA_REQUIRE(input_counts);
  HETRA_REQUIRE(output_counts);
  request r = {HETRA_COLLECTIVE_ALL_TO_ALL, parts(input, input_counts),
               parts(output, output_counts)};
  return submit(group, &r, stream);
}

static request all_reduce(const hetra_view *input, const hetra_view *output,
                          hetra_operator combiner) {
  return (request){HETRA_COLLECTIVE_ALL_REDUCE, everyone(input), everyone(output),
                   .combiner = combiner};
}

hetra_status hetra_check_all_reduce(const hetra_group *group, const hetra_view *input,
                                    const hetra_view *output, hetra_operator combiner,
                                    hetra_operands *operands, hetra_description *description) {
  request r = all_reduce(input, output, combiner);
  HETRA_TRY(check(&group->channel, &r, operands));
  *description = describe(&r, operands);
  return HETRA_OK;
}

hetra_status hetra_all_reduce(hetra_group *group, const hetra_view *input, const hetra_view *output,
                              hetra_operator combiner, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = all_reduce(input, output, combiner);
  return submit(group, &r, stream);
}

hetra_status hetra_reduce(hetra_group *group, const hetra_view *input, const hetra_view *output,
                          hetra_operator combiner, int32_t root, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = {HETRA_COLLECTIVE_REDUCE, root_alone(input),
               only_if(root == group->channel.rank, everyone(output)), root, combiner};
  return submit(group, &r, stream);
}

hetra_status hetra_reduce_scatter(hetra_group *group, const hetra_view *input,
                                  const hetra_view *output, hetra_operator combiner,
                                  hetra_stream *stream) {
  HETRA_REQUIRE(group);
  request r = {HETRA_COLLECTIVE_REDUCE_SCATTER, parts(input, NULL), everyone(output),
               .combiner = combiner};
  return submit(group, &r, stream);
}

hetra_status hetra_reduce_scatter_uneven(hetra_group *group, const hetra_view *input,
                                         const int64_t *counts, const hetra_view *output,
                                         hetra_operator combiner, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  HETRA_REQUIRE(counts);
  request r = {HETRA_COLLECTIVE_REDUCE_SCATTER, parts(input, counts), everyone(output),
               .combiner = combiner};
  return submit(group, &r, stream);
}
