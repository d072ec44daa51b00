// Bootstrap: how ranks find each other and open a channel. local.h has the exchange within a host,
// and net.h the one between hosts.
#ifndef HETRA_COMM_BOOTSTRAP_BOOTSTRAP_H
#define HETRA_COMM_BOOTSTRAP_BOOTSTRAP_H

#include "comm/bootstrap/identity.h"
#include "comm/group/group.h"

// What a rank brings to the forming of a channel.
typedef struct hetra_bootstrap {
  hetra_rank_info info;
  hetra_channel_options options;
  int64_t timeout;
  // A rank that has failed already still comes, to say so with this thread's message.
  hetra_status prepared;
  // Either may be NULL. The loss of a member of the parent ends the meeting.
  const hetra_channel *parent;
  struct hetra_link *link;  // for a group without a parent
} hetra_bootstrap;

// Meets the other ranks. Close the channel whether or not this succeeds.
HETRA_MUST_CHECK hetra_status hetra_channel_open(hetra_channel *channel,
                                                 const hetra_bootstrap *bootstrap);

// Collective. Another group of the same ranks and options, which fails when `group` does. The
// caller keeps `group` alive for as long.
HETRA_MUST_CHECK hetra_status hetra_group_duplicate(hetra_group *group, hetra_group **duplicate);

// Fills in the fields that `given`, which may be NULL, is too old to have.
HETRA_MUST_CHECK hetra_status hetra_group_options_read(const hetra_group_options *given,
                                                       hetra_group_options *options);

// Reads the options of a rank that is about to form a group. If they or `group` are refused, the
// rank still takes part, to tell the others so that they do not wait.
hetra_bootstrap hetra_group_prepare(hetra_rank_info info, const hetra_channel *parent,
                                    const hetra_group_options *options, hetra_group **group);

// Fails unless a group can have this size and this rank.
HETRA_MUST_CHECK hetra_status hetra_group_check_rank(int32_t rank, int32_t size);

// Fails unless one host can have this many of a group's ranks.
HETRA_MUST_CHECK hetra_status hetra_group_check_one_host(int32_t size);

#endif
