#include "comm/device/transport_comm.h"

#include "base/os/heap.h"
#include "base/util/sized.h"
#include "comm/sync/health.h"

static_assert(HETRA_DEVICE_TRANSPORT_ID <= HETRA_GATHER_STATUS_BYTES, "it travels in a vote");

#define OPENING_GRACE (10 * HETRA_SECOND)

struct hetra_transport_comm {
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

static bool is_overdue(hetra_transport_comm *transport_comm) {
  int64_t now = hetra_awake_time(), deadline = atomic_load(&transport_comm->deadline);
  if (deadline >= 0) return deadline && now >= deadline;
  atomic_compare_exchange_strong(&transport_comm->deadline, &deadline, now - deadline);
  return false;
}

// A rank that has left is no failure here: it may have finished its part of what is still running.
static hetra_status examine(hetra_transport_comm *transport_comm) {
  hetra_channel *channel = transport_comm->channel;
  HETRA_TRY(hetra_channel_check_open(channel));
  hetra_status status = hetra_channel_check_deaths(channel, hetra_all_ranks(channel));
  if (status == HETRA_OK) status = transport_comm->table.status(transport_comm->handle);
  if (status == HETRA_OK && is_overdue(transport_comm)) {
    status =
        HETRA_FAIL(HETRA_ERROR_TIMEOUT, "rank %d reached its timeout while %s waited for its peers",
                   channel->rank, transport_comm->table.name);
  }
  return status == HETRA_OK ? HETRA_OK : hetra_channel_fail(channel, status);
}

static bool is_closed(void *context) {
  hetra_transport_comm *transport_comm = context;
  hetra_lock_acquire(&transport_comm->lock);
  bool closed = !transport_comm->channel;
  hetra_lock_release(&transport_comm->lock);
  return closed;
}

static void *watch(void *argument) {
  hetra_transport_comm *transport_comm = argument;
  for (bool closed = false, aborted = false; !closed;) {
    hetra_wait(&transport_comm->closed, is_closed, transport_comm, 0, HETRA_WAIT_SLICE);
    hetra_lock_acquire(&transport_comm->lock);
    closed = !transport_comm->channel;
    if (!closed && !transport_comm->failed)
      transport_comm->failed = examine(transport_comm) != HETRA_OK;
    bool aborts = transport_comm->failed && !aborted;
    hetra_lock_release(&transport_comm->lock);
    if (aborts) transport_comm->table.abort(transport_comm->handle);
    aborted |= aborts;
  }
  transport_comm->table.close(transport_comm->handle);
  hetra_heap_free(transport_comm);
  return NULL;
}

// The bell rings under the lock, since the thread frees the conduit once it has seen it closed.
void hetra_transport_comm_close(hetra_transport_comm *transport_comm) {
  if (!transport_comm) return;
  hetra_messages_mute();
  hetra_lock_acquire(&transport_comm->lock);
  transport_comm->failed |= hetra_channel_failure(transport_comm->channel) != HETRA_OK;
  transport_comm->channel = NULL;
  hetra_eventcount_notify(&transport_comm->closed);
  hetra_lock_release(&transport_comm->lock);
  hetra_messages_unmute();
}

void hetra_transport_comm_start_clock(hetra_transport_comm *transport_comm, int64_t timeout) {
  atomic_store(&transport_comm->deadline, -timeout);
}

hetra_status hetra_transport_comm_stop_clock(hetra_transport_comm *transport_comm,
                                             hetra_channel *channel) {
  atomic_store(&transport_comm->deadline, 0);
  hetra_status status = transport_comm->table.status(transport_comm->handle);
  return status == HETRA_OK ? HETRA_OK : hetra_channel_fail(channel, status);
}

// ---- Opening

static hetra_status load(hetra_transport_comm *transport_comm, const hetra_device_comm *comm,
                         const char *name, void *id) {
  const hetra_backend *backend = &hetra_driver_of(comm->device)->table;
  const hetra_device_transport *table;
  if (!backend->device_transport) return HETRA_UNSUPPORTED(backend, "a device transport");
  HETRA_TRY(backend->device_transport(&table));
  HETRA_TRY(hetra_sized_read_known("hetra_device_transport", table,
                                   HETRA_SIZE_THROUGH(hetra_device_transport, close),
                                   &transport_comm->table, sizeof transport_comm->table));
  if (name && strcmp(name, table->name) != 0) {
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "the %s back end's transport is %s", backend->name,
                      table->name);
  }
  return transport_comm->channel->rank == 0 ? table->make_id(id) : HETRA_OK;
}

// A rank that has gone on to the vote has either finished opening, as all are then about to, or has
// failed to, and will never arrive. Waiting out the timeout for it would fail its vote as well.
static void hurry_if_a_peer_has_ended(hetra_transport_comm *transport_comm) {
  const hetra_channel *channel = transport_comm->channel;
  int64_t soon = hetra_awake_time() + hetra_min(hetra_channel_timeout(channel) / 4, OPENING_GRACE);
  for (int32_t rank = 0; rank < channel->size && soon < atomic_load(&transport_comm->deadline);
       rank++) {
    if (hetra_channel_last_call(channel, rank) > hetra_channel_last_call(channel, channel->rank)) {
      atomic_store(&transport_comm->deadline, soon);
    }
  }
}

static hetra_status check_waiting(void *argument) {
  hetra_transport_comm *transport_comm = argument;
  hurry_if_a_peer_has_ended(transport_comm);
  HETRA_TRY(hetra_channel_status(transport_comm->channel));
  hetra_status status = hetra_channel_check_interrupt(transport_comm->channel);
  if (status != HETRA_OK) return hetra_channel_fail(transport_comm->channel, status);
  if (!is_overdue(transport_comm)) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_TIMEOUT, "its peers did not arrive");
}

static hetra_status connect(hetra_transport_comm *transport_comm, const hetra_device_comm *comm,
                            const void *id) {
  hetra_channel *channel = transport_comm->channel;
  hetra_transport_comm_start_clock(transport_comm, hetra_channel_timeout(channel));
  HETRA_TRY(transport_comm->table.open(comm->device.index, id, channel->rank, channel->size,
                                       check_waiting, transport_comm, &transport_comm->handle));
  atomic_store(&transport_comm->deadline, 0);
  hetra_thread thread;
  hetra_status status = hetra_thread_start("hetra-conduit", watch, transport_comm, &thread);
  if (status == HETRA_OK) {
    hetra_thread_detach(thread);
  } else {
    transport_comm->table.close(transport_comm->handle);
  }
  return status;
}

hetra_status hetra_transport_comm_open(const hetra_device_comm *comm, const char *name,
                                       hetra_transport_comm **transport_comm) {
  hetra_transport_comm *opened = HETRA_NEW(hetra_transport_comm);
  if (!opened) return hetra_channel_fail(&comm->group->channel, HETRA_ERROR_OUT_OF_MEMORY);
  opened->channel = &comm->group->channel;
  char id[HETRA_DEVICE_TRANSPORT_ID] = {0}, all[HETRA_MAX_DEVICE_RANKS][sizeof id];
  hetra_status status =
      hetra_device_comm_gather_status(comm, load(opened, comm, name, id), id, sizeof id, all);
  bool is_watched = false;
  if (status == HETRA_OK) {
    status = connect(opened, comm, all[0]);
    is_watched = status == HETRA_OK;
    status = hetra_device_comm_gather_status(comm, status, NULL, 0, NULL);
  }
  if (status == HETRA_OK) {
    *transport_comm = opened;
  } else if (is_watched) {
    hetra_transport_comm_close(opened);
  } else {
    hetra_heap_free(opened);
  }
  return status;
}

const char *hetra_transport_comm_name(const hetra_transport_comm *transport_comm) {
  return transport_comm->table.name;
}

hetra_status hetra_transport_comm_exchange(hetra_transport_comm *transport_comm,
                                           hetra_stream *stream, const hetra_device_span *sends,
                                           const hetra_device_span *receives) {
  void *native = stream->table->stream_native(stream->native);
  return transport_comm->table.exchange(transport_comm->handle, native, sends, receives);
}
