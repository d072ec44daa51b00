#include "comm/cpu/flow.h"

#include "comm/group/buffers.h"
#include "comm/sync/health.h"

#define LINE 64  // as a core fetches them; HETRA_CACHE_LINE allows for pairs

void hetra_flow_begin(hetra_flow *flow, hetra_channel *channel, const hetra_reduction *job,
                      int32_t shares, bool has_rows) {
  // Sizes are powers of two, and a one-token call would notice the divisions.
  int shift = __builtin_ctzll((uint64_t)job->input.element_size);
  uint32_t room = (uint32_t)(HETRA_SLOT_BYTES >> shift);
  // A rank does not stage its own share, but two-shot goes over that twice and wants it in cache.
  if (shares > 1) room /= (uint32_t)shares - job->sharded;
  if (job->mixes) room = (uint32_t)hetra_min(room, HETRA_SCRATCH_BYTES >> shift);
  flow->job = job;
  flow->channel = channel;
  flow->shares = shares;
  flow->whole_rows = job->stages.gamma.data && has_rows && job->input.length <= room;
  flow->grain = flow->whole_rows ? job->input.length : LINE >> shift;
  flow->share = room - room % (uint32_t)flow->grain;
  flow->ahead = job->sharded ? flow->share : flow->share * shares;
  flow->hinted = job->is_dense ? job->input.length * job->input.count - flow->ahead : 0;
  flow->norm_to_outbox = false;
  flow->staged = 0;
  flow->awaits_loans = hetra_reduction_allows_zero_copy(channel);
  flow->lenders = 0;
}

// ---- Terms

// Where in a slot its owner's terms for `reader` lie. The first reader's are at the start, where
// results go too, so when two ranks swap slots each writes the lines that it has just fetched.
static int64_t place_of(const hetra_flow *flow, int32_t owner, int32_t reader) {
  if (flow->shares == 1) return 0;
  int32_t place = reader > owner ? reader - owner - 1 : reader - owner - 1 + flow->shares;
  return place * flow->share * flow->job->input.element_size;
}

static char *scratch_of(const hetra_channel *channel) {
  return hetra_channel_lane(channel, (uint32_t)channel->rank)->scratch;
}

static void mix(const hetra_reduction *job, hetra_range range, char *packed) {
  int64_t size = job->input.element_size;
  for (hetra_stretch s = hetra_stretch_first(job->input.length, range.first, range.count); s.count;
       hetra_stretch_next(&s)) {
    hetra_moe_rows_mix(&job->moe, job->kernel, s.row, s.column, s.count,
                       (hetra_strip){packed + s.done * size, size});
  }
}

void hetra_flow_offer(hetra_flow *flow, int32_t peer, hetra_range range) {
  const hetra_reduction *job = flow->job;
  hetra_channel *channel = flow->channel;
  // A rank may not look at its slot once it has posted, so it keeps the mixed terms that it sums.
  bool keeps = job->mixes && (peer == channel->rank || peer == HETRA_EVERY_PEER);
  if (keeps) mix(job, range, scratch_of(channel));
  bool is_wanted = peer != channel->rank && channel->size > 1 && range.count > 0;
  if (!is_wanted || job->zero_copy_offset != HETRA_NOT_A_BUFFER) return;

  int64_t place = place_of(flow, channel->rank, peer);
  int64_t bytes = range.count * job->input.element_size;
  char *packed = hetra_channel_outbox(channel) + place;
  if (keeps) {
    memcpy(packed, scratch_of(channel), (size_t)bytes);
  } else if (job->mixes) {
    mix(job, range, packed);
  } else {
    hetra_rows_read(&job->input, range.first + flow->staged, range.count - flow->staged,
                    packed + flow->staged * job->input.element_size);
    flow->staged = 0;
  }
  hetra_channel_publish(channel, peer, place, bytes);
}

// Where in its owner's slot a row's residual lies: beyond the reach of whatever prefetches terms.
static int64_t residual_place(const hetra_reduction *job, int64_t row) {
  return HETRA_SLOT_BYTES / 2 + 2048 + row * job->input.length * job->input.element_size;
}

void hetra_flow_offer_residual(const hetra_flow *flow) {
  const hetra_reduction *job = flow->job;
  hetra_range rows = job->owned;
  if (rows.count == 0) return;
  int64_t size = job->input.element_size, count = rows.count * job->input.length;
  int64_t place = residual_place(job, rows.first);
  char *packed = hetra_channel_outbox(flow->channel) + place;
  if (job->residual_in.data) {
    hetra_rows_read(&job->residual_in, 0, count, packed);
  } else {
    // Adding minus zero changes nothing.
    uint32_t wide = UINT32_C(1) << 31;
    uint16_t narrow = 1 << 15;
    hetra_strip zero = {size == sizeof wide ? (char *)&wide : (char *)&narrow, 0};
    hetra_strip_copy((hetra_strip){packed, size}, zero, count, size);
  }
  hetra_channel_publish(flow->channel, HETRA_EVERY_PEER, place, count * size);
}

void hetra_flow_prefetch_residual(const hetra_flow *flow) {
  const hetra_reduction *job = flow->job;
  if (!hetra_channel_swaps_slots(flow->channel)) return;
  uintptr_t slot = (uintptr_t)hetra_channel_outbox(flow->channel);
  int64_t end = residual_place(job, job->input.count);
  for (int64_t i = residual_place(job, 0); i < end; i += LINE) {
    hetra_prefetch_to_write(slot + (uintptr_t)i);
  }
}

static hetra_status borrow(hetra_flow *flow) {
  hetra_channel *channel = flow->channel;
  const hetra_rows *input = &flow->job->input;
  int64_t bytes = input->count * input->length * input->element_size;
  for (int32_t rank = 0; rank < channel->size; rank++) {
    int64_t zero_copy_offset = rank == channel->rank ? flow->job->zero_copy_offset
                                                     : hetra_channel_flag(channel, rank)->note;
    flow->lent[rank] = NULL;
    if (zero_copy_offset == HETRA_NOT_A_BUFFER) continue;
    hetra_status status = hetra_buffer_address(flow->job->call.group, rank, zero_copy_offset, bytes,
                                               &flow->lent[rank]);
    if (status != HETRA_OK) return hetra_channel_fail(channel, status);
    flow->lenders++;
  }
  return HETRA_OK;
}

void hetra_flow_post_terms(hetra_flow *flow) {
  hetra_channel *channel = flow->channel;
  if (flow->awaits_loans) hetra_channel_set_note(channel, flow->job->zero_copy_offset);
  if (flow->lenders < channel->size) hetra_channel_post(channel);
}

hetra_status hetra_flow_await_terms(hetra_flow *flow) {
  hetra_channel *channel = flow->channel;
  if (flow->lenders == channel->size) return HETRA_OK;
  if (!flow->awaits_loans) return hetra_channel_wait(channel);
  flow->awaits_loans = false;
  HETRA_TRY(hetra_channel_wait(channel));
  return borrow(flow);
}

hetra_status hetra_flow_end(const hetra_flow *flow) {
  if (flow->job->non_temporal) hetra_fence_non_temporal();
  // A lender that gave up has reported it first, and may have rewritten its terms since.
  return flow->lenders > 0 ? hetra_channel_failure(flow->channel) : HETRA_OK;
}

// ---- The pipeline

// Terms for a range, packed and starting at it. NULL stands for this rank's own input.
typedef struct terms {
  char *const *sources;
  int32_t count;
  char *posted;          // one that a peer wrote in a slot, or NULL
  const char *upcoming;  // as much memory again that will be read soon, or NULL
  hetra_range next;
  bool replaced;  // whether the results are written over `posted`
} terms;

static const char *upcoming_input(const hetra_flow *flow, hetra_range range) {
  const hetra_rows *input = &flow->job->input;
  if (range.first >= flow->hinted) return NULL;
  return input->data + (range.first + flow->ahead) * input->element_size;
}

// What follows a source: the next row, while the norm makes its second pass over this one.
static const char *following(const hetra_flow *flow, const char *source) {
  const hetra_rows *input = &flow->job->input;
  return source + (flow->whole_rows ? input->length * input->element_size
                                    : 4 * HETRA_WRITE_PREFETCH_DISTANCE);
}

// Where h is kept for the norm's second pass.
static hetra_strip residual_out(const hetra_reduction *job, int64_t row, int64_t column) {
  return job->residual_out.data
             ? hetra_rows_strip(&job->residual_out, row - job->owned.first, column)
             : hetra_rows_strip(&job->norm_out, row, column);
}

// The stages that need a whole row.
static void bind_norm_outputs(const hetra_reduction *job, int64_t index, hetra_row *row,
                              hetra_row_quant *quant) {
  row->norm = hetra_rows_strip(&job->norm_out, index, 0);
  if (!job->quant.options.format) return;
  *quant = hetra_quant_rows_at(&job->quant, index);
  row->quant = quant;
}

static void bind_outputs(const hetra_flow *flow, hetra_stretch at, hetra_row *row,
                         hetra_row_quant *quant) {
  const hetra_reduction *job = flow->job;
  if (!job->stages.gamma.data) {
    row->sum = hetra_rows_strip(&job->output, at.row, at.column);
    return;
  }
  row->total = hetra_rows_strip(&job->output, at.row, at.column);
  if (flow->whole_rows) bind_norm_outputs(job, at.row, row, quant);
  if (at.row >= job->owned.first && at.row < job->owned.first + job->owned.count) {
    row->residual = hetra_rows_strip(&job->residual_in, at.row - job->owned.first, at.column);
    row->sum = residual_out(job, at.row, at.column);
    return;
  }
  // The row's owner has offered its residual, and keeps h.
  const hetra_channel *channel = flow->channel;
  int32_t owner = (int32_t)(((at.row + 1) * channel->size - 1) / job->input.count);
  int64_t size = job->input.element_size;
  row->residual =
      (hetra_strip){hetra_channel_inbox(channel, owner) + residual_place(job, at.row), size};
  row->sum = row->norm.data
                 ? row->norm
                 : (hetra_strip){scratch_of(channel) + HETRA_LARGEST_SHARDED_ONE_SHOT, size};
}

// Begins to fetch a slot that this rank will fill next, for the kernel to go on; and drops what
// cannot be left in it.
static void prefetch_for_write(const hetra_flow *flow, terms *from, int64_t bytes) {
  if (!hetra_channel_swaps_slots(flow->channel)) from->posted = NULL;
  for (int64_t i = 0; from->posted && i < hetra_min(HETRA_WRITE_PREFETCH_DISTANCE, bytes);
       i += LINE) {
    hetra_prefetch_to_write((uintptr_t)(from->posted + i));
  }
  if (from->posted != hetra_channel_outbox(flow->channel) || !flow->job->is_dense) {
    from->next.count = 0;
  }
}

HETRA_INLINE void hint(hetra_flow *flow, const terms *from, hetra_stretch s, hetra_row *row) {
  const hetra_rows *input = &flow->job->input;
  int64_t offset = s.done * input->element_size;
  row->write_prefetch = from->posted ? from->posted + offset : NULL;
  row->upcoming[0] = from->upcoming ? from->upcoming + offset : NULL;
  if (s.done + s.count <= from->next.count) {
    row->copy_next = input->data + from->next.first * input->element_size + offset;
    row->upcoming[0] = following(flow, row->copy_next);
    flow->staged = s.done + s.count;
  } else {
    // After a long call on AMD's distant cores, a line that was prefetched for writing and not
    // written is slow to write later. So it is copied onto itself.
    bool is_long = input->count * input->length * input->element_size > HETRA_SLOT_BYTES;
    row->copy_next = is_long && !from->replaced ? row->write_prefetch : NULL;
  }
}

static void combine(hetra_flow *flow, hetra_range range, terms *from, char *packed) {
  const hetra_reduction *job = flow->job;
  int64_t size = job->input.element_size;
  prefetch_for_write(flow, from, range.count * size);
  hetra_strip strips[HETRA_MAX_GROUP_SIZE];
  hetra_row_quant quant;
  hetra_row row = job->stages;
  row.sources = strips;
  row.source_count = from->count;
  row.non_temporal = job->non_temporal && !packed && (flow->whole_rows || !job->stages.gamma.data);
  for (hetra_stretch s = hetra_stretch_first(job->input.length, range.first, range.count); s.count;
       hetra_stretch_next(&s)) {
    int64_t offset = s.done * size;
    for (int32_t i = 0; i < from->count; i++) {
      strips[i] = from->sources[i] ? (hetra_strip){from->sources[i] + offset, size}
                                   : hetra_rows_strip(&job->input, s.row, s.column);
    }
    row.length = s.count;
    hint(flow, from, s, &row);
    if (flow->norm_to_outbox) row.second_output = hetra_channel_outbox(flow->channel) + offset;
    if (packed) {
      row.sum = (hetra_strip){packed + offset, size};
    } else {
      bind_outputs(flow, s, &row, &quant);
    }
    if (job->sharded && from->upcoming && row.residual.data) {
      row.upcoming[1] = following(flow, row.residual.data);
    }
    job->kernel(&row);
  }
}

static void sum(hetra_flow *flow, hetra_range range, hetra_range next, char *packed) {
  const hetra_reduction *job = flow->job;
  const hetra_channel *channel = flow->channel;
  char *sources[HETRA_MAX_GROUP_SIZE];
  terms from = {sources, channel->size,
                NULL,    upcoming_input(flow, range),
                next,    packed || flow->norm_to_outbox};
  for (int32_t rank = 0; rank < channel->size; rank++) {
    if (rank == channel->rank) {
      sources[rank] = job->mixes ? scratch_of(channel) : NULL;
    } else if (flow->lenders && flow->lent[rank]) {
      sources[rank] = flow->lent[rank] + range.first * job->input.element_size;
      from.upcoming = following(flow, sources[rank]);
    } else {
      sources[rank] = hetra_channel_inbox(channel, rank) + place_of(flow, rank, channel->rank);
      from.posted = sources[rank];
    }
  }
  // The owner's own terms come from memory, since it did not stage them.
  if (job->sharded && !flow->lenders && job->is_dense && range.count > job->input.length) {
    from.upcoming = following(flow, job->input.data + range.first * job->input.element_size);
  }
  combine(flow, range, &from, packed);
}

void hetra_flow_sum(hetra_flow *flow, hetra_range range, hetra_range next) {
  sum(flow, range, next, NULL);
}

void hetra_flow_sum_for_all(hetra_flow *flow, hetra_range range) {
  // Where slots swap, the sums replace the peer's terms.
  char *sums = hetra_channel_outbox(flow->channel);
  sum(flow, range, HETRA_NOTHING_NEXT, sums);
  combine(flow, range, &(terms){&sums, 1}, NULL);
  hetra_channel_publish(flow->channel, HETRA_EVERY_PEER, 0,
                        range.count * flow->job->input.element_size);
}

// What this rank will stage next, unless it lends.
static const char *upcoming_offer(const hetra_flow *flow, hetra_range range) {
  return flow->job->zero_copy_offset == HETRA_NOT_A_BUFFER ? upcoming_input(flow, range) : NULL;
}

void hetra_flow_finish(hetra_flow *flow, hetra_range range, char *posted, hetra_range next) {
  combine(flow, range, &(terms){&posted, 1, posted, upcoming_offer(flow, range), next}, NULL);
}

void hetra_flow_finish_rows(const hetra_flow *flow, hetra_range range) {
  const hetra_reduction *job = flow->job;
  if (flow->whole_rows || !job->stages.gamma.data) return;
  hetra_row_quant quant;
  hetra_row row = job->stages;
  row.length = job->input.length;
  row.sources = &row.sum;
  row.source_count = 1;
  for (int64_t i = range.first / row.length; i < (range.first + range.count) / row.length; i++) {
    row.sum = residual_out(job, i, 0);
    bind_norm_outputs(job, i, &row, &quant);
    job->kernel(&row);
  }
}

void hetra_flow_collect(hetra_flow *flow, const hetra_rows *rows, hetra_range range, char *posted,
                        hetra_range next) {
  const hetra_reduction *job = flow->job;
  int64_t size = rows->element_size;
  if (rows == &job->quant.codes) {  // bytes, which the kernel does not copy
    hetra_rows_write(rows, range.first, range.count, posted);
    return;
  }
  terms from = {&posted, 1, posted, upcoming_offer(flow, range), next};
  prefetch_for_write(flow, &from, range.count * size);
  hetra_strip source;
  hetra_row row = {.dtype = job->stages.dtype,
                   .sources = &source,
                   .source_count = 1,
                   .non_temporal = job->non_temporal};
  for (hetra_stretch s = hetra_stretch_first(rows->length, range.first, range.count); s.count;
       hetra_stretch_next(&s)) {
    source = (hetra_strip){posted + s.done * size, size};
    row.length = s.count;
    row.sum = hetra_rows_strip(rows, s.row, s.column);
    hint(flow, &from, s, &row);
    job->kernel(&row);
  }
}
