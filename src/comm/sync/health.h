// How a channel fails. The first failure that any rank reports becomes the group's, word for word.
// Where ranks of several hosts report at once, each host keeps the first that it hears.
#ifndef HETRA_COMM_SYNC_HEALTH_H
#define HETRA_COMM_SYNC_HEALTH_H

#include "comm/shm/failure.h"

// Some of a channel's ranks. Without a list, the first `count`.
typedef struct hetra_ranks {
  const int32_t *list;
  int32_t count;
} hetra_ranks;

static inline hetra_ranks hetra_all_ranks(const hetra_channel *channel) {
  return (hetra_ranks){NULL, channel->size};
}

// Fails the group with `status` and this thread's message. Returns the group's first failure.
hetra_status hetra_channel_fail(hetra_channel *channel, hetra_status status);

void hetra_channel_leave(hetra_channel *channel);

bool hetra_channel_has_left(const hetra_channel *channel, int32_t rank);

// Says that this rank is waiting for `rank` to make a call. If that is a thread of this process, it
// then stops waiting for memory that this wait may be holding up. Repeat it every slice.
void hetra_channel_note_awaited(const hetra_channel *channel, int32_t rank);

// Whether a collective could still succeed. A rank that has gone fails the group.
HETRA_MUST_CHECK hetra_status hetra_channel_status(hetra_channel *channel);

// ---- Checks, which set this thread's message but do not fail the group

// Fails if this rank has left, or this process is a forked child of it.
HETRA_MUST_CHECK hetra_status hetra_channel_check_rank(const hetra_channel *channel);
// Like hetra_channel_check_rank, and fails if the group has failed.
HETRA_MUST_CHECK hetra_status hetra_channel_check_open(const hetra_channel *channel);
// Like hetra_channel_check_open, but a peer's departure does not count.
HETRA_MUST_CHECK hetra_status hetra_channel_check_messages(const hetra_channel *channel);

// Fails if one of the members has died.
HETRA_MUST_CHECK hetra_status hetra_channel_check_deaths(const hetra_channel *channel,
                                                         hetra_ranks members);
// Fails if one of the members has died or left.
HETRA_MUST_CHECK hetra_status hetra_channel_check_members(const hetra_channel *channel,
                                                          hetra_ranks members);
HETRA_MUST_CHECK hetra_status hetra_channel_check_interrupt(const hetra_channel *channel);

// The report of hetra_group_last_calls.
HETRA_MUST_CHECK hetra_status hetra_channel_last_calls(const hetra_channel *channel, char **text);

// Adds each rank's last calls to this thread's message.
HETRA_COLD void hetra_channel_append_history(const hetra_channel *channel);

// Fails if the channel has a transport that this thread may not use.
HETRA_MUST_CHECK hetra_status hetra_channel_check_thread(const hetra_channel *channel);

// Each sets the message for a failure of the current step. Call it in the thread that takes steps.
HETRA_COLD hetra_status hetra_channel_describe_timeout(const hetra_channel *channel,
                                                       int64_t timeout);
HETRA_COLD hetra_status hetra_channel_describe_mismatch(const hetra_channel *channel);

#endif
