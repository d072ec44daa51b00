// The bootstrap between ranks that may be on different hosts, over a link.
//
// Each rank sends every other a HELLO with its host id. The ranks of each host then run the local
// bootstrap, and each sends every other READY. One that fails at any point sends a REFUSAL instead,
// which the others pass on, so all ranks succeed or fail together.
#ifndef HETRA_COMM_BOOTSTRAP_NET_H
#define HETRA_COMM_BOOTSTRAP_NET_H

#include "comm/bootstrap/identity.h"
#include "comm/net/link.h"

typedef struct hetra_net_bootstrap {
  const hetra_rank_info *info;
  hetra_link *link;
  uint64_t route;
  int64_t timeout;
  // Called at least every HETRA_WAIT_SLICE: `watch` during the HELLOs, and `watch_later` during the
  // READYs. A failure ends the bootstrap.
  hetra_status (*watch)(void *context), (*watch_later)(void *context);
  void *context;
  int32_t link_peers[HETRA_MAX_GROUP_SIZE];  // of the ranks, on the link

  // From the HELLOs.
  uint64_t host_ids[HETRA_MAX_GROUP_SIZE];
  hetra_address address;  // private to the group

  hetra_status refused;  // by another rank, whose message is the text of `refusal`
  hetra_frame refusal;
} hetra_net_bootstrap;

HETRA_MUST_CHECK hetra_status hetra_net_bootstrap_begin(hetra_net_bootstrap *net);

// Polls the link, and fails if a rank has sent a REFUSAL or is lost.
HETRA_MUST_CHECK hetra_status hetra_net_bootstrap_check(hetra_net_bootstrap *net);

// Sends READY or a REFUSAL, by this rank's `status`, and returns the outcome for all ranks.
HETRA_MUST_CHECK hetra_status hetra_net_bootstrap_end(hetra_net_bootstrap *net,
                                                      hetra_status status);

#endif
