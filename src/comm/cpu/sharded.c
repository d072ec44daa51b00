// The all-reduce with a sharded residual, in which each rank finishes only the rows that it owns.
//
// A rank works through its rows in batches that fit in cache. It sums a batch and finishes it in
// its own outputs, and then all ranks collect each other's batches. A row that is longer than a
// slot is a batch by itself, and takes several steps to sum and several to collect.
#include "comm/cpu/primitives.h"

// One of the outputs that are whole on every rank. A batch's results are its parts of these, laid
// end to end and sent a slot at a time.
typedef struct output {
  const hetra_rows *rows;  // NULL: the quantiser's scales, taken as bytes
  int64_t length, element_size;
  int64_t begin;  // bytes into a batch's results
} output;

typedef struct schedule {
  hetra_prims prims;
  hetra_description with_checksum;
  int64_t batch;  // the most rows in one
  int64_t done;   // rows that each rank has had in earlier batches
  int64_t result_bytes;
  int32_t output_count;
  output outputs[4];
  hetra_range owned[HETRA_MAX_GROUP_SIZE];  // this lane's part of each rank's rows
} schedule;

static void add_output(schedule *s, const hetra_rows *rows, int64_t length, int64_t element_size) {
  if (rows ? !rows->data : length == 0) return;
  assert(s->output_count < (int32_t)HETRA_COUNT_OF(s->outputs));
  s->outputs[s->output_count++] = (output){rows, length, element_size, s->result_bytes};
  s->result_bytes += hetra_round_up(s->batch * length * element_size, HETRA_CACHE_LINE);
}

static void add_outputs(schedule *s, const hetra_reduction *job) {
  s->result_bytes = s->output_count = 0;
  add_output(s, &job->norm_out, job->input.length, job->input.element_size);
  add_output(s, &job->output, job->input.length, job->input.element_size);
  if (!job->quant.options.format) return;
  add_output(s, &job->quant.codes, job->quant.code_bytes, 1);
  add_output(s, NULL, job->quant.scale_bytes, 1);
}

// A range of a rank's current batch, whose rows have `length` elements: up to `most` elements after
// the first `skipped`.
static hetra_range part_of(const schedule *s, int32_t rank, int64_t length, int64_t skipped,
                           int64_t most) {
  hetra_range owned = s->owned[rank];
  int64_t left = hetra_min(s->batch, owned.count - s->done) * length - skipped;
  if (left <= 0 || most <= 0) return (hetra_range){0, 0};
  return (hetra_range){(owned.first + s->done) * length + skipped, hetra_min(left, most)};
}

// What sum_batch will first put for a rank in the batch after this one.
static hetra_range next_put(const schedule *s, int32_t rank) {
  int64_t length = s->prims.job->input.length, done = s->done + s->batch;
  int64_t rows = hetra_min(s->batch, hetra_max(s->owned[rank].count - done, 0));
  return (hetra_range){(s->owned[rank].first + done) * length,
                       hetra_min(rows * length, s->prims.share)};
}

static hetra_status sum_batch(schedule *s) {
  hetra_prims *prims = &s->prims;
  hetra_channel *channel = prims->channel;
  int64_t length = prims->job->input.length;
  for (int64_t summed = 0; summed < s->batch * length; summed += prims->share) {
    for (int32_t peer = 0; peer < channel->size; peer++) {
      hetra_prims_put(prims, peer, part_of(s, peer, length, summed, prims->share));
    }
    hetra_prims_post(prims);
    // The checksum is taken while the first terms cross, and is compared in the next step.
    bool is_first = channel->lane == 0 && s->done == 0 && summed == 0;
    if (is_first) s->with_checksum = hetra_reduction_with_checksum(prims->job);
    HETRA_TRY(hetra_prims_wait(prims));
    if (is_first) hetra_channel_begin(channel, channel->sequence, &s->with_checksum);
    hetra_range own = part_of(s, channel->rank, length, summed, prims->share);
    hetra_prims_sum(prims, own, HETRA_NOTHING_NEXT);
    hetra_prims_finish_rows(prims, own);
  }
  return HETRA_OK;
}

// The elements of an output in the slot that holds a rank's results from byte `sent` on.
static hetra_range range_in_slot(const schedule *s, const output *p, int32_t rank, int64_t sent,
                                 int64_t *place) {
  *place = hetra_min(hetra_max(p->begin - sent, 0), HETRA_SLOT_BYTES);
  int shift = __builtin_ctzll((uint64_t)p->element_size);
  return part_of(s, rank, p->length, hetra_max(sent - p->begin, 0) >> shift,
                 (HETRA_SLOT_BYTES - *place) >> shift);
}

static void move_scales(const hetra_quant_rows *quant, hetra_range bytes, char *packed,
                        bool sending) {
  for (hetra_stretch s = hetra_stretch_first(quant->scale_bytes, bytes.first, bytes.count); s.count;
       hetra_stretch_next(&s)) {
    hetra_strip fours = hetra_quant_rows_at(quant, s.row).scales;
    for (int64_t i = s.column, end = i + s.count, count; i < end; i += count, packed += count) {
      char *scale = fours.data + i / 4 * fours.step + i % 4;
      count = i % 4 == 0 && end - i >= 4 ? 4 : 1;
      if (count == 4) {
        memcpy(sending ? packed : scale, sending ? scale : packed, 4);
      } else {
        *(sending ? packed : scale) = *(sending ? scale : packed);
      }
    }
  }
}

static void send_results(const schedule *s, int64_t sent) {
  hetra_channel *channel = s->prims.channel;
  for (const output *p = s->outputs; p < s->outputs + s->output_count; p++) {
    int64_t place;
    hetra_range range = range_in_slot(s, p, channel->rank, sent, &place);
    if (range.count == 0) continue;
    char *packed = hetra_channel_outbox(channel) + place;
    if (!p->rows) {
      move_scales(&s->prims.job->quant, range, packed, true);
    } else if (!s->prims.norm_to_outbox || p != s->outputs) {
      hetra_rows_read(p->rows, range.first, range.count, packed);
    }
    hetra_channel_publish(channel, HETRA_EVERY_PEER, place, range.count * p->element_size);
  }
}

static void collect_results(schedule *s, int32_t peer, int64_t sent) {
  bool is_last = sent + HETRA_SLOT_BYTES >= s->result_bytes;
  hetra_range next = is_last ? next_put(s, peer) : HETRA_NOTHING_NEXT;
  for (const output *p = s->outputs; p < s->outputs + s->output_count; p++) {
    int64_t place;
    hetra_range range = range_in_slot(s, p, peer, sent, &place);
    if (range.count == 0) continue;
    char *packed = hetra_channel_peer_slot(s->prims.channel, peer) + place;
    if (p->rows) {
      hetra_prims_collect(&s->prims, p->rows, range, packed, next);
    } else {
      move_scales(&s->prims.job->quant, range, packed, false);
    }
  }
}

static hetra_status exchange_results(schedule *s) {
  hetra_channel *channel = s->prims.channel;
  for (int64_t sent = 0; sent < s->result_bytes; sent += HETRA_SLOT_BYTES) {
    send_results(s, sent);
    HETRA_TRY(hetra_channel_exchange(channel));
    for (int32_t i = 1; i < channel->size; i++) {
      collect_results(s, (channel->rank + i) % channel->size, sent);
    }
  }
  return HETRA_OK;
}

hetra_status hetra_reduce_sharded(hetra_channel *channel, const hetra_reduction *job) {
  schedule s;
  int64_t most = 0;
  for (int32_t rank = 0; rank < channel->size; rank++) {
    hetra_range shard = hetra_shard(job->input.count, rank, channel->size);
    s.owned[rank] = hetra_channel_portion(channel, shard.count);
    s.owned[rank].first += shard.first;
    most = hetra_max(most, s.owned[rank].count);
  }
  if (most == 0) return hetra_channel_exchange(channel);
  hetra_prims_begin(&s.prims, channel, job, channel->size, true);
  s.batch = s.prims.whole_rows ? hetra_min(most, s.prims.share / job->input.length) : 1;
  add_outputs(&s, job);
  s.prims.norm_to_outbox = s.prims.whole_rows && job->norm_out.data;  // it is first, so it fits
  for (s.done = 0; s.done < most; s.done += s.batch) {
    HETRA_TRY(sum_batch(&s));
    HETRA_TRY(exchange_results(&s));
  }
  return hetra_prims_end(&s.prims);
}
