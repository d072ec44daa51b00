// The meeting at which ranks that may be on different hosts form a group over a link.
//
// Each sends every other a HELLO that says where it is. The ranks of each host then hold their own
// rendezvous, and each sends every other READY. One that fails at any point sends a REFUSAL
// instead, which the others pass on, so all ranks succeed or fail together.
#ifndef HETRA_COMM_BOOTSTRAP_NET_H
#define HETRA_COMM_BOOTSTRAP_NET_H

#include "comm/bootstrap/identity.h"
#include "comm/net/link.h"

typedef struct hetra_net_bootstrap {
  const hetra_rank_info *info;
  hetra_link *link;
  uint64_t route;
  int64_t timeout;
  // Asked at least every slice, until all have said HELLO and afterwards. A failure ends it.
  hetra_status (*watch)(void *context), (*watch_later)(void *context);
  void *context;
  int32_t link_peers[HETRA_MAX_GROUP_SIZE];  // of the ranks, on the link

  // From the HELLOs.
  uint64_t host_ids[HETRA_MAX_GROUP_SIZE];
  hetra_address address;  // private to the group

  hetra_status refused;  // by another rank, whose message is the text of `refusal`
  hetra_frame refusal;
} hetra_net_bootstrap;

HETRA_MUST_CHECK hetra_status hetra_net_bootstrap_greet(hetra_net_bootstrap *net);

// Moves the link, and fails if a rank has refused.
HETRA_MUST_CHECK hetra_status hetra_net_bootstrap_check(hetra_net_bootstrap *net);

// Ends the meeting with how it has gone for this rank, and gives how it has gone for all.
HETRA_MUST_CHECK hetra_status hetra_net_bootstrap_conclude(hetra_net_bootstrap *net,
                                                           hetra_status status);

#endif
