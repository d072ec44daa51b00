// The meeting at which the ranks of one host hand each other their shared memory and lifelines.
//
// One rank is the host, and listens on the venue's socket. With each guest:
//
//   guest  HELLO + its two descriptors      host  WELCOME
//   host   ROSTER + everyone's descriptors  guest READY, once it has attached them
//   host   GO, once all are ready
//
// Either may send FAILED instead, which the host passes on, so all ranks succeed or fail together.
#ifndef HETRA_COMM_BOOTSTRAP_LOCAL_H
#define HETRA_COMM_BOOTSTRAP_LOCAL_H

#include "comm/bootstrap/identity.h"

typedef struct hetra_rank_fds {
  int memory;
  int liveness_pipe;
} hetra_rank_fds;

typedef struct hetra_local_bootstrap {
  hetra_rank_info info;
  const int32_t *names;  // for messages: what each rank is in a group that may have other hosts
  int64_t timeout;
  // If this rank could not prepare, it still comes to say so, with this thread's message.
  hetra_status prepared;
  hetra_rank_fds fds;
  // Closes those, for a rank that has no descriptor left to say so with.
  void (*make_room)(void *context);
  // Takes what it keeps of `all` and sets those to -1.
  hetra_status (*attach)(void *context, const hetra_peer_table *peer_table, hetra_rank_fds *all);
  // Asked at least every slice; a failure ends the meeting.
  hetra_status (*watch)(void *context);
  void *context;
} hetra_local_bootstrap;

HETRA_MUST_CHECK hetra_status hetra_local_bootstrap_run(const hetra_local_bootstrap *local);

#endif
