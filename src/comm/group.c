#include "comm/group.h"

#include "base/os/config.h"
#include "base/os/heap.h"
#include "base/trace/trace.h"
#include "base/util/sized.h"
#include "comm/device/fabric.h"
#include "comm/health.h"
#include "comm/link.h"
#include "comm/p2p/p2p.h"
#include "comm/protocol.h"
#include "comm/transports.h"

hetra_status hetra_group_options_read(const hetra_group_options *given,
                                      hetra_group_options *options) {
  *options = (hetra_group_options){0};
  if (!given) return HETRA_OK;
  return hetra_sized_read("hetra_group_options", given,
                          HETRA_SIZE_THROUGH(hetra_group_options, numa_node), options,
                          sizeof *options);
}

static int64_t timeout_duration(double seconds) {
  return seconds == HETRA_NO_TIMEOUT ? HETRA_FOREVER : hetra_duration(seconds);
}

static void set_defaults(hetra_forming *forming) {
  const hetra_channel *parent = forming->parent;
  forming->options =
      parent ? parent->options : (hetra_channel_options){.spin = -1, .numa_node = -1};
  forming->timeout = parent ? hetra_channel_timeout(parent) : HETRA_DEFAULT_TIMEOUT;
  if (parent) forming->seat.site = parent->site;
}

// What it has read by the time of a refusal, with defaults for the rest, serves to tell the others.
static hetra_status read_options(const hetra_group_options *given, hetra_forming *forming) {
  hetra_channel_options *channel = &forming->options;
  set_defaults(forming);
  hetra_group_options options;
  HETRA_TRY(hetra_group_options_read(given, &options));
  hetra_seat *seat = &forming->seat;
  if (options.name && *options.name) {
    seat->venue = hetra_venue_within(seat->venue, options.name, strlen(options.name));
  }
  double timeout = options.timeout_seconds, spin = options.spin_seconds;
  if (!(timeout >= 0 || timeout == HETRA_NO_TIMEOUT)) {
    return HETRA_INVALID("timeout_seconds is %g; it must be positive, 0 or HETRA_NO_TIMEOUT",
                         timeout);
  }
  if (!(spin >= 0 || spin == HETRA_NO_SPIN)) {
    return HETRA_INVALID("spin_seconds is %g; it must be positive, 0 or HETRA_NO_SPIN", spin);
  }
  if (options.bind_numa_node && options.numa_node < 0) {
    return HETRA_INVALID("numa_node is %d; it cannot be negative", options.numa_node);
  }
  if (spin != 0) channel->spin = spin < 0 ? 0 : hetra_duration(spin);
  if (options.interrupt) {
    channel->interrupt = options.interrupt;
    channel->interrupt_context = options.interrupt_context;
  }
  if (options.bind_numa_node) channel->numa_node = options.numa_node;
  if (timeout != 0) forming->timeout = timeout_duration(timeout);
  if (forming->parent) return HETRA_OK;
  if (timeout == 0) HETRA_TRY(hetra_config_duration("HETRA_TIMEOUT", &forming->timeout));
  return hetra_site(options.host, &seat->site);
}

static hetra_status check_size(int32_t size) {
  if (size >= 1 && size <= HETRA_MAX_GROUP_SIZE) return HETRA_OK;
  return HETRA_INVALID("the group's size is %d; it must be from 1 to %d", size,
                       HETRA_MAX_GROUP_SIZE);
}

hetra_status hetra_group_check_rank(int32_t rank, int32_t size) {
  HETRA_TRY(check_size(size));
  if (rank >= 0 && rank < size) return HETRA_OK;
  return HETRA_INVALID("rank is %d; in a group of %d it must be from 0 to %d", rank, size,
                       size - 1);
}

hetra_status hetra_group_check_one_host(int32_t size) {
  if (size <= HETRA_MAX_HOST_RANKS) return HETRA_OK;
  return HETRA_INVALID("the group's size is %d; at most %d ranks can be on one host", size,
                       HETRA_MAX_HOST_RANKS);
}

static HETRA_COLD void name_on_timeline(const hetra_channel *channel) {
  int32_t here = 0, own = channel->places[channel->rank];
  for (int32_t i = 0; i < channel->neighbour_count; i++) {
    here += channel->roster.processes[i].token == channel->roster.processes[own].token;
  }
  hetra_trace_name_rank(channel->rank, here > 1);
}

static HETRA_COLD hetra_status decline(const hetra_forming *forming) {
  hetra_channel channel;
  hetra_status status = hetra_channel_open(&channel, forming);
  hetra_channel_close(&channel);
  return status;
}

static hetra_status form(hetra_forming *forming, hetra_group **group) {
  hetra_group *formed = forming->prepared == HETRA_OK ? HETRA_NEW(hetra_group) : NULL;
  if (!formed) {
    if (forming->prepared == HETRA_OK) forming->prepared = HETRA_ERROR_OUT_OF_MEMORY;
    return decline(forming);
  }
  atomic_init(&formed->references, 1);
  // Asked before the ranks meet, so that all have the timeline's file open at once and so share it.
  bool is_traced = hetra_tracing();
  hetra_status status = hetra_channel_open(&formed->channel, forming);
  if (status == HETRA_OK) {
    if (is_traced && !forming->parent && forming->seat.size > 1) name_on_timeline(&formed->channel);
    *group = formed;
  } else {
    hetra_group_release(formed);
  }
  return status;
}

hetra_forming hetra_group_prepare(hetra_seat seat, const hetra_channel *parent,
                                  const hetra_group_options *options, hetra_group **group) {
  hetra_forming forming = {seat, .parent = parent};
  forming.prepared = read_options(options, &forming);
  if (!group) forming.prepared = HETRA_INVALID("group is NULL");
  return forming;
}

static hetra_status form_on_one_host(hetra_seat seat, const hetra_group_options *options,
                                     hetra_group **group) {
  HETRA_TRY(hetra_group_check_rank(seat.rank, seat.size));
  HETRA_TRY(hetra_group_check_one_host(seat.size));
  hetra_forming forming = hetra_group_prepare(seat, NULL, options, group);
  return form(&forming, group);
}

hetra_status hetra_group_duplicate(hetra_group *group, hetra_group **duplicate) {
  const hetra_channel *channel = &group->channel;
  hetra_forming forming = {{channel->roster.venue, channel->rank, channel->size, channel->site},
                           channel->options,
                           hetra_channel_timeout(channel),
                           .parent = channel};
  forming.options.fails_with_parent = true;
  HETRA_TRY(form(&forming, duplicate));
  (*duplicate)->channel.guardian = channel;
  (*duplicate)->channel.timeout = channel->timeout;
  return HETRA_OK;
}

hetra_status hetra_group_create_with_transport(const hetra_transport *transport,
                                               const hetra_group_options *options,
                                               hetra_group **group) {
  HETRA_REQUIRE(transport);
  hetra_transport table;
  HETRA_TRY(hetra_sized_read("hetra_transport", transport,
                             HETRA_SIZE_THROUGH(hetra_transport, close), &table, sizeof table));
  hetra_status status = hetra_group_check_rank(table.rank, table.size);
  if (!table.send || !table.receive)
    status = HETRA_INVALID("the transport's send or receive is NULL");
  if (status != HETRA_OK) {
    if (table.close) table.close(table.context);
    return status;
  }
  hetra_link *link;
  HETRA_TRY(hetra_link_open(&table, &link));
  hetra_forming forming = hetra_group_prepare((hetra_seat){.rank = table.rank, .size = table.size},
                                              NULL, options, group);
  forming.link = link;
  status = form(&forming, group);
  hetra_link_release(link);
  return status;
}

// Options that are refused are refused again once there is a transport to say so over.
static hetra_status connect(hetra_transport_request request, const hetra_group_options *options,
                            hetra_transport *transport) {
  hetra_forming forming = {0};
  hetra_ignore(read_options(options, &forming));
  request.timeout_seconds = hetra_seconds(forming.timeout);
  request.interrupt = forming.options.interrupt;
  request.interrupt_context = forming.options.interrupt_context;
  return hetra_transports_connect(&request, transport);
}

hetra_status hetra_group_create_with_mpi_handle(int32_t communicator,
                                                const hetra_group_options *options,
                                                hetra_group **group) {
  hetra_transport transport;
  hetra_status status =
      connect((hetra_transport_request){.communicator = &communicator}, options, &transport);
  if (status == HETRA_OK) return hetra_group_create_with_transport(&transport, options, group);
  return HETRA_FAIL(status, "cannot use the MPI communicator: %s", hetra_error_message());
}

static bool names_its_host(const hetra_group_options *given) {
  hetra_group_options options;
  return hetra_config_text("HETRA_HOST") ||
         (hetra_group_options_read(given, &options) == HETRA_OK && options.host && *options.host);
}

hetra_status hetra_group_create(const hetra_group_options *options, hetra_group **group) {
  hetra_seat seat;
  const char *spread;
  HETRA_TRY(hetra_seat_from_launcher(&seat, &spread));
  HETRA_TRY(check_size(seat.size));
  // The launcher's MPI knows its own ranks even where no variable names the job.
  bool is_nameless = !seat.venue.key[0] && !seat.venue.key[1];
  if (seat.size == 1 || !(spread || is_nameless || names_its_host(options))) {
    return form_on_one_host(seat, options, group);
  }
  hetra_transport transport;
  hetra_status status = connect((hetra_transport_request){.size = seat.size}, options, &transport);
  if (status == HETRA_OK) return hetra_group_create_with_transport(&transport, options, group);
  if (status != HETRA_ERROR_NO_TRANSPORT) return status;
  if (!spread && is_nameless) {
    return HETRA_FAIL(status,
                      "nothing tells this job from others on the host, since its launcher is in "
                      "another PID namespace; give it a HETRA_JOB of its own; %s",
                      hetra_error_message());
  }
  // The names may all be the same, and the rendezvous will tell if they are not.
  if (!spread) return form_on_one_host(seat, options, group);
  return HETRA_FAIL(status,
                    "%s says that the job's %d ranks are on several "
                    "hosts" HETRA_NO_TRANSPORT_ADVICE "; %s",
                    spread, seat.size, hetra_error_message());
}

hetra_status hetra_group_create_with_id(const hetra_group_id *id, int32_t rank, int32_t size,
                                        const hetra_group_options *options, hetra_group **group) {
  HETRA_REQUIRE(id);
  hetra_seat seat = {.rank = rank, .size = size};
  HETRA_TRY(hetra_venue_from_id(id, &seat.venue));
  return form_on_one_host(seat, options, group);
}

typedef struct proposal {
  uint64_t host;  // 0 if the rank cannot tell
  uint64_t user;
  hetra_venue venue;
} proposal;

typedef struct ballot {
  hetra_all_gather_function all_gather;
  void *context;
  proposal mine, all[HETRA_MAX_GROUP_SIZE];
} ballot;

static hetra_status gather_proposals(void *argument) {
  ballot *b = argument;
  return b->all_gather(b->context, &b->mine, b->all, sizeof b->mine);
}

hetra_status hetra_group_create_with_all_gather(hetra_all_gather_function all_gather, void *context,
                                                int32_t rank, int32_t size,
                                                const hetra_group_options *options,
                                                hetra_group **group) {
  HETRA_REQUIRE(all_gather);
  HETRA_TRY(hetra_group_check_rank(rank, size));
  // Nothing may keep this rank from the all-gather, in which the others would wait for ever.
  ballot b = {
      all_gather, context, {0, hetra_user_id(), {{hetra_process_token(), (uint64_t)hetra_now()}}}};
  hetra_ignore(hetra_host_token(&b.mine.host));
  hetra_ignore(hetra_entropy(&b.mine.venue, sizeof b.mine.venue));
  HETRA_TRY(hetra_call_user(gather_proposals, &b));
  if (memcmp(&b.all[rank], &b.mine, sizeof b.mine) != 0) {
    return HETRA_INVALID("all_gather did not put rank %d's bytes at position %d", rank, rank);
  }
  for (int32_t other = 1; other < size; other++) {
    bool are_known = b.all[other].host && b.all[0].host;
    if (are_known && b.all[other].host != b.all[0].host) return hetra_blame_distance(0, other);
    if (b.all[other].user == b.all[0].user) continue;
    return HETRA_INVALID("rank 0 is user %" PRIu64
                         " and rank %d is user %" PRIu64 HETRA_ONE_USER_ADVICE,
                         b.all[0].user, other, b.all[other].user);
  }
  return form_on_one_host((hetra_seat){b.all[0].venue, rank, size}, options, group);
}

hetra_status hetra_group_create_subgroup(hetra_group *parent, int32_t size, const int32_t *members,
                                         const hetra_group_options *options, hetra_group **group) {
  HETRA_REQUIRE(parent);
  HETRA_REQUIRE(members);
  HETRA_TRY(check_size(size));
  const hetra_channel *outer = &parent->channel;
  if (hetra_channel_is_inherited(outer)) return hetra_group_status(parent);
  hetra_seat seat = {.rank = -1, .size = size, .members = members};
  bool is_member[HETRA_MAX_GROUP_SIZE] = {0};
  for (int32_t i = 0; i < size; i++) {
    if (members[i] < 0 || members[i] >= outer->size || is_member[members[i]]) {
      return HETRA_INVALID("members[%d] is %d; members are distinct ranks from 0 to %d", i,
                           members[i], outer->size - 1);
    }
    is_member[members[i]] = true;
    if (members[i] == outer->rank) seat.rank = i;
    if (members[i] < members[seat.host]) seat.host = i;
  }
  if (seat.rank < 0) {
    return HETRA_INVALID("rank %d is not among the members, and only they call", outer->rank);
  }
  // By the lowest member alone, so that ranks whose lists differ otherwise meet and are told.
  seat.venue = hetra_venue_within(outer->roster.venue, &members[seat.host], sizeof *members);
  hetra_forming forming = hetra_group_prepare(seat, outer, options, group);
  return form(&forming, group);
}

hetra_group *hetra_group_retain(hetra_group *group) {
  if (group) hetra_reference_add(&group->references);
  return group;
}

void hetra_group_release(hetra_group *group) {
  if (!group || !hetra_reference_drop(&group->references)) return;
  hetra_fabric_vacate(&group->fabric);
  hetra_teams_destroy(&group->teams, &group->channel);
  hetra_channel_close(&group->channel);
  hetra_heap_free(group);
}

int32_t hetra_group_rank(const hetra_group *group) { return group ? group->channel.rank : -1; }
int32_t hetra_group_size(const hetra_group *group) { return group ? group->channel.size : -1; }

hetra_status hetra_group_status(hetra_group *group) {
  HETRA_REQUIRE(group);
  return hetra_channel_status(&group->channel);
}

hetra_status hetra_group_set_timeout(hetra_group *group, double seconds) {
  HETRA_REQUIRE(group);
  if (!(seconds > 0 || seconds == HETRA_NO_TIMEOUT)) {
    return HETRA_INVALID("seconds is %g; it must be positive or HETRA_NO_TIMEOUT", seconds);
  }
  atomic_store_explicit(group->channel.timeout, timeout_duration(seconds), memory_order_relaxed);
  return HETRA_OK;
}

double hetra_group_timeout(const hetra_group *group) {
  int64_t timeout = group ? hetra_channel_timeout(&group->channel) : 0;
  return timeout >= HETRA_FOREVER ? HETRA_NO_TIMEOUT : hetra_seconds(timeout);
}

void hetra_group_close(hetra_group *group) {
  if (!group) return;
  hetra_channel_leave(&group->channel);
  hetra_p2p_notice_trouble(&group->channel);
}

void hetra_group_abort(hetra_group *group, const char *reason) {
  if (!group) return;
  hetra_set_message("rank %d aborted the group%s%s", group->channel.rank, reason ? ": " : "",
                    reason ? reason : "");
  hetra_channel_fail(&group->channel, HETRA_ERROR_ABORTED);
  hetra_p2p_notice_trouble(&group->channel);
}
