#include "comm/device/conduit.h"

#include "base/os/heap.h"
#include "base/util/sized.h"
#include "comm/health.h"

static_assert(HETRA_DEVICE_TRANSPORT_ID <= HETRA_BALLOT_BYTES, "it travels in a vote");

#define OPENING_GRACE (10 * HETRA_SECOND)

struct hetra_conduit {
  hetra_device_transport table;
  void *handle;
  // 0 between calls. It is in the awake time of the thread that watches, so a call leaves its
  // timeout here, negated, for that thread to start the clock.
  _Atomic int64_t deadline;

  hetra_lock lock;         // guards the next two
  hetra_channel *channel;  // NULL once it is closed
  bool failed;
  hetra_eventcount closed;
};

// ---- Watching

static bool is_overdue(hetra_conduit *conduit) {
  int64_t now = hetra_awake_time(), deadline = atomic_load(&conduit->deadline);
  if (deadline >= 0) return deadline && now >= deadline;
  atomic_compare_exchange_strong(&conduit->deadline, &deadline, now - deadline);
  return false;
}

// A rank that has left is no failure here: it may have finished its part of what is still running.
static hetra_status examine(hetra_conduit *conduit) {
  hetra_channel *channel = conduit->channel;
  HETRA_TRY(hetra_channel_check_open(channel));
  hetra_status status = hetra_channel_check_deaths(channel, hetra_all_ranks(channel));
  if (status == HETRA_OK) status = conduit->table.status(conduit->handle);
  if (status == HETRA_OK && is_overdue(conduit)) {
    status =
        HETRA_FAIL(HETRA_ERROR_TIMEOUT, "rank %d reached its timeout while %s waited for its peers",
                   channel->rank, conduit->table.name);
  }
  return status == HETRA_OK ? HETRA_OK : hetra_channel_fail(channel, status);
}

static bool is_closed(void *context) {
  hetra_conduit *conduit = context;
  hetra_lock_acquire(&conduit->lock);
  bool closed = !conduit->channel;
  hetra_lock_release(&conduit->lock);
  return closed;
}

static void *watch(void *argument) {
  hetra_conduit *conduit = argument;
  for (bool closed = false, aborted = false; !closed;) {
    hetra_wait(&conduit->closed, is_closed, conduit, 0, HETRA_WAIT_SLICE);
    hetra_lock_acquire(&conduit->lock);
    closed = !conduit->channel;
    if (!closed && !conduit->failed) conduit->failed = examine(conduit) != HETRA_OK;
    bool aborts = conduit->failed && !aborted;
    hetra_lock_release(&conduit->lock);
    if (aborts) conduit->table.abort(conduit->handle);
    aborted |= aborts;
  }
  conduit->table.close(conduit->handle);
  hetra_heap_free(conduit);
  return NULL;
}

// The bell rings under the lock, since the thread frees the conduit once it has seen it closed.
void hetra_conduit_close(hetra_conduit *conduit) {
  if (!conduit) return;
  hetra_messages_mute();
  hetra_lock_acquire(&conduit->lock);
  conduit->failed |= hetra_channel_failure(conduit->channel) != HETRA_OK;
  conduit->channel = NULL;
  hetra_eventcount_notify(&conduit->closed);
  hetra_lock_release(&conduit->lock);
  hetra_messages_unmute();
}

void hetra_conduit_start_clock(hetra_conduit *conduit, int64_t timeout) {
  atomic_store(&conduit->deadline, -timeout);
}

hetra_status hetra_conduit_stop_clock(hetra_conduit *conduit, hetra_channel *channel) {
  atomic_store(&conduit->deadline, 0);
  hetra_status status = conduit->table.status(conduit->handle);
  return status == HETRA_OK ? HETRA_OK : hetra_channel_fail(channel, status);
}

// ---- Opening

static hetra_status load(hetra_conduit *conduit, const hetra_fabric *fabric, const char *name,
                         void *id) {
  const hetra_backend *backend = &hetra_driver_of(fabric->device)->table;
  const hetra_device_transport *table;
  if (!backend->device_transport) return HETRA_UNSUPPORTED(backend, "a device transport");
  HETRA_TRY(backend->device_transport(&table));
  HETRA_TRY(hetra_sized_read_known("hetra_device_transport", table,
                                   HETRA_SIZE_THROUGH(hetra_device_transport, close),
                                   &conduit->table, sizeof conduit->table));
  if (name && strcmp(name, table->name) != 0) {
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "the %s back end's transport is %s", backend->name,
                      table->name);
  }
  return conduit->channel->rank == 0 ? table->make_id(id) : HETRA_OK;
}

// A rank that has gone on to the vote has either finished opening, as all are then about to, or has
// failed to, and will never arrive. Waiting out the timeout for it would fail its vote as well.
static void hurry_if_a_peer_has_ended(hetra_conduit *conduit) {
  const hetra_channel *channel = conduit->channel;
  int64_t soon = hetra_awake_time() + hetra_min(hetra_channel_timeout(channel) / 4, OPENING_GRACE);
  for (int32_t rank = 0; rank < channel->size && soon < atomic_load(&conduit->deadline); rank++) {
    if (hetra_channel_last_call(channel, rank) > hetra_channel_last_call(channel, channel->rank)) {
      atomic_store(&conduit->deadline, soon);
    }
  }
}

static hetra_status check_waiting(void *argument) {
  hetra_conduit *conduit = argument;
  hurry_if_a_peer_has_ended(conduit);
  HETRA_TRY(hetra_channel_status(conduit->channel));
  hetra_status status = hetra_channel_check_interrupt(conduit->channel);
  if (status != HETRA_OK) return hetra_channel_fail(conduit->channel, status);
  if (!is_overdue(conduit)) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_TIMEOUT, "its peers did not arrive");
}

static hetra_status connect(hetra_conduit *conduit, const hetra_fabric *fabric, const void *id) {
  hetra_channel *channel = conduit->channel;
  hetra_conduit_start_clock(conduit, hetra_channel_timeout(channel));
  HETRA_TRY(conduit->table.open(fabric->device.index, id, channel->rank, channel->size,
                                check_waiting, conduit, &conduit->handle));
  atomic_store(&conduit->deadline, 0);
  hetra_thread thread;
  hetra_status status = hetra_thread_start("hetra-conduit", watch, conduit, &thread);
  if (status == HETRA_OK) {
    hetra_thread_detach(thread);
  } else {
    conduit->table.close(conduit->handle);
  }
  return status;
}

hetra_status hetra_conduit_open(const hetra_fabric *fabric, const char *name,
                                hetra_conduit **conduit) {
  hetra_conduit *opened = HETRA_NEW(hetra_conduit);
  if (!opened) return hetra_channel_fail(&fabric->group->channel, HETRA_ERROR_OUT_OF_MEMORY);
  opened->channel = &fabric->group->channel;
  char id[HETRA_DEVICE_TRANSPORT_ID] = {0}, all[HETRA_MAX_DEVICE_RANKS][sizeof id];
  hetra_status status =
      hetra_fabric_vote(fabric, load(opened, fabric, name, id), id, sizeof id, all);
  bool is_watched = false;
  if (status == HETRA_OK) {
    status = connect(opened, fabric, all[0]);
    is_watched = status == HETRA_OK;
    status = hetra_fabric_vote(fabric, status, NULL, 0, NULL);
  }
  if (status == HETRA_OK) {
    *conduit = opened;
  } else if (is_watched) {
    hetra_conduit_close(opened);
  } else {
    hetra_heap_free(opened);
  }
  return status;
}

const char *hetra_conduit_name(const hetra_conduit *conduit) { return conduit->table.name; }

hetra_status hetra_conduit_exchange(hetra_conduit *conduit, hetra_stream *stream,
                                    const hetra_device_span *sends,
                                    const hetra_device_span *receives) {
  void *native = stream->table->stream_native(stream->native);
  return conduit->table.exchange(conduit->handle, native, sends, receives);
}
