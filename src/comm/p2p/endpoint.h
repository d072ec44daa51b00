// The inside of an endpoint. progress.c decides which thread moves its requests on and when to give
// up, protocol.c moves them on, and ending.c ends them. Each calls only those after it. Call these
// functions with the endpoint locked, unless they say otherwise.
#ifndef HETRA_COMM_P2P_ENDPOINT_H
#define HETRA_COMM_P2P_ENDPOINT_H

#include "comm/p2p/p2p.h"
#include "comm/sync/step.h"

typedef struct hetra_p2p_peer {
  // Queues of requests, oldest first.
  hetra_list to_announce;  // sends with their first packet to send, and receives with their accept
  hetra_list to_stream;    // sends that were accepted
  hetra_list to_fill;      // receives that have accepted
  hetra_list to_confirm;   // sends to another host, all of whose packets the link has
  int64_t credit;          // bytes left for eager sends to it
  int64_t owed;            // credit that it has yet to get back
  int64_t streamed_at;     // when data last went either way
  int64_t seen_alive_at;
  bool is_gone;  // it has left, and all that it sent has been read
} hetra_p2p_peer;

struct hetra_endpoint {
  hetra_channel *channel;
  hetra_inbox *inbox;
  hetra_references references;  // the channel's, and the thread's
  _Atomic int32_t own_sends;
  _Atomic uint32_t next_slot;  // of the inbox; stored with the lock held
  atomic_bool has_thread;      // stored with the lock held
  atomic_bool has_work;        // the progress thread has work

  hetra_lock lock;  // over the rest. The link's lock may be taken inside it
  hetra_list pending;
  hetra_list unexpected;  // messages that no receive has matched yet
  hetra_match_table table;
  uint64_t posts;
  uint64_t backlog[HETRA_MAX_GROUP_SIZE / 64];  // a bit for each peer with packets to be sent
  int64_t initial_credit;                       // of each peer

  hetra_failure *failure;  // that ends every request, once there is one
  bool has_salvaged;       // the inbox has been read for the last time
  bool has_lost_a_message;
  hetra_awake_clock clock;
  int64_t now;         // on that clock, as are all times here; read once a pass
  int64_t next_check;  // of the group's health
  int64_t first_deadline;

  int32_t waiters;
  int64_t unwaited;        // pending requests that have a `finish`
  hetra_list handed_over;  // requests whose `finish` is for the thread to call
  hetra_thread thread;
  bool is_parked, is_finishing, is_closed;

  hetra_p2p_peer peers[];
};

// ---- protocol.c

void hetra_protocol_init(hetra_endpoint *self);
void hetra_protocol_destroy(hetra_endpoint *self);

// Begins a request that is in `pending`.
void hetra_protocol_start(hetra_endpoint *self, hetra_request *request);

// Sends what there is room for, but only part of a long message. It signals the inbox if more is
// left.
void hetra_protocol_transmit(hetra_endpoint *self);

// Handles a bounded number of received packets, and at least one if there is any.
void hetra_protocol_receive(hetra_endpoint *self);

// Handles all the packets that had come by now. False if some are behind one that a third rank is
// still writing.
bool hetra_protocol_drain(hetra_endpoint *self);

// For an endpoint that has failed: takes in what was delivered, and then ends the other requests.
void hetra_protocol_wind_down(hetra_endpoint *self);

// Sets `is_gone`, and ends the sends that had gone out to that rank.
void hetra_protocol_forget(hetra_endpoint *self, int32_t rank);

// ---- ending.c

// Takes over `failure`, which is NULL for success. The request may be gone when this returns.
void hetra_request_end(hetra_endpoint *self, hetra_request *request, hetra_failure *failure);

// Ends a request that needs `rank`, which has left.
HETRA_COLD void hetra_request_end_for_leaving(hetra_endpoint *self, hetra_request *request,
                                              int32_t rank);

// Fails the group, with this thread's message. The requests end before the lock is released.
HETRA_COLD void hetra_endpoint_fail(hetra_endpoint *self, hetra_status status);

// Makes the group's failure the endpoint's, if there is one that ends messages.
void hetra_endpoint_check_group(hetra_endpoint *self);

void hetra_endpoint_wake_thread(hetra_endpoint *self);

// Counts `handed_over` as ended by this thread. Returns whether it has any `finish` to call.
bool hetra_endpoint_take_handed_over(hetra_endpoint *self);

// With no lock held: calls the `finish` of each request that this thread has ended. Any may release
// a group. Inside a `finish`, `_soon` leaves them to the loop around it, so that a chain of
// callbacks does not grow the stack.
void hetra_requests_finish(void);
void hetra_requests_finish_soon(void);

#endif
