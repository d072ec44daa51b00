// The point-to-point protocol: eager or rendezvous, as in MPI.
//
// A small message goes eagerly, in one packet, while its sender has credit with its receiver. That
// bounds the memory for messages that no receive has asked for. Any other is a rendezvous: the
// sender offers it (request to send), the receive that matches accepts (clear to send), and the
// data follows in the order of the accepts. So data never waits for a receive, a rank with a
// pending request can always empty its inbox, and no message holds up another for good.
//
// The packets from one rank to another keep their order. That gives the order of matching.
#include "base/os/heap.h"
#include "comm/net/proxy.h"
#include "comm/p2p/endpoint.h"

// Small enough that the two ends of a long message copy at the same time.
#define DATA_BYTES (INT64_C(64) * 1024)

// The most packets that one pass reads, or streams to one peer, so that the lock is soon free.
#define PACKETS_PER_PASS 16

// A rank's credit is shared out among its peers, within these bounds for each.
#define TOTAL_CREDIT (INT64_C(64) << 20)
#define LEAST_CREDIT (2 * HETRA_PACKET_BYTES)
#define MOST_CREDIT ((int64_t)HETRA_INBOX_BYTES)

typedef struct unexpected {
  hetra_list all;
  hetra_match_entry from_source, from_any;
  hetra_packet packet;
  char payload[];
} unexpected;

typedef enum key_kind { POSTED = 1, UNEXPECTED, OFFERED } key_kind;

// `number` is a tag, or an offer's id.
static uint64_t key_of(key_kind kind, int32_t peer, uint32_t number) {
  return (uint64_t)kind << 48 | (uint64_t)(peer - HETRA_ANY_SOURCE) << 32 | number;
}

static int64_t cost_of(int64_t size) { return (int64_t)sizeof(unexpected) + size; }

void hetra_protocol_init(hetra_endpoint *self) {
  int32_t size = self->channel->size;
  self->initial_credit = hetra_min(hetra_max(TOTAL_CREDIT / size, LEAST_CREDIT), MOST_CREDIT);
  hetra_list_init(&self->unexpected);
  hetra_match_init(&self->table);
  for (hetra_p2p_peer *peer = self->peers; peer < self->peers + size; peer++) {
    hetra_list_init(&peer->to_announce);
    hetra_list_init(&peer->to_stream);
    hetra_list_init(&peer->to_fill);
    hetra_list_init(&peer->to_confirm);
    peer->credit = self->initial_credit;
  }
}

void hetra_protocol_destroy(hetra_endpoint *self) {
  for (hetra_list *node = self->unexpected.next, *next; node != &self->unexpected; node = next) {
    next = node->next;
    hetra_heap_free(HETRA_CONTAINER_OF(node, unexpected, all));
  }
  hetra_match_destroy(&self->table);
}

// ---- Where a request waits

static hetra_request *first_in(const hetra_list *queue) {
  if (hetra_list_is_empty(queue)) return NULL;
  return HETRA_CONTAINER_OF(queue->next, hetra_request, entry.queue);
}

static void move_to_queue(hetra_request *request, hetra_list *queue) {
  hetra_list_remove(&request->entry.queue);
  hetra_list_append(queue, &request->entry.queue);
}

static void move_to_table(hetra_endpoint *self, hetra_request *request, uint64_t key) {
  assert(!request->is_in_table);
  hetra_list_remove(&request->entry.queue);
  hetra_match_add(&self->table, &request->entry, key);
  request->is_in_table = true;
}

static hetra_request *oldest_request(const hetra_endpoint *self, uint64_t key) {
  hetra_match_entry *entry = hetra_match_oldest(&self->table, key);
  return entry ? HETRA_CONTAINER_OF(entry, hetra_request, entry) : NULL;
}

static void take_from_table(hetra_endpoint *self, hetra_request *request) {
  assert(request->is_in_table);
  hetra_match_remove(&self->table, &request->entry);
  request->is_in_table = false;
}

static void note_backlog(hetra_endpoint *self, int32_t rank) {
  self->backlog[rank / 64] |= UINT64_C(1) << rank % 64;
}

// ---- Sending packets

// False if there is no room, and then the inbox is signalled once there is.
static bool push(hetra_endpoint *self, int32_t rank, hetra_packet packet, const hetra_rows *data,
                 int64_t first) {
  const hetra_channel *channel = self->channel;
  packet.source = (int16_t)channel->rank;
  assert(packet.size >= 0 && packet.size <= HETRA_PACKET_BYTES);
  if (hetra_channel_is_local(channel, rank)) {
    return hetra_inbox_push(&channel->segments[rank]->inbox, channel->local_index[channel->rank],
                            &packet, data, first);
  }
  if (!hetra_proxy_has_room(channel->proxy, rank)) return false;
  if (hetra_proxy_push(channel->proxy, rank, &packet, data, first) == HETRA_OK) return true;
  hetra_set_message("rank %d has no memory for a message to rank %d", channel->rank, rank);
  hetra_endpoint_fail(self, HETRA_ERROR_OUT_OF_MEMORY);
  return false;
}

// A send ends only once its receiver can get it with no more help from this rank.
static void pushed_all(hetra_endpoint *self, hetra_request *send) {
  int32_t rank = send->receipt.source;
  if (hetra_channel_is_local(self->channel, rank)) {
    hetra_request_end(self, send, NULL);
  } else {
    move_to_queue(send, &self->peers[rank].to_confirm);
  }
}

static void confirm_sends(hetra_endpoint *self, hetra_p2p_peer *peer) {
  for (hetra_request *send; (send = first_in(&peer->to_confirm));) {
    hetra_request_end(self, send, NULL);
  }
}

static bool announce(hetra_endpoint *self, int32_t rank, hetra_request *request) {
  const hetra_description *what = &request->what;
  hetra_packet packet = {HETRA_PACKET_OFFER, what->dtype,        .tag = what->tag,
                         .id = request->id,  .rows = what->rows, .columns = what->columns};
  if (!hetra_request_sends(request)) packet.kind = HETRA_PACKET_ACCEPT;
  if (request->is_eager) {
    packet.kind = HETRA_PACKET_EAGER;
    packet.size = (int32_t)(request->receipt.count * request->data.element_size);
  }
  if (!push(self, rank, packet, &request->data, 0)) return false;
  if (packet.kind == HETRA_PACKET_EAGER) {
    pushed_all(self, request);
  } else if (packet.kind == HETRA_PACKET_OFFER) {
    move_to_table(self, request, key_of(OFFERED, rank, request->id));
  } else {
    move_to_queue(request, &self->peers[rank].to_fill);
  }
  return true;
}

// The elements in a rendezvous's next packet, as both ends compute it. An empty message still has
// one packet of data.
static int64_t next_count(const hetra_request *request) {
  return hetra_min(request->receipt.count - request->moved,
                   DATA_BYTES / request->data.element_size);
}

static bool stream(hetra_endpoint *self, int32_t rank, hetra_request *send) {
  int64_t count = next_count(send);
  assert(send->is_accepted && count >= 0);
  hetra_packet packet = {HETRA_PACKET_DATA, .size = (int32_t)(count * send->data.element_size)};
  if (!push(self, rank, packet, &send->data, send->moved)) return false;
  self->peers[rank].streamed_at = self->now;
  send->moved += count;
  if (send->moved == send->receipt.count) pushed_all(self, send);
  return true;
}

// Credit is returned in batches. A sender never waits for it: with none, it uses a rendezvous.
static bool owes_credit(const hetra_endpoint *self, const hetra_p2p_peer *peer) {
  return peer->owed >= self->initial_credit / 4;
}

// Returns whether nothing is left to send to the rank.
static bool transmit_to(hetra_endpoint *self, int32_t rank) {
  hetra_p2p_peer *peer = &self->peers[rank];
  if (peer->is_gone) return true;
  if (first_in(&peer->to_confirm)) {
    // The link finishes packets out of order, so it gets no more until it has finished these.
    if (hetra_proxy_is_sending(self->channel->proxy, rank)) return false;
    confirm_sends(self, peer);
  }
  if (owes_credit(self, peer)) {
    hetra_packet packet = {HETRA_PACKET_CREDIT, .credit = (uint32_t)peer->owed};
    if (!push(self, rank, packet, NULL, 0)) return false;
    peer->owed = 0;
  }
  for (hetra_request *request; (request = first_in(&peer->to_announce));) {
    if (!announce(self, rank, request)) return false;
  }
  for (int i = 0; i < PACKETS_PER_PASS; i++) {
    hetra_request *send = first_in(&peer->to_stream);
    if (!send) return !first_in(&peer->to_confirm);
    if (!stream(self, rank, send)) return false;
  }
  hetra_inbox_signal(self->inbox);
  return false;
}

void hetra_protocol_transmit(hetra_endpoint *self) {
  for (int32_t word = 0; word * 64 < self->channel->size; word++) {
    for (uint64_t rest = self->backlog[word]; rest && !self->failure; rest &= rest - 1) {
      if (transmit_to(self, word * 64 + __builtin_ctzll(rest))) {
        self->backlog[word] &= ~(rest & -rest);
      }
    }
  }
}

void hetra_protocol_forget(hetra_endpoint *self, int32_t rank) {
  self->peers[rank].is_gone = true;
  confirm_sends(self, &self->peers[rank]);
}

// ---- Matching

static HETRA_COLD void blame_packet(hetra_endpoint *self, const hetra_packet *packet) {
  hetra_set_message("rank %d got a packet from rank %d that belongs to no message",
                    self->channel->rank, packet->source);
  hetra_endpoint_fail(self, HETRA_ERROR_INCOMPATIBLE);
}

static HETRA_COLD void blame_shape(hetra_endpoint *self, const hetra_request *receive,
                                   const hetra_packet *packet) {
  int32_t rank = self->channel->rank;
  hetra_description sent = {HETRA_COLLECTIVE_SEND, packet->dtype, .root = rank,
                            .rows = packet->rows, .columns = packet->columns};
  hetra_set_message(
      "ranks disagree on a message with tag %d: rank %d called %s, but rank %d called %s",
      packet->tag, packet->source, hetra_describe(&sent).text, rank,
      hetra_describe(&receive->what).text);
  hetra_endpoint_fail(self, HETRA_ERROR_MISMATCH);
}

static bool suits(const hetra_request *receive, const hetra_packet *packet) {
  const hetra_description *what = &receive->what;
  if (packet->dtype != what->dtype || packet->rows != what->rows) return false;
  if (packet->columns == what->columns) return true;
  return receive->takes_shorter && packet->columns >= 0 && packet->columns < what->columns;
}

// Gives a receive the eager message or the offer that it has matched.
static void deliver(hetra_endpoint *self, hetra_request *receive, const hetra_packet *packet,
                    const char *payload) {
  hetra_p2p_peer *peer = &self->peers[packet->source];
  if (!suits(receive, packet)) {
    blame_shape(self, receive, packet);
    return;
  }
  receive->receipt = (hetra_receipt){packet->source, packet->rows * packet->columns};
  if (packet->kind == HETRA_PACKET_OFFER && peer->is_gone) {
    hetra_request_end_for_leaving(self, receive, packet->source);
  } else if (packet->kind == HETRA_PACKET_OFFER) {
    receive->id = packet->id;
    receive->is_accepted = true;
    move_to_queue(receive, &peer->to_announce);
    note_backlog(self, packet->source);
  } else if (packet->size != receive->receipt.count * receive->data.element_size) {
    blame_packet(self, packet);
  } else {
    if (packet->size) hetra_rows_write(&receive->data, 0, receive->receipt.count, payload);
    peer->owed += cost_of(packet->size);
    if (owes_credit(self, peer)) note_backlog(self, packet->source);
    hetra_request_end(self, receive, NULL);
  }
}

static void keep_unexpected(hetra_endpoint *self, const hetra_packet *packet, const char *payload) {
  unexpected *kept = hetra_heap_allocate((size_t)cost_of(packet->size), alignof(unexpected));
  if (!kept) {
    self->has_lost_a_message = true;
    hetra_set_message("rank %d has no memory for a message from rank %d", self->channel->rank,
                      packet->source);
    hetra_endpoint_fail(self, HETRA_ERROR_OUT_OF_MEMORY);
    return;
  }
  kept->packet = *packet;
  memcpy(kept->payload, payload, (size_t)packet->size);
  uint32_t tag = (uint32_t)packet->tag;
  hetra_list_append(&self->unexpected, &kept->all);
  hetra_match_add(&self->table, &kept->from_source, key_of(UNEXPECTED, packet->source, tag));
  hetra_match_add(&self->table, &kept->from_any, key_of(UNEXPECTED, HETRA_ANY_SOURCE, tag));
}

static void match_message(hetra_endpoint *self, const hetra_packet *packet, const char *payload) {
  uint32_t tag = (uint32_t)packet->tag;
  hetra_request *receive = oldest_request(self, key_of(POSTED, packet->source, tag));
  hetra_request *wild = oldest_request(self, key_of(POSTED, HETRA_ANY_SOURCE, tag));
  if (wild && (!receive || wild->order < receive->order)) receive = wild;
  if (receive) {
    take_from_table(self, receive);
    deliver(self, receive, packet, payload);
  } else {
    keep_unexpected(self, packet, payload);
  }
}

static void start_receive(hetra_endpoint *self, hetra_request *receive) {
  int32_t source = receive->what.root;
  uint32_t tag = (uint32_t)receive->what.tag;
  bool is_wild = source == HETRA_ANY_SOURCE;
  hetra_match_entry *entry = hetra_match_oldest(&self->table, key_of(UNEXPECTED, source, tag));
  if (entry) {
    unexpected *kept = is_wild ? HETRA_CONTAINER_OF(entry, unexpected, from_any)
                               : HETRA_CONTAINER_OF(entry, unexpected, from_source);
    hetra_list_remove(&kept->all);
    hetra_match_remove(&self->table, &kept->from_source);
    hetra_match_remove(&self->table, &kept->from_any);
    deliver(self, receive, &kept->packet, kept->payload);
    hetra_heap_free(kept);
  } else if (!is_wild && self->peers[source].is_gone && !self->failure) {
    hetra_request_end_for_leaving(self, receive, source);
  } else {
    move_to_table(self, receive, key_of(POSTED, source, tag));
  }
}

static void start_send(hetra_endpoint *self, hetra_request *send) {
  int32_t rank = send->what.root;
  hetra_p2p_peer *peer = &self->peers[rank];
  int64_t size = send->receipt.count * send->data.element_size;
  if (size <= HETRA_PACKET_BYTES) {
    // A rank that only sends has had no other reason to read its inbox.
    if (peer->credit < cost_of(size) && !self->failure) hetra_protocol_drain(self);
    send->is_eager = peer->credit >= cost_of(size);
    if (send->is_eager) peer->credit -= cost_of(size);
  }
  send->id = (uint32_t)send->order;
  move_to_queue(send, &peer->to_announce);
  note_backlog(self, rank);
}

void hetra_protocol_start(hetra_endpoint *self, hetra_request *request) {
  request->order = self->posts++;
  (hetra_request_sends(request) ? start_send : start_receive)(self, request);
}

// ---- Receiving packets

static void begin_streaming(hetra_endpoint *self, const hetra_packet *accept) {
  hetra_request *send = oldest_request(self, key_of(OFFERED, accept->source, accept->id));
  if (!send) {
    blame_packet(self, accept);
    return;
  }
  take_from_table(self, send);
  send->is_accepted = true;
  self->peers[accept->source].streamed_at = self->now;
  move_to_queue(send, &self->peers[accept->source].to_stream);
  note_backlog(self, accept->source);
}

static void fill(hetra_endpoint *self, const hetra_packet *packet, const char *payload) {
  hetra_p2p_peer *peer = &self->peers[packet->source];
  hetra_request *receive = first_in(&peer->to_fill);
  int64_t count = receive ? next_count(receive) : 0;
  if (!receive || packet->size != count * receive->data.element_size) {
    blame_packet(self, packet);
    return;
  }
  if (count) hetra_rows_write(&receive->data, receive->moved, count, payload);
  peer->streamed_at = self->now;
  receive->moved += count;
  if (receive->moved == receive->receipt.count) hetra_request_end(self, receive, NULL);
}

static void handle(hetra_endpoint *self, const hetra_packet *packet, const char *payload) {
  // After a lost message, a later one could be taken for it.
  if (self->has_lost_a_message || self->peers[packet->source].is_gone) return;
  switch (packet->kind) {
    case HETRA_PACKET_EAGER:
    case HETRA_PACKET_OFFER: match_message(self, packet, payload); break;
    case HETRA_PACKET_ACCEPT: begin_streaming(self, packet); break;
    case HETRA_PACKET_DATA: fill(self, packet, payload); break;
    case HETRA_PACKET_CREDIT: self->peers[packet->source].credit += packet->credit; break;
    default: blame_packet(self, packet);
  }
}

static void receive_from_other_hosts(hetra_endpoint *self) {
  if (!self->channel->proxy) return;
  for (hetra_arrival *each = hetra_proxy_take(self->channel->proxy), *next; each; each = next) {
    next = each->next;
    handle(self, &each->packet, each->payload);
    hetra_heap_free(each);
  }
}

// Relaxed, here and below: the lock orders it, and without the lock it only says where to look.
static uint32_t next_slot(const hetra_endpoint *self) {
  return atomic_load_explicit(&self->next_slot, memory_order_relaxed);
}

static void pass_slot(hetra_endpoint *self) {
  atomic_store_explicit(&self->next_slot, next_slot(self) + 1, memory_order_relaxed);
}

// False if the next slot has yet to be stamped.
static bool receive_from_inbox(hetra_endpoint *self) {
  const hetra_channel *channel = self->channel;
  const hetra_inbox_slot *slot = hetra_inbox_peek(self->inbox, next_slot(self));
  if (!slot) return false;
  handle(self, &slot->packet, hetra_inbox_payload(self->inbox, slot));
  for (uint64_t rest = hetra_inbox_pop(self->inbox, next_slot(self)); rest; rest &= rest - 1) {
    hetra_inbox_signal(&channel->segments[channel->local_ranks[__builtin_ctzll(rest)]]->inbox);
  }
  pass_slot(self);
  return true;
}

// What no request can need yet stays in the inbox, which saves copying it aside.
void hetra_protocol_receive(hetra_endpoint *self) {
  receive_from_other_hosts(self);
  for (int i = 0; i < PACKETS_PER_PASS && receive_from_inbox(self); i++) {
    if (hetra_list_is_empty(&self->pending)) break;
  }
}

bool hetra_protocol_drain(hetra_endpoint *self) {
  receive_from_other_hosts(self);
  for (uint32_t end = hetra_inbox_end(self->inbox); next_slot(self) != end;) {
    if (!receive_from_inbox(self)) return false;
  }
  return true;
}

// The writer of an unstamped slot may have died, so those are skipped. That keeps each writer's
// order only because the inbox is never read again.
static void salvage(hetra_endpoint *self) {
  for (uint32_t end = hetra_inbox_end(self->inbox); next_slot(self) != end;) {
    if (!receive_from_inbox(self)) pass_slot(self);
  }
  self->has_salvaged = true;
}

void hetra_protocol_wind_down(hetra_endpoint *self) {
  if (!self->has_salvaged) salvage(self);
  receive_from_other_hosts(self);
  while (!hetra_list_is_empty(&self->pending)) {
    hetra_request_end(self, HETRA_CONTAINER_OF(self->pending.next, hetra_request, pending),
                      hetra_failure_retain(self->failure));
  }
}
