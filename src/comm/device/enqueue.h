// One collective on devices while it is being enqueued. It hides the method by which bytes move.
//
// A call is a series of rounds. In each, a rank's device fills an outbox and the exchange then
// gives the terms: the places where that device can read each rank's cell. An outbox is one cell
// for all who want it, or is divided into one for each rank. A peer's term is valid until the next
// exchange begins, and this rank's own until the one after that.
#ifndef HETRA_COMM_DEVICE_ENQUEUE_H
#define HETRA_COMM_DEVICE_ENQUEUE_H

#include "comm/device/host_barrier.h"
#include "comm/group/fused_call.h"
#include "hetra/memory.h"

// A call's plan is the same on all ranks, except that uneven calls' `longest` may differ.
typedef struct hetra_enqueue_plan {
  hetra_description description;
  bool divides;     // some round has a divided outbox
  int64_t unit;     // bytes that a piece keeps together
  int64_t longest;  // bytes of the longest part
  int64_t rounds_per_piece;
  const hetra_traffic *whole;  // the whole call's, if it is uneven
  const hetra_fused *sharded;  // the call, if the ranks must agree on its parameters
} hetra_enqueue_plan;

typedef struct hetra_enqueue {
  hetra_stream *stream;
  int32_t rank, size;
  int64_t piece;   // the most bytes of a part that one round moves: whole units
  int64_t pieces;  // at least 1

  // The rest is private to enqueue.c.
  hetra_group *group;
  hetra_device_comm *comm;
  struct hetra_window *window;  // if the call uses peer memory
  hetra_description description;
  hetra_method method;
  bool capturing, closes;
  uint64_t sequence;  // 0 until a task is queued
  int64_t rounds_left, cell, half_bytes;
  int32_t half;
  hetra_term base;  // of two halves, and then a receive buffer unless they are a window's
  hetra_allocation scratch, pinned;
  const hetra_fused *sharded;
  hetra_allocation parameters;  // pinned: its scale factor, and then its gamma
} hetra_enqueue;

typedef struct hetra_round {
  bool divided;
  hetra_traffic traffic;
  // Zero-copy, for a divided round that hetra_enqueue_allows_zero_copy allows. Peers read this
  // rank's cells straight from `zero_copy_input`, unless that is NULL. This rank's cell lies
  // `input_offset` bytes into any rank's zero-copy input.
  bool is_zero_copy;
  const hetra_view *zero_copy_input;
  int64_t input_offset;

  // Set by the exchange.
  hetra_term terms[HETRA_MAX_DEVICE_RANKS];
  hetra_view shifts;  // for HETRA_KERNEL_REDUCE, in a zero-copy round
} hetra_round;

// Locks the group. If this succeeds, make exactly the planned rounds and then call
// hetra_enqueue_end.
HETRA_MUST_CHECK hetra_status hetra_enqueue_begin(hetra_enqueue *enqueue, hetra_group *group,
                                                  hetra_device_comm *comm,
                                                  const hetra_enqueue_plan *plan,
                                                  hetra_stream *stream);

// Where the next round's cell for `rank` goes. An undivided outbox is rank 0's.
hetra_term hetra_enqueue_outbox(const hetra_enqueue *enqueue, int32_t rank);

// Whether rounds can be zero-copy, which is the same on every rank; and whether peers can read
// `view` in place.
bool hetra_enqueue_allows_zero_copy(const hetra_enqueue *enqueue);
bool hetra_enqueue_can_zero_copy(const hetra_enqueue *enqueue, const hetra_view *view);

HETRA_MUST_CHECK hetra_status hetra_enqueue_exchange(hetra_enqueue *enqueue, hetra_round *round);

// Returns `status`, which is that of the rounds. A failure once the peers may be waiting is the
// group's.
HETRA_MUST_CHECK hetra_status hetra_enqueue_end(hetra_enqueue *enqueue, hetra_status status);

#endif
