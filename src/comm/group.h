// A group is a channel, and the order in which calls get to use it.
#ifndef HETRA_COMM_GROUP_H
#define HETRA_COMM_GROUP_H

#include "comm/team.h"

// Where a group or a workspace keeps what joins its ranks' devices; see device/fabric.h.
typedef struct hetra_fabric_slot {
  hetra_object_lock lock;
  struct hetra_fabric *fabric;
  bool opening, opened, vacated;
} hetra_fabric_slot;

struct hetra_group {
  hetra_references references;
  atomic_bool submitting;     // a thread is making a call; guards `made`
  uint64_t made;              // calls so far
  _Atomic uint64_t finished;  // of those; storing it hands the channel to the next
  hetra_eventcount turn;
  struct {
    _Atomic uint64_t begun, ended, failed;
    hetra_eventcount bell;
  } work;  // see queued.h
  hetra_teams teams;
  hetra_fabric_slot fabric;
  hetra_channel channel;
  // Those of the ranks' segments, once buffers.c needs them.
  _Atomic(struct hetra_annex *) annexes[HETRA_MAX_GROUP_SIZE];
};

// Collective. Another group of the same ranks and options, which fails when `group` does. The
// caller keeps `group` alive for as long.
HETRA_MUST_CHECK hetra_status hetra_group_duplicate(hetra_group *group, hetra_group **duplicate);

// Fills in the fields that `given`, which may be NULL, is too old to have.
HETRA_MUST_CHECK hetra_status hetra_group_options_read(const hetra_group_options *given,
                                                       hetra_group_options *options);

// Reads the options of a rank that is about to form a group. If they or `group` are refused, the
// rank still takes part, to tell the others so that they do not wait.
hetra_forming hetra_group_prepare(hetra_seat seat, const hetra_channel *parent,
                                  const hetra_group_options *options, hetra_group **group);

// Fails unless a group can have this size and this rank.
HETRA_MUST_CHECK hetra_status hetra_group_check_rank(int32_t rank, int32_t size);

// Fails unless one host can have this many of a group's ranks.
HETRA_MUST_CHECK hetra_status hetra_group_check_one_host(int32_t size);

#endif
