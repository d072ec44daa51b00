// One lane's pass through a reduction: how terms reach the rank that sums them, and what becomes of
// the sums. The algorithms only decide who sums what. Ranges count the input's elements.
//
// A rank's terms are staged in its slot, unless it lends them: peers then read its workspace
// buffer. Where the group may lend, each rank chooses for itself, and says so in the first step.
//
// Where slots swap, the last reading of a peer's slot is told what this rank will offer `next`, and
// leaves that behind it line by line. Fetching from memory then overlaps with fetching from the
// peer.
#ifndef HETRA_COMM_CPU_FLOW_H
#define HETRA_COMM_CPU_FLOW_H

#include "comm/cpu/reduction.h"

typedef struct hetra_flow {
  const hetra_reduction *job;
  hetra_channel *channel;
  int32_t shares;  // into which the ranks split a piece: 1 if each sums all of it
  int64_t share;   // the most elements that a rank sums in a step
  int64_t grain;   // shares are made of these: whole rows if they can be, else cache lines
  bool whole_rows;
  bool norm_to_outbox;  // hetra_flow_sum leaves the norm in the outbox too
  int64_t staged;       // elements of the next offer that are in the outbox already

  // Elements below `hinted` have a successor, `ahead` further on, that is worth prefetching.
  int64_t ahead, hinted;

  bool awaits_loans;  // until the first step has told of them
  int32_t lenders;
  char *lent[HETRA_MAX_GROUP_SIZE];  // if there are any: each rank's input, or NULL
} hetra_flow;

// `has_rows` says that there are enough rows to share them out whole.
void hetra_flow_begin(hetra_flow *flow, hetra_channel *channel, const hetra_reduction *job,
                      int32_t shares, bool has_rows);

// Offers this rank's terms to `peer`, which may be this rank; or, if there is one share, to
// HETRA_EVERY_PEER.
void hetra_flow_offer(hetra_flow *flow, int32_t peer, hetra_range range);

// Offers every peer this rank's rows of a sharded residual, in a call that has one piece.
void hetra_flow_offer_residual(const hetra_flow *flow);

// Takes the lines that hold them, where slots swap.
void hetra_flow_prefetch_residual(const hetra_flow *flow);

// Posts this rank's offers, and waits for the terms that are offered to it. They take no step if
// all are lent.
void hetra_flow_post_terms(hetra_flow *flow);
HETRA_MUST_CHECK hetra_status hetra_flow_await_terms(hetra_flow *flow);

#define HETRA_NOTHING_NEXT ((hetra_range){0, 0})

// Sums those terms, and takes the sums through the rest of the pipeline.
void hetra_flow_sum(hetra_flow *flow, hetra_range range, hetra_range next);

// The same, leaving the sums in the outbox too.
void hetra_flow_sum_for_all(hetra_flow *flow, hetra_range range);

// Takes the sums that a peer posted through the rest of the pipeline.
void hetra_flow_finish(hetra_flow *flow, hetra_range range, char *posted, hetra_range next);

// Normalises the rows that came in parts and whose last part is in the range.
void hetra_flow_finish_rows(const hetra_flow *flow, hetra_range range);

// Copies elements that a peer posted to their place.
void hetra_flow_collect(hetra_flow *flow, const hetra_rows *rows, hetra_range range, char *posted,
                        hetra_range next);

// A step must have been taken since this rank last read lent terms.
HETRA_MUST_CHECK hetra_status hetra_flow_end(const hetra_flow *flow);

#endif
