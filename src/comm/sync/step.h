// Steps: posting a slot of the channel, and waiting for the peers' slots on any host.
#ifndef HETRA_COMM_SYNC_STEP_H
#define HETRA_COMM_SYNC_STEP_H

#include "comm/shm/channel.h"

// How long a wait for a peer polls before it sleeps, if each rank has `threads` at work. By default
// that is not at all once they outnumber the CPUs.
int64_t hetra_channel_spin_among(const hetra_channel *channel, int32_t threads);

static inline int64_t hetra_channel_spin(const hetra_channel *channel) {
  return hetra_channel_spin_among(channel, 1);
}

// hetra_wait, which also polls the transport if there is one. See hetra_link_wait for `since`.
bool hetra_channel_await(const hetra_channel *channel, hetra_eventcount *event,
                         hetra_condition condition, void *context, int64_t since, int64_t spin,
                         int64_t limit);

void hetra_channel_publish_remote(hetra_channel *channel, int32_t peer, int64_t offset,
                                  int64_t size);

// Says before a post which bytes of the outbox `peer` will read. Several ranges add up. No other
// bytes reach another host.
static inline void hetra_channel_publish(hetra_channel *channel, int32_t peer, int64_t offset,
                                         int64_t size) {
  assert(size <= 0 || (offset >= 0 && offset + size <= HETRA_SLOT_BYTES));
  if (HETRA_UNLIKELY(channel->proxy)) hetra_channel_publish_remote(channel, peer, offset, size);
}

// Hands the outbox to the peers, and starts the next step.
void hetra_channel_post(hetra_channel *channel);
// Waits until every rank has posted this step. In a call's first, it then compares their
// descriptions.
HETRA_MUST_CHECK hetra_status hetra_channel_wait(hetra_channel *channel);

static inline HETRA_MUST_CHECK hetra_status hetra_channel_exchange(hetra_channel *channel) {
  hetra_channel_post(channel);
  return hetra_channel_wait(channel);
}

#endif
