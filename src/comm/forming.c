// Opens and closes a channel: a rendezvous on each host, within a summit if there may be several.
#include "base/os/file.h"
#include "base/os/liveness.h"
#include "base/os/pages.h"
#include "base/os/shared_memory.h"
#include "comm/bridge.h"
#include "comm/health.h"
#include "comm/p2p/p2p.h"
#include "comm/protocol.h"
#include "comm/summit.h"

typedef struct opening {
  hetra_channel *channel;
  const hetra_forming *forming;
  hetra_meeting meeting;
  hetra_summit summit;  // if it has a link
} opening;

static int64_t memory_size(const hetra_channel *channel) {
  return (1 + hetra_wards_each(channel)) * (int64_t)sizeof(hetra_segment);
}

static void start_counting(hetra_segment *segment, uint32_t step) {
  for (int i = 0; i < 2; i++) atomic_init(&segment->lanes[0].flags[i].step, step);
}

static hetra_status prepare(hetra_channel *channel, hetra_credentials *credentials) {
  HETRA_TRY(hetra_shared_memory_create_with_annex("hetra-channel", memory_size(channel),
                                                  &credentials->memory));
  HETRA_TRY(hetra_liveness_pipe_open(&channel->own_lifeline, &credentials->lifeline));
  void *memory;
  HETRA_TRY(hetra_shared_memory_map(credentials->memory, memory_size(channel), &memory));
  hetra_segment *segment = channel->segments[channel->rank] = memory;
  if (channel->options.numa_node >= 0) {
    hetra_pages_prefer_node(segment, memory_size(channel), channel->options.numa_node);
  }
  // Touched here so that the pages are on this rank's node, and no call waits for a fault.
  if (channel->size > 1) memset(segment, 0, offsetof(hetra_segment, lanes[1]));
  start_counting(segment, channel->step);
  for (int32_t i = 0; i < hetra_wards_each(channel); i++) {
    start_counting(&hetra_stand_ins(segment)[i], channel->step);
  }
  return HETRA_OK;
}

static void make_room(void *context) {
  hetra_credentials_close(&((opening *)context)->meeting.credentials);
}

static hetra_status attach(void *context, const hetra_roster *roster, hetra_credentials *all) {
  hetra_channel *channel = ((opening *)context)->channel;
  int32_t own = channel->places[channel->rank];
  channel->roster = *roster;
  for (int32_t i = 0; i < channel->neighbour_count; i++) {
    if (i == own) continue;
    void *memory;
    HETRA_TRY(hetra_shared_memory_map(all[i].memory, memory_size(channel), &memory));
    channel->segments[channel->neighbours[i]] = memory;
    hetra_close(&all[i].memory);
    if (roster->processes[i].token == roster->processes[own].token) {
      channel->shares_process = true;
    } else {
      HETRA_TRY(hetra_liveness_pipe_adopt(&all[i].lifeline, &channel->lifelines[i]));
    }
  }
  return HETRA_OK;
}

static hetra_status watch_interrupt(void *context) {
  return hetra_channel_check_interrupt(((opening *)context)->channel);
}

static hetra_status watch(void *context) {
  const opening *state = context;
  const hetra_channel *parent = state->forming->parent;
  const hetra_seat *seat = &state->forming->seat;
  if (state->channel->options.fails_with_parent) HETRA_TRY(hetra_channel_failure(parent));
  hetra_status status =
      parent ? hetra_channel_check_members(parent, (hetra_ranks){seat->members, seat->size})
             : HETRA_OK;
  if (status == HETRA_OK) return watch_interrupt(context);
  return HETRA_FAIL(status, "in the parent group, %s", hetra_error_message());
}

static hetra_status watch_all_hosts(void *context) {
  HETRA_TRY(hetra_summit_check(&((opening *)context)->summit));
  return watch(context);
}

// With no sites, all ranks are neighbours.
static void find_neighbours(hetra_channel *channel, const uint64_t *sites) {
  for (int32_t rank = 0; rank < channel->size; rank++) {
    bool is_local = !sites || sites[rank] == sites[channel->rank];
    int32_t place = is_local ? channel->neighbour_count++ : channel->neighbour_count - rank - 1;
    if (is_local) channel->neighbours[place] = rank;
    channel->places[rank] = (int16_t)place;
  }
}

static hetra_status meet_neighbours(opening *state) {
  hetra_channel *channel = state->channel;
  hetra_status status = hetra_rendezvous(&state->meeting);
  // Peers may have been told to go ahead, and must then see this rank leave.
  hetra_segment *first = channel->segments[channel->neighbours[0]];
  if (first && channel->segments[channel->rank]) channel->commons = &first->commons;
  return status;
}

static hetra_status meet_on_one_host(opening *state) {
  find_neighbours(state->channel, NULL);
  hetra_meeting *meeting = &state->meeting;
  if (meeting->prepared == HETRA_OK) {
    meeting->prepared = prepare(state->channel, &meeting->credentials);
  }
  if (meeting->prepared != HETRA_OK) make_room(state);
  return meet_neighbours(state);
}

static hetra_status blame_self(const opening *state, hetra_status status) {
  return status ? hetra_blame_joining(state->channel->rank, status, hetra_error_message()) : status;
}

static hetra_status meet_across_hosts(opening *state) {
  hetra_channel *channel = state->channel;
  hetra_summit *summit = &state->summit;
  HETRA_TRY(blame_self(state, state->forming->prepared));
  HETRA_TRY(hetra_summit_greet(summit));
  find_neighbours(channel, summit->sites);
  if (channel->neighbour_count < channel->size) {
    HETRA_TRY(blame_self(state, hetra_bridge_build(channel, summit->link, summit->route,
                                                   summit->addresses, summit->sites)));
  }
  HETRA_TRY(blame_self(state, prepare(channel, &state->meeting.credentials)));
  uint64_t site = summit->seat->site;
  state->meeting.seat =
      (hetra_seat){hetra_venue_within(summit->venue, &site, sizeof site),
                   channel->places[channel->rank], channel->neighbour_count, site};
  state->meeting.watch = watch_all_hosts;
  hetra_status status = meet_neighbours(state);
  channel->roster.venue = summit->venue;
  // Before READY, after which the others may send.
  if (status == HETRA_OK && channel->bridge) hetra_bridge_connect(channel->bridge);
  return status;
}

// Leaves the summit without a link if the ranks are known to be neighbours.
static void plan_summit(opening *state) {
  const hetra_forming *forming = state->forming;
  const hetra_seat *seat = &forming->seat;
  hetra_bridge *outer = forming->parent ? forming->parent->bridge : NULL;
  hetra_summit *summit = &state->summit;
  *summit = (hetra_summit){seat,
                           forming->link,
                           .timeout = forming->timeout,
                           .watch = watch,
                           .watch_later = watch_interrupt,
                           .context = state};
  for (int32_t rank = 0; rank < seat->size; rank++) {
    int32_t member = seat->members ? seat->members[rank] : rank;
    summit->addresses[rank] = outer ? outer->addresses[member] : member;
    if (outer && !hetra_channel_is_local(forming->parent, member)) summit->link = outer->link;
  }
  if (!outer || !summit->link) return;
  // The nth attempt at a venue meets the others' nth, whatever is left over from earlier ones.
  uint64_t set = hetra_seat_set(seat);
  hetra_venue venue = hetra_venue_within(seat->venue, &set, sizeof set);
  int64_t attempt = hetra_link_tally(outer->link, &outer->route, venue.key[0]);
  summit->route = hetra_venue_within(venue, &attempt, sizeof attempt).key[0];
}

hetra_status hetra_channel_open(hetra_channel *channel, const hetra_forming *forming) {
  *channel = (hetra_channel){.rank = forming->seat.rank,
                             .size = forming->seat.size,
                             .generation = hetra_fork_generation(),
                             .step = HETRA_FIRST_STEP - 1,
                             .lanes = 1,
                             .options = forming->options,
                             .timeout = &channel->own_timeout,
                             .own_timeout = forming->timeout,
                             .site = forming->seat.site,
                             .own_lifeline = -1};
  for (int32_t i = 0; i < HETRA_MAX_HOST_RANKS; i++) channel->lifelines[i] = -1;
  opening state = {channel,
                   forming,
                   {.seat = forming->seat,
                    .names = channel->neighbours,
                    .timeout = forming->timeout,
                    .prepared = forming->prepared,
                    .credentials = {-1, -1},
                    .make_room = make_room,
                    .attach = attach,
                    .watch = watch,
                    .context = &state}};
  plan_summit(&state);
  hetra_status status = state.summit.link
                            ? hetra_summit_conclude(&state.summit, meet_across_hosts(&state))
                            : meet_on_one_host(&state);
  make_room(&state);
  return status;
}

void hetra_channel_close(hetra_channel *channel) {
  hetra_p2p_destroy(channel);
  if (channel->commons) hetra_channel_leave(channel);
  for (int32_t i = 0; i < channel->neighbour_count; i++) {
    if (!channel->bridge) hetra_shared_memory_unmap(channel->segments[channel->neighbours[i]]);
    hetra_liveness_pipe_release(channel->lifelines[i]);
  }
  if (channel->bridge) hetra_bridge_close(channel->bridge);
  hetra_liveness_pipe_release(channel->own_lifeline);
}
