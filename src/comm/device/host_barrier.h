// The host's part in a call on devices: tasks that meet the peers when the stream gets to them.
//
// The stream has finished its earlier work by then, and does no more until the task ends. So once
// the ranks have met, each device may read what the others have written; and a task that fails lets
// its stream go on, where a wait on the device for a dead peer would not.
#ifndef HETRA_COMM_DEVICE_HOST_BARRIER_H
#define HETRA_COMM_DEVICE_HOST_BARRIER_H

#include "comm/device/comm.h"

// For each rank, the bytes that go to it and that come from it.
typedef struct hetra_traffic {
  int64_t sends[HETRA_MAX_DEVICE_RANKS], receives[HETRA_MAX_DEVICE_RANKS];
} hetra_traffic;

typedef struct hetra_host_barrier {
  hetra_call call;
  hetra_device_comm *comm;
  hetra_traffic traffic;

  // The first task of a sharded call compares these. Their memory is pinned, and `scale_factor`
  // replaces theirs unless it is NULL.
  bool compares;
  hetra_norm_parameters parameters;
  const float *scale_factor;

  // Staging: pinned memory with a cell for each rank, but only one to send unless it is `divided`.
  char *outgoing, *incoming;
  int64_t cell;
  bool divided;

  // Peers' memory: where this rank's data begin in its window, if they are lent, or else negative.
  // Unless `shifts` is NULL it gets where each rank has this one's cell: `into_loan` from the start
  // of a loan, or else at `into_window`.
  int64_t zero_copy_offset, into_loan, into_window;
  int64_t *shifts;
} hetra_host_barrier;

// Their bodies. The first begins a call that needs it, and checks that uneven traffic matches.
hetra_status hetra_host_barrier_open(hetra_channel *channel, const hetra_call *call);
// Meets for a round, and carries the traffic if it is staged.
hetra_status hetra_host_barrier_round(hetra_channel *channel, const hetra_call *call);
// Keeps step with ranks that have more rounds than this one, until all have finished.
hetra_status hetra_host_barrier_close(hetra_channel *channel, const hetra_call *call);

#endif
