#include "base/rows.h"
#include "base/trace.h"
#include "comm/bridge.h"
#include "comm/device/calls.h"
#include "comm/health.h"
#include "hetra/messages.h"

// A send leaves its message behind only while half of the ports stay for sends that must wait.
#define BUFFERED_PORTS (HETRA_PORTS / 2)

typedef struct letter {
  hetra_call call;  // whose description's `root` is the peer
  int32_t *sender;
  hetra_rows data;
} letter;

// One letter's progress.
typedef struct errand {
  hetra_channel *channel;
  const letter *letter;
  int32_t peer;
  hetra_port *port;
  hetra_condition awaited;
  _Atomic uint64_t *counter;  // of the port, awaited until it reaches `target`
  uint64_t target;
} errand;

static hetra_mailbox *mailbox_of(const hetra_channel *channel, int32_t rank) {
  return &channel->segments[rank]->mailbox;
}

// A peer may leave once it has sent, so only the ranks that this errand still needs must stay.
static hetra_status check_peers(const errand *e) {
  const hetra_channel *channel = e->channel;
  HETRA_TRY(hetra_channel_check_thread(channel));
  HETRA_TRY(hetra_channel_check_deaths(channel, hetra_all_ranks(channel)));
  int32_t needed = e->peer;
  // A send is posted before it stops being counted, and the caller looks once more after this.
  if (e->peer == HETRA_ANY_SOURCE && !atomic_load(&channel->post_office.own_sends)) {
    for (int32_t rank = channel->size - 1; rank >= 0; rank--) {
      if (rank == channel->rank) continue;
      needed = rank;
      if (!hetra_channel_has_left(channel, rank)) break;
    }
  }
  if (needed >= 0 && hetra_channel_has_left(channel, needed))
    return hetra_channel_check_members(channel, (hetra_ranks){&needed, 1});
  return hetra_channel_check_interrupt(channel);
}

// As in the channel, the condition gets one more look after the peers do.
static hetra_status wait_for_peer(void *argument) {
  errand *e = argument;
  hetra_channel *channel = e->channel;
  const hetra_description *message = &e->letter->call.description;
  hetra_condition condition = e->awaited;
  hetra_bell *bell = &mailbox_of(channel, channel->rank)->bell;
  int64_t left = hetra_channel_timeout(channel), since = hetra_now(),
          deadline = hetra_awake_time() + left;
  for (int64_t spin = hetra_channel_spin(channel);; spin = 0) {
    int64_t slice = hetra_min(left, HETRA_WAIT_SLICE);
    if (hetra_channel_await(channel, bell, condition, e, since, hetra_min(spin, slice), slice))
      return HETRA_OK;
    hetra_status status = check_peers(e);
    if (condition(e)) return HETRA_OK;
    // That this rank has closed the group is no failure of the group's.
    HETRA_TRY(hetra_channel_check_open(channel));
    left = deadline - hetra_awake_time();
    if (status == HETRA_OK && left <= 0) {
      status =
          HETRA_FAIL(HETRA_ERROR_TIMEOUT, "rank %d reached its timeout of %g s in %s with tag %d",
                     channel->rank, hetra_seconds(hetra_channel_timeout(channel)),
                     hetra_describe(message).text, message->tag);
    }
    if (status != HETRA_OK) return hetra_channel_fail(channel, status);
  }
}

static hetra_status await(errand *e, hetra_condition condition) {
  e->awaited = condition;
  return condition(e) ? HETRA_OK : hetra_trace_wait("wait for peer", wait_for_peer, e);
}

static bool has_reached(void *context) {
  const errand *e = context;
  return atomic_load(e->counter) >= e->target;
}

static hetra_status await_count(errand *e, _Atomic uint64_t *counter, uint64_t target) {
  e->counter = counter;
  e->target = target;
  return await(e, has_reached);
}

// ---- Sending

// Like match(), this takes what it finds, and is true from then on.
static bool take_port(void *context) {
  errand *e = context;
  if (e->port) return true;
  hetra_post_office *office = &e->channel->post_office;
  hetra_port *ports = e->channel->segments[e->channel->rank]->ports;
  hetra_lock_acquire(&office->lock);
  for (uint32_t rest = office->unread & ~office->sending; rest; rest &= rest - 1) {
    hetra_port *port = &ports[__builtin_ctz(rest)];
    if (atomic_load(&port->read) == atomic_load(&port->written)) office->unread &= ~(rest & -rest);
  }
  int index = __builtin_ctz(~office->unread);
  if (index < HETRA_PORTS) {
    e->port = &ports[index];
    e->port->buffered = __builtin_popcount(office->unread) < BUFFERED_PORTS;
    e->port->order = office->sent++;
    office->sending |= 1U << index;
    office->unread |= 1U << index;
  }
  hetra_lock_release(&office->lock);
  return e->port;
}

// Nothing would move a message to another host once its send has returned.
static bool has_gone_out(void *context) {
  const errand *e = context;
  const hetra_port *ports = e->channel->segments[e->channel->rank]->ports;
  return !atomic_load(&e->channel->bridge->chunks[e->port - ports]) ||
         atomic_load(&e->port->read) == atomic_load(&e->port->written);
}

static hetra_status write_chunks(errand *e, uint32_t port_bit) {
  hetra_port *port = e->port;
  const hetra_rows *data = &e->letter->data;
  hetra_mailbox *theirs = mailbox_of(e->channel, e->peer);
  bool is_local = hetra_channel_is_local(e->channel, e->peer);
  port->message = e->letter->call.description;
  uint64_t chunk = port->first_chunk = atomic_load(&port->written);
  int64_t total = data->count * data->length, first = 0;
  do {
    if (chunk - port->first_chunk >= HETRA_PORT_CHUNKS) {
      HETRA_TRY(await_count(e, &port->read, chunk + 1 - HETRA_PORT_CHUNKS));
    }
    int64_t count = hetra_min(total - first, HETRA_CHUNK_BYTES / data->element_size);
    hetra_rows_read(data, first, count,
                    port->chunks[(chunk - port->first_chunk) % HETRA_PORT_CHUNKS]);
    atomic_store(&port->written, ++chunk);
    if (is_local) {
      if (first == 0) atomic_fetch_or(&theirs->posted[e->channel->rank], (uint16_t)port_bit);
      hetra_bell_ring(&theirs->bell);
    } else {
      hetra_bridge_send_chunk(e->channel->bridge, e->peer, port, count * data->element_size);
    }
    first += count;
  } while (first < total);
  if (!port->buffered) return await_count(e, &port->read, chunk);
  return is_local ? HETRA_OK : await(e, has_gone_out);
}

static hetra_status run_send(hetra_channel *channel, const hetra_call *call) {
  errand e = {channel, (const letter *)call, call->description.root};
  if (hetra_channel_has_left(channel, e.peer)) return hetra_channel_fail(channel, check_peers(&e));
  HETRA_TRY(await(&e, take_port));
  uint32_t port_bit = 1U << (e.port - channel->segments[channel->rank]->ports);
  hetra_status status = write_chunks(&e, port_bit);
  hetra_lock_acquire(&channel->post_office.lock);
  channel->post_office.sending &= ~port_bit;
  hetra_lock_release(&channel->post_office.lock);
  // Another of this rank's threads may be waiting for a port.
  hetra_bell_ring(&mailbox_of(channel, channel->rank)->bell);
  return status;
}

// ---- Receiving

// The lock keeps this rank's other receivers from freeing a port while its envelope is read here.
static void claim_oldest(errand *e, int32_t source) {
  hetra_post_office *office = &e->channel->post_office;
  _Atomic uint16_t *posted = &mailbox_of(e->channel, e->channel->rank)->posted[source];
  hetra_port *ports = e->channel->segments[source]->ports;
  int32_t tag = e->letter->call.description.tag;
  hetra_lock_acquire(&office->lock);
  for (uint32_t rest = atomic_load(posted); rest; rest &= rest - 1) {
    hetra_port *port = &ports[__builtin_ctz(rest)];
    hetra_prefetch((uintptr_t)port->chunks);
    if (port->message.tag == tag && (!e->port || port->order < e->port->order)) e->port = port;
  }
  if (e->port) {
    atomic_fetch_and(posted, (uint16_t) ~(1U << (e->port - ports)));
    e->peer = source;
    office->next_source = source + 1 < e->channel->size ? source + 1 : 0;
  }
  hetra_lock_release(&office->lock);
}

static bool match(void *context) {
  errand *e = context;
  hetra_channel *channel = e->channel;
  bool any = e->peer == HETRA_ANY_SOURCE;
  int32_t source = any ? channel->post_office.next_source : e->peer;
  for (int32_t tries = any ? channel->size : 1; tries > 0 && !e->port; tries--) {
    if (atomic_load(&mailbox_of(channel, channel->rank)->posted[source])) claim_oldest(e, source);
    source = source + 1 < channel->size ? source + 1 : 0;
  }
  return e->port;
}

static bool has_sent_receipts(void *context) {
  const errand *e = context;
  return !atomic_load(&e->channel->bridge->receipts) || hetra_channel_has_left(e->channel, e->peer);
}

static hetra_status run_receive(hetra_channel *channel, const hetra_call *call) {
  errand e = {channel, (const letter *)call, call->description.root};
  HETRA_TRY(await(&e, match));
  hetra_port *port = e.port;
  if (!hetra_same_data(&port->message, &call->description)) {
    hetra_set_message(
        "ranks disagree on a message with tag %d: rank %d called %s, but rank %d called %s",
        port->message.tag, e.peer, hetra_describe(&port->message).text, channel->rank,
        hetra_describe(&call->description).text);
    return hetra_channel_fail(channel, HETRA_ERROR_MISMATCH);
  }
  const hetra_rows *data = &e.letter->data;
  bool is_local = hetra_channel_is_local(channel, e.peer);
  bool is_awaited = !is_local && !port->buffered;
  uint64_t first_chunk = port->first_chunk, chunk = first_chunk;
  int64_t total = data->count * data->length, first = 0;
  do {
    HETRA_TRY(await_count(&e, &port->written, chunk + 1));
    int64_t count = hetra_min(total - first, HETRA_CHUNK_BYTES / data->element_size);
    hetra_rows_write(data, first, count, port->chunks[(chunk - first_chunk) % HETRA_PORT_CHUNKS]);
    atomic_store(&port->read, ++chunk);
    if (is_local) {
      hetra_bell_ring(&mailbox_of(channel, e.peer)->bell);
    } else {
      hetra_bridge_send_receipt(channel->bridge, e.peer, port, is_awaited);
    }
    first += count;
  } while (first < total);
  if (is_awaited) HETRA_TRY(await(&e, has_sent_receipts));
  if (e.letter->sender) *e.letter->sender = e.peer;
  return HETRA_OK;
}

// ---- The calls

static void forget_own_send(const hetra_call *call) {
  atomic_fetch_sub(&call->group->channel.post_office.own_sends, 1);
}

static hetra_status queue_letter(letter *job, const hetra_view *view,
                                 const hetra_operands *operands, hetra_stream *stream) {
  hetra_channel *channel = &job->call.group->channel;
  const hetra_description *message = &job->call.description;
  if (message->collective == HETRA_COLLECTIVE_SEND && message->root == channel->rank) {
    atomic_fetch_add(&channel->post_office.own_sends, 1);
    job->call.release = forget_own_send;
  }
  hetra_rows_init(&job->data, view, hetra_dtype_size(view->dtype));
  return hetra_call_submit(&job->call, sizeof *job, operands, stream);
}

static hetra_status queue_copy(void *job, const hetra_view *copy, hetra_stream *stream) {
  return queue_letter(job, copy, NULL, stream);
}

static hetra_status submit(letter *job, hetra_collective kind, const hetra_view *view, int32_t peer,
                           int32_t tag, hetra_stream *stream) {
  bool sends = kind == HETRA_COLLECTIVE_SEND;
  int32_t size = job->call.group->channel.size;
  if (peer >= size || (peer < 0 && (sends || peer != HETRA_ANY_SOURCE))) {
    return HETRA_INVALID("%s is %d; the group has ranks 0 to %d", sends ? "destination" : "source",
                         peer, size - 1);
  }
  hetra_operands operands;
  operands.count = 0;
  HETRA_TRY(hetra_operands_add(&operands, sends ? "input" : "output", view,
                               sends ? HETRA_READ : HETRA_WRITE));
  job->call.description = hetra_description_of(kind, view);
  job->call.description.root = peer;
  job->call.description.tag = tag;
  if (hetra_is_on_device(&operands))
    return hetra_device_message(&operands, stream, queue_copy, job);
  return queue_letter(job, view, &operands, stream);
}

hetra_status hetra_send(hetra_group *group, const hetra_view *input, int32_t destination,
                        int32_t tag, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  letter job = {{group, .body = run_send}};
  return submit(&job, HETRA_COLLECTIVE_SEND, input, destination, tag, stream);
}

hetra_status hetra_receive(hetra_group *group, const hetra_view *output, int32_t source,
                           int32_t tag, int32_t *sender, hetra_stream *stream) {
  HETRA_REQUIRE(group);
  letter job = {{group, .body = run_receive}, sender};
  return submit(&job, HETRA_COLLECTIVE_RECEIVE, output, source, tag, stream);
}
