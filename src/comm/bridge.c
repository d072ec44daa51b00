#include "comm/bridge.h"

#include "base/os/heap.h"
#include "base/os/shared_memory.h"
#include "comm/health.h"

static void send(hetra_bridge *bridge, int32_t rank, hetra_header *header, hetra_dispatch rest) {
  header->rank = bridge->channel->rank;
  rest.header = header;
  rest.route = &bridge->route;
  hetra_link_send(bridge->link, bridge->addresses[rank], rest);
}

// ---- Steps

void hetra_bridge_address(hetra_bridge *bridge, int32_t peer, int64_t offset, int64_t size) {
  if (size <= 0) return;
  assert(offset >= 0 && offset + size <= HETRA_SLOT_BYTES);
  struct hetra_span span = {(int32_t)offset, (int32_t)(offset + size)};
  if (peer == HETRA_EVERY_PEER) {
    for (int32_t i = 0; i < bridge->host_count; i++)
      hetra_spans_add(&bridge->hosts[i].addressed, span);
  } else if (bridge->host_of[peer] >= 0) {
    hetra_spans_add(&bridge->hosts[bridge->host_of[peer]].addressed, span);
  }
}

void hetra_bridge_post(hetra_bridge *bridge) {
  const hetra_channel *channel = bridge->channel;
  hetra_header header = {.kind = HETRA_FRAME_STEP, .step.number = channel->step};
  if (channel->opening) {
    header.step.sequence = channel->sequence;
    header.step.call = *channel->call;
  }
  const char *slot = hetra_channel_slot(channel, channel->rank, channel->step);
  for (hetra_remote_host *host = bridge->hosts; host < bridge->hosts + bridge->host_count; host++) {
    header.spans = host->addressed;
    host->addressed.count = 0;
    send(bridge, host->agent, &header, (hetra_dispatch){.base = slot, .pending = &host->steps});
  }
  hetra_ignore(hetra_link_poll(bridge->link));  // the wait will meet any failure again
}

int32_t hetra_bridge_slow_agent(const hetra_bridge *bridge) {
  for (int32_t i = 0; i < bridge->host_count; i++) {
    if (atomic_load(&bridge->hosts[i].steps)) return bridge->hosts[i].agent;
  }
  return -1;
}

// The slot was free: its rank posted this step after seeing every reader post the one before.
static void receive_step(hetra_channel *channel, const hetra_header *header) {
  hetra_flag *flag = &channel->segments[header->rank]->lanes[0].flags[header->step.number % 2];
  if (header->step.sequence) {
    hetra_entry_write(&flag->call, header->step.sequence, &header->step.call);
  }
  atomic_store(&flag->step, header->step.number);
  hetra_eventcount_notify(&channel->commons->bell);
}

// ---- Messages

// No send waits for a credit to leave: its receiver may have no more use for the group.
static bool is_counted(const hetra_packet *packet) { return packet->kind != HETRA_PACKET_CREDIT; }

hetra_status hetra_bridge_push(hetra_bridge *bridge, int32_t peer, const hetra_packet *packet,
                               const hetra_rows *data, int64_t first) {
  char *payload = NULL;
  if (packet->size) {
    if (!(payload = HETRA_NEW_ARRAY(char, packet->size))) return HETRA_ERROR_OUT_OF_MEMORY;
    hetra_rows_read(data, first, packet->size / data->element_size, payload);
  }
  hetra_header header = {.kind = HETRA_FRAME_PACKET,
                         .spans = {packet->size > 0, {{0, packet->size}}},
                         .p2p = {*packet, peer}};
  if (is_counted(packet)) atomic_fetch_add(&bridge->unsent[peer], 1);
  send(bridge, peer, &header, (hetra_dispatch){.base = payload, .owned = payload});
  return HETRA_OK;
}

static void sent(hetra_route *route, const hetra_header *header) {
  hetra_bridge *bridge = (hetra_bridge *)route;
  if (!is_counted(&header->p2p.packet)) return;
  atomic_fetch_sub(&bridge->unsent[header->p2p.destination], 1);
  hetra_inbox_signal(bridge->inbox);
}

static void arrive(hetra_route *route, hetra_arrival *arrival) {
  hetra_bridge *bridge = (hetra_bridge *)route;
  arrival->next = atomic_load(&bridge->arrivals);
  while (!atomic_compare_exchange_weak(&bridge->arrivals, &arrival->next, arrival)) continue;
  hetra_inbox_signal(bridge->inbox);
}

hetra_arrival *hetra_bridge_take(hetra_bridge *bridge) {
  hetra_arrival *oldest = NULL;
  for (hetra_arrival *each = atomic_exchange(&bridge->arrivals, NULL), *next; each; each = next) {
    next = each->next;
    each->next = oldest;
    oldest = each;
  }
  return oldest;
}

// ---- Failures and departures

static void tell(hetra_bridge *bridge, hetra_frame_kind kind, const hetra_failure_record *record) {
  hetra_header header = {.kind = (int32_t)kind,
                         .notice = {record ? record->status : 0, atomic_load(&bridge->finished)}};
  for (int32_t rank = 0; rank < bridge->channel->size; rank++) {
    if (bridge->host_of[rank] < 0 || atomic_load(&bridge->left[rank])) continue;
    send(bridge, rank, &header, (hetra_dispatch){.text = record ? record->text : NULL});
  }
  hetra_link_flush(bridge->link, bridge->route.id);
}

void hetra_bridge_tell_failure(hetra_bridge *bridge) {
  for (int which = 0; which < HETRA_FAILURE_RECORDS; which++) {
    const hetra_failure_record *record = hetra_channel_failure_record(bridge->channel, which);
    if (record && !atomic_exchange(&bridge->told_failures[which], true)) {
      tell(bridge, HETRA_FRAME_FAILED, record);
      hetra_link_report_failure(bridge->link, (hetra_status)record->status,
                                hetra_channel_timeout(bridge->channel));
    }
  }
}

// The cause goes first, or a rank that has not heard of it yet would blame this one for leaving.
void hetra_bridge_tell_departure(hetra_bridge *bridge) {
  hetra_bridge_tell_failure(bridge);
  if (!atomic_exchange(&bridge->told_departure, true)) tell(bridge, HETRA_FRAME_LEFT, NULL);
}

static void receive_notice(hetra_bridge *bridge, const hetra_frame *frame) {
  const hetra_header *header = &frame->header;
  hetra_commons *commons = bridge->channel->commons;
  atomic_store(&commons->settled[header->notice.finished % 2],
               1 + (uint64_t)header->notice.finished);
  if (header->kind == HETRA_FRAME_FAILED) {
    hetra_channel_record_failure(bridge->channel, hetra_reported_failure(header->notice.status),
                                 frame->text);
  } else {
    atomic_store(&bridge->left[header->rank], true);
    atomic_store(&commons->deserted, true);
    hetra_eventcount_notify(&commons->bell);
  }
}

// ---- The route

static bool admits(const hetra_route *route, int32_t peer, int32_t rank) {
  const hetra_bridge *bridge = (const hetra_bridge *)route;
  return rank >= 0 && rank < bridge->channel->size && bridge->host_of[rank] >= 0 &&
         bridge->addresses[rank] == peer;
}

static char *place(hetra_route *route, const hetra_header *header) {
  hetra_segment *stand_in = ((hetra_bridge *)route)->channel->segments[header->rank];
  return stand_in->lanes[0].slots[header->step.number % 2];
}

static void deliver(hetra_route *route, const hetra_frame *frame) {
  hetra_bridge *bridge = (hetra_bridge *)route;
  if (frame->header.kind == HETRA_FRAME_STEP) {
    receive_step(bridge->channel, &frame->header);
  } else {
    receive_notice(bridge, frame);
  }
}

static void destroy(hetra_route *route) {
  hetra_bridge *bridge = (hetra_bridge *)route;
  for (hetra_arrival *each = hetra_bridge_take(bridge), *next; each; each = next) {
    next = each->next;
    hetra_heap_free(each);
  }
  for (int32_t i = 0; i < HETRA_MAX_HOST_RANKS; i++) hetra_shared_memory_unmap(bridge->mappings[i]);
  hetra_heap_free(bridge);
}

// Numbers the host whose lowest rank is `first`, and deals there as that host's ranks do.
static void add_host(hetra_bridge *bridge, const uint64_t *sites, int32_t first) {
  const hetra_channel *channel = bridge->channel;
  int32_t ranks[HETRA_MAX_HOST_RANKS] = {first}, count = 0, turn = channel->rank;
  for (int32_t rank = first; rank < channel->size; rank++) {
    if (sites[rank] != sites[first]) continue;
    bridge->host_of[rank] = (int16_t)bridge->host_count;
    ranks[count++] = rank;
    turn -= rank < channel->rank;
  }
  bridge->hosts[bridge->host_count++].agent = ranks[turn % hetra_max(count, 1)];
}

hetra_status hetra_bridge_build(hetra_channel *channel, hetra_link *link, uint64_t route,
                                const int32_t *addresses, const uint64_t *sites) {
  size_t most_hosts = (size_t)(channel->size - channel->neighbour_count);
  hetra_bridge *bridge = hetra_heap_allocate(
      sizeof(hetra_bridge) + most_hosts * sizeof(hetra_remote_host), alignof(hetra_bridge));
  if (!bridge) return HETRA_ERROR_OUT_OF_MEMORY;
  *bridge = (hetra_bridge){{route, 1, admits, place, deliver, arrive, sent, destroy},
                           hetra_link_retain(link),
                           channel,
                           .finished = channel->step};
  for (int32_t rank = 0; rank < channel->size; rank++) {
    bridge->addresses[rank] = addresses[rank];
    bridge->host_of[rank] = -1;
  }
  for (int32_t rank = 0; rank < channel->size; rank++) {
    if (hetra_channel_is_local(channel, rank) || bridge->host_of[rank] >= 0) continue;
    add_host(bridge, sites, rank);
  }
  channel->bridge = bridge;
  return HETRA_OK;
}

void hetra_bridge_connect(hetra_bridge *bridge) {
  hetra_channel *channel = bridge->channel;
  for (int32_t rank = 0; rank < channel->size; rank++) {
    if (hetra_channel_is_local(channel, rank)) continue;
    channel->segments[rank] = hetra_stand_ins(channel->segments[hetra_agent_of(channel, rank)]) +
                              hetra_turn_of(channel, rank) / channel->neighbour_count;
  }
  bridge->inbox = &channel->segments[channel->rank]->inbox;
  hetra_link_attach(bridge->link, &bridge->route);
}

void hetra_bridge_close(hetra_bridge *bridge) {
  hetra_channel *channel = bridge->channel;
  hetra_link *link = hetra_channel_is_inherited(channel) ? NULL : bridge->link;
  if (link) hetra_link_detach(link, &bridge->route);
  for (int32_t i = 0; i < channel->neighbour_count; i++) {
    bridge->mappings[i] = channel->segments[channel->neighbours[i]];
  }
  hetra_route_release(&bridge->route);
  hetra_link_release(link);
}
