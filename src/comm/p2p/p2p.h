// Point-to-point messages, which bypass the channel's steps.
//
// A request is one send or receive in host memory. A rank posts any number to its endpoint, where
// they move on whenever some thread makes progress. A thread that waits for a request does that
// itself, so no other need be woken. While none waits, the endpoint's progress thread does.
#ifndef HETRA_COMM_P2P_P2P_H
#define HETRA_COMM_P2P_P2P_H

#include "base/os/error.h"
#include "base/os/wait.h"
#include "comm/p2p/match.h"
#include "comm/wire/description.h"
#include "hetra/messages.h"
#include "kernel/rows.h"

struct hetra_channel;

typedef struct hetra_endpoint hetra_endpoint;

typedef struct hetra_request {
  // ---- Set before it is posted
  hetra_description what;  // whose `root` is the peer as the caller gave it
  hetra_rows data;
  int64_t timeout;     // 0: the group's
  bool takes_shorter;  // a receive of one row, for which a shorter message will do
  // Called once it has ended, with no lock held. NULL in a request for hetra_p2p_run.
  void (*finish)(struct hetra_request *request);
  bool finishes_in_background;  // on the endpoint's thread, since `finish` may block

  // ---- Its outcome
  hetra_failure *failure;  // NULL, or the caller's to release
  hetra_receipt receipt;   // whose `source` is the peer, as far as that is known

  // ---- Private to the endpoint
  hetra_list pending;
  hetra_match_entry entry;  // in the match table or, by its `queue`, in one of a peer's queues
  bool is_in_table, is_eager, is_accepted;
  uint32_t id;     // of its offer
  uint64_t order;  // of posting
  int64_t moved;   // elements
  int64_t posted_at;
  _Atomic int64_t *outstanding;  // hetra_p2p_run's count of unfinished requests
  struct hetra_request *next_to_finish;
} hetra_request;

static inline bool hetra_request_sends(const hetra_request *request) {
  return request->what.collective == HETRA_COLLECTIVE_SEND;
}

// The channel's endpoint, which the first call makes. It lasts until the channel is closed.
HETRA_MUST_CHECK hetra_status hetra_p2p_endpoint(struct hetra_channel *channel,
                                                 hetra_endpoint **endpoint);

// Destroys the channel's endpoint, if it has one. No request may be pending.
void hetra_p2p_destroy(struct hetra_channel *channel);

// Ends the pending requests now, if the group has just failed or been closed. Keeps this thread's
// message.
void hetra_p2p_notice_trouble(struct hetra_channel *channel);

// Counts the sends from this rank to itself that have been queued and have not ended: a receive
// from any source waits for those even when all other ranks have left.
void hetra_p2p_count_own_sends(hetra_endpoint *self, int32_t change);

// Posts the requests, and returns when all have ended.
void hetra_p2p_run(hetra_endpoint *self, int64_t count, hetra_request *requests);

// Starts the endpoint's thread, unless it has one. hetra_p2p_post needs it.
HETRA_MUST_CHECK hetra_status hetra_p2p_start_thread(hetra_endpoint *self);

// Posts a request without waiting. It may call the `finish` of this request and of others.
void hetra_p2p_post(hetra_endpoint *self, hetra_request *request);

// Makes progress until the condition holds or `limit` has passed. Whoever else makes it true then
// calls hetra_p2p_wake. A limit of 0 does only what the endpoint's thread cannot, and so calls no
// `finish`.
void hetra_p2p_wait(hetra_endpoint *self, hetra_condition condition, void *context, int64_t limit);
void hetra_p2p_wake(hetra_endpoint *self);

#endif
