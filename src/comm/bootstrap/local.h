// The bootstrap within a host, in which ranks exchange their shared memory and liveness pipes.
//
// The root listens on the address's socket. With each client:
//
//   client  HELLO + its two descriptors
//   root    WELCOME
//   root    PEER_TABLE + everyone's descriptors, once all have said HELLO
//   client  READY, once it has attached them
//   root    GO, once all are ready
//
// Either may send FAILED instead, which the root passes on, so all ranks succeed or fail together.
#ifndef HETRA_COMM_BOOTSTRAP_LOCAL_H
#define HETRA_COMM_BOOTSTRAP_LOCAL_H

#include "comm/bootstrap/identity.h"

typedef struct hetra_rank_fds {
  int memory;
  int liveness_pipe;
} hetra_rank_fds;

typedef struct hetra_local_bootstrap {
  hetra_rank_info info;
  const int32_t *names;  // for messages: each local rank's rank in the group
  int64_t timeout;
  // If this rank could not prepare, it still connects, to give the root this thread's message.
  hetra_status prepared;
  hetra_rank_fds fds;
  // Closes `fds`, so that a rank that is out of descriptors can open a socket to report that.
  void (*close_own_fds)(void *context);
  // Maps the peers' memory. It sets each descriptor in `all` that it takes over to -1.
  hetra_status (*attach)(void *context, const hetra_peer_table *peer_table, hetra_rank_fds *all);
  // Called at least every HETRA_WAIT_SLICE. A failure ends the bootstrap.
  hetra_status (*watch)(void *context);
  void *context;
} hetra_local_bootstrap;

HETRA_MUST_CHECK hetra_status hetra_local_bootstrap_run(const hetra_local_bootstrap *local);

#endif
