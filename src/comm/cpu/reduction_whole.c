// The message is cut into pieces that fit in cache, and each is finished before the next begins.
//
// One-shot takes one step for a piece: every rank offers it, then sums all the ranks' terms.
// Two-shot takes two: every rank offers the shares that are not its own, sums its own share into
// its next slot, and then collects everyone's sums. Either way the last reading of another rank's
// data feeds the row kernel directly, so the later stages cost no extra pass over memory.
//
// A sharded call comes here if it is too small to be worth a second step. Each rank then offers its
// residual beside its terms.
#include "comm/cpu/flow.h"

static_assert(HETRA_LARGEST_SHARDED_ONE_SHOT < HETRA_TEAM_BYTES, "such a call must have one lane");

static hetra_status one_shot(hetra_flow *flow, hetra_range piece, hetra_range next) {
  const hetra_reduction *job = flow->job;
  hetra_flow_offer(flow, HETRA_EVERY_PEER, piece);
  if (job->sharded) hetra_flow_offer_residual(flow);
  hetra_flow_post_terms(flow);
  HETRA_TRY(hetra_flow_await_terms(flow));
  if (job->sharded && !job->owned.count) hetra_flow_prefetch_residual(flow);
  hetra_flow_sum(flow, piece, next);
  // The owner reads less than its peer, so it has time to fetch the lines for another such call.
  if (job->sharded && job->owned.count) hetra_flow_prefetch_residual(flow);
  return HETRA_OK;
}

static hetra_range share_of(const hetra_flow *flow, hetra_range piece, int32_t rank) {
  uint32_t grains = (uint32_t)(piece.count + flow->grain - 1) / (uint32_t)flow->grain;
  int64_t first = grains * (uint32_t)rank / (uint32_t)flow->shares * flow->grain;
  int64_t end = grains * (uint32_t)(rank + 1) / (uint32_t)flow->shares * flow->grain;
  return (hetra_range){piece.first + first, hetra_min(end, piece.count) - first};
}

static hetra_status two_shot(hetra_flow *flow, hetra_range piece, hetra_range next) {
  hetra_channel *channel = flow->channel;
  for (int32_t peer = 0; peer < channel->size; peer++) {
    hetra_flow_offer(flow, peer, share_of(flow, piece, peer));
  }
  hetra_flow_post_terms(flow);
  HETRA_TRY(hetra_flow_await_terms(flow));
  hetra_flow_sum_for_all(flow, share_of(flow, piece, channel->rank));
  HETRA_TRY(hetra_channel_exchange(channel));

  // Each rank starts with a different peer, so that they do not all pull from one core.
  for (int32_t i = 1; i < channel->size; i++) {
    int32_t peer = (channel->rank + i) % channel->size;
    hetra_flow_finish(flow, share_of(flow, piece, peer), hetra_channel_inbox(channel, peer),
                      share_of(flow, next, peer));
  }
  return HETRA_OK;
}

// This lane's elements: whole rows if there is a norm, and otherwise whole cache lines.
static hetra_range portion_of(const hetra_channel *channel, const hetra_reduction *job) {
  int64_t total = job->input.length * job->input.count;
  if (channel->lanes == 1 || total == 0) return (hetra_range){0, total};
  int64_t unit = job->stages.gamma.data ? job->input.length : HETRA_CACHE_LINE;
  hetra_range units = hetra_channel_portion(channel, hetra_divide_up(total, unit));
  int64_t first = hetra_min(units.first * unit, total);
  return (hetra_range){first, hetra_min(units.count * unit, total - first)};
}

hetra_status hetra_reduce_whole(hetra_channel *channel, const hetra_reduction *job) {
  hetra_range portion = portion_of(channel, job);
  if (portion.count == 0) return hetra_channel_exchange(channel);
  int32_t shares = job->call.description.algorithm == HETRA_ALGORITHM_TWO_SHOT ? channel->size : 1;
  hetra_flow flow;
  hetra_flow_begin(&flow, channel, job, shares, portion.count / shares >= job->input.length);
  int64_t most = flow.share * shares, end = portion.first + portion.count;
  for (hetra_range piece = {portion.first, hetra_min(most, portion.count)}, next; piece.count;
       piece = next) {
    next.first = piece.first + piece.count;
    next.count = hetra_min(most, end - next.first);
    HETRA_TRY(shares > 1 ? two_shot(&flow, piece, next) : one_shot(&flow, piece, next));
    hetra_flow_finish_rows(&flow, piece);
  }
  if (shares == 1 && flow.lenders) HETRA_TRY(hetra_channel_exchange(channel));
  return hetra_flow_end(&flow);
}
