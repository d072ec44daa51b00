#include "comm/sync/step.h"

#include "base/trace/trace.h"
#include "comm/net/proxy.h"
#include "comm/sync/health.h"

// Long enough to ride out the usual imbalance between ranks within a layer.
#define DEFAULT_SPIN (500 * HETRA_MICROSECOND)

// How long a step goes on after trouble, if all have posted it and only the transport is behind.
#define LAST_CHANCE (2 * HETRA_SECOND)

int64_t hetra_channel_spin_among(const hetra_channel *channel, int32_t threads) {
  if (channel->options.spin >= 0) return channel->options.spin;
  int32_t busy = channel->local_size * threads + hetra_other_busy_workers();
  return busy <= channel->peer_table.cpus ? DEFAULT_SPIN : 0;
}

bool hetra_channel_await(const hetra_channel *channel, hetra_eventcount *event,
                         hetra_condition condition, void *context, int64_t since, int64_t spin,
                         int64_t limit) {
  return channel->proxy
             ? hetra_link_wait(channel->proxy->link, event, condition, context, since, spin, limit)
             : hetra_wait(event, condition, context, spin, limit);
}

// A rank does not look at its own flag, whose line a reader may have taken away.
static bool has_posted(const hetra_channel *channel, int32_t rank) {
  return rank == channel->rank ||
         atomic_load(&hetra_channel_flag(channel, rank)->step) == channel->step;
}

static bool all_arrived(hetra_channel *channel) {
  while (channel->arrived < channel->size && has_posted(channel, channel->arrived)) {
    channel->arrived++;
  }
  return channel->arrived == channel->size;
}

void hetra_channel_publish_remote(hetra_channel *channel, int32_t peer, int64_t offset,
                                  int64_t size) {
  hetra_proxy_publish(channel->proxy, peer, offset, size);
}

void hetra_channel_post(hetra_channel *channel) {
  assert(channel->call && !hetra_channel_is_inherited(channel));
  channel->step++;
  channel->arrived = 0;
  hetra_flag *flag = hetra_channel_flag(channel, channel->rank);
  if (channel->opening) hetra_entry_write(&flag->call, channel->sequence, channel->call);
  // This publishes the slot and the description. Being sequentially consistent, the last rank's
  // store also comes after all the others', so that rank alone need wake the sleepers, once.
  atomic_store(&flag->step, channel->step);
  hetra_eventcount *event = &channel->control->event;
  if (hetra_eventcount_has_sleepers(event) && all_arrived(channel)) hetra_eventcount_wake(event);
  if (HETRA_UNLIKELY(channel->proxy)) hetra_proxy_post(channel->proxy);
}

static bool arrived_or_troubled(void *context) {
  return all_arrived(context) || hetra_channel_is_troubled(context);
}

static void note_ranks_yet_to_call(const hetra_channel *channel) {
  for (int32_t i = 0; channel->shares_process && i < channel->local_size; i++) {
    int32_t rank = channel->local_ranks[i];
    if (atomic_load(&channel->segments[rank]->history.made) < channel->sequence) {
      hetra_channel_note_awaited(channel, rank);
    }
  }
}

// Every flag is looked at once more after the peers are: a rank may finish this step and exit in
// between, and is then not to blame.
static HETRA_COLD hetra_status wait_slowly(hetra_channel *channel, int64_t timeout,
                                           int64_t waited) {
  int64_t deadline = hetra_awake_time() - waited + timeout;
  for (;;) {
    hetra_status status = hetra_channel_check_members(channel, hetra_all_ranks(channel));
    if (all_arrived(channel)) return HETRA_OK;
    if (status == HETRA_OK) status = hetra_channel_check_interrupt(channel);
    int64_t left = deadline - hetra_awake_time();
    if (status == HETRA_OK && left <= 0) status = hetra_channel_describe_timeout(channel, timeout);
    if (status != HETRA_OK) return hetra_channel_fail(channel, status);
    HETRA_TRY(hetra_channel_failure(channel));
    note_ranks_yet_to_call(channel);
    hetra_wait(&channel->control->event, arrived_or_troubled, channel, 0,
               hetra_min(left, HETRA_WAIT_SLICE));
  }
}

static hetra_status wait_for_peers(void *argument) {
  hetra_channel *channel = argument;
  int64_t timeout = hetra_channel_timeout(channel), slice = hetra_min(timeout, HETRA_WAIT_SLICE);
  int64_t spin = hetra_min(hetra_channel_spin_among(channel, channel->lanes), slice);
  bool woken =
      hetra_wait(&channel->control->event, arrived_or_troubled, channel, spin, slice - spin);
  return all_arrived(channel) ? HETRA_OK : wait_slowly(channel, timeout, woken ? 0 : slice);
}

// A step across hosts is over only when this rank's own bytes have left too, since nothing would
// move them once the call has returned.
static bool has_crossed(void *context) {
  hetra_channel *channel = context;
  return all_arrived(channel) && hetra_proxy_slow_receiver(channel->proxy) < 0;
}

static bool crossed_or_troubled(void *context) {
  return has_crossed(context) || hetra_channel_is_troubled(context);
}

static bool is_settled(hetra_channel *channel) {
  return all_arrived(channel) ||
         atomic_load(&channel->control->settled[channel->step % 2]) == 1 + (uint64_t)channel->step;
}

static HETRA_COLD hetra_status check_crossing(hetra_channel *channel, int64_t timeout,
                                              int64_t deadline, int64_t *troubled_at) {
  HETRA_TRY(hetra_channel_check_thread(channel));
  hetra_status status = hetra_channel_check_members(channel, hetra_all_ranks(channel));
  if (status == HETRA_OK) status = hetra_channel_failure(channel);
  int64_t now = hetra_awake_time();
  if (status != HETRA_OK) {
    // The notice from a rank that finished this step and then failed or left can overtake the step.
    if (!*troubled_at) *troubled_at = now;
    if (!is_settled(channel) || now >= *troubled_at + LAST_CHANCE) return status;
  }
  HETRA_TRY(hetra_channel_check_interrupt(channel));
  note_ranks_yet_to_call(channel);
  return now < deadline ? HETRA_OK : hetra_channel_describe_timeout(channel, timeout);
}

static hetra_status wait_across_hosts(void *argument) {
  hetra_channel *channel = argument;
  int64_t timeout = hetra_channel_timeout(channel), slice = hetra_min(timeout, HETRA_WAIT_SLICE);
  int64_t since = hetra_now(), deadline = hetra_awake_time() + timeout, troubled_at = 0;
  hetra_condition condition = crossed_or_troubled;
  for (int64_t spin = hetra_min(hetra_channel_spin(channel), slice);; spin = 0) {
    atomic_store_explicit(&channel->segments[channel->rank]->polled_at, hetra_now(),
                          memory_order_relaxed);
    hetra_channel_await(channel, &channel->control->event, condition, channel, since, spin,
                        slice - spin);
    hetra_status status =
        has_crossed(channel) ? HETRA_OK : check_crossing(channel, timeout, deadline, &troubled_at);
    if (has_crossed(channel)) break;
    if (status != HETRA_OK) return hetra_channel_fail(channel, status);
    if (hetra_channel_is_troubled(channel)) condition = has_crossed;
  }
  atomic_store(&channel->proxy->finished, channel->step);
  return HETRA_OK;
}

hetra_status hetra_channel_wait(hetra_channel *channel) {
  if (HETRA_UNLIKELY(channel->proxy)) {
    HETRA_TRY(hetra_trace_wait("wait for peers", wait_across_hosts, channel));
  } else if (!all_arrived(channel)) {
    HETRA_TRY(hetra_trace_wait("wait for peers", wait_for_peers, channel));
  }
  if (!channel->opening) return HETRA_OK;
  channel->opening = false;
  for (int32_t rank = 0; rank < channel->size; rank++) {
    if (rank == channel->rank) continue;
    hetra_description theirs = hetra_entry_description(&hetra_channel_flag(channel, rank)->call);
    if (HETRA_UNLIKELY(memcmp(&theirs, channel->call, sizeof theirs) != 0)) {
      return hetra_channel_fail(channel, hetra_channel_describe_mismatch(channel));
    }
  }
  return HETRA_OK;
}
