#include "comm/bootstrap/net.h"

#include "base/os/process.h"
#include "comm/bootstrap/protocol.h"

// An all-gather of frames: this rank sends one to each peer, and waits for one from each.
typedef struct round {
  hetra_net_bootstrap *net;
  hetra_header own;
  bool heard[HETRA_MAX_GROUP_SIZE];
  int32_t absent;
  hetra_status status;
} round;

static void send_to_all(const hetra_net_bootstrap *net, hetra_header *header, const char *text) {
  header->route = net->route;
  for (int32_t rank = 0; rank < net->info->size; rank++) {
    if (rank == net->info->rank) continue;
    hetra_link_send(net->link, net->link_peers[rank], (hetra_dispatch){header, .text = text});
  }
}

static bool is_refused(hetra_net_bootstrap *net) {
  if (!net->refused &&
      hetra_link_take(net->link, net->route, HETRA_FRAME_REFUSAL, &net->refusal) >= 0) {
    net->refused = hetra_reported_failure(net->refusal.header.notice.status);
  }
  return net->refused;
}

static hetra_status refusal(hetra_net_bootstrap *net) {
  return is_refused(net) ? HETRA_FAIL(net->refused, "%s", net->refusal.text) : HETRA_OK;
}

// The ranks in `excused` have sent READY, so they may already have finished and exited.
static hetra_status check(hetra_net_bootstrap *net, const bool *excused) {
  HETRA_TRY(hetra_link_poll(net->link));
  HETRA_TRY(refusal(net));
  for (int32_t rank = 0; rank < net->info->size; rank++) {
    if (excused && excused[rank]) continue;
    HETRA_TRY(hetra_link_check(net->link, net->link_peers[rank], rank));
  }
  return HETRA_OK;
}

hetra_status hetra_net_bootstrap_check(hetra_net_bootstrap *net) { return check(net, NULL); }

static void record_hello(round *r, int32_t rank, const hetra_header *theirs) {
  r->net->host_ids[rank] = theirs->hello.host_id;
  if (rank == r->net->info->root) r->net->address = theirs->hello.address;
  if (theirs->hello.order == r->own.hello.order) return;
  r->status = hetra_blame_order(r->own.hello.member, theirs->hello.member);
}

// Includes this rank's own sends, since nothing may poll the link once the group exists.
static bool is_complete(const round *r) {
  return !r->absent && !hetra_link_is_sending(r->net->link, r->net->route);
}

static bool is_over(void *context) {
  round *r = context;
  hetra_net_bootstrap *net = r->net;
  hetra_frame frame;
  hetra_frame_kind kind = (hetra_frame_kind)r->own.kind;
  for (int32_t from; (from = hetra_link_take(net->link, net->route, kind, &frame)) >= 0;) {
    int32_t rank = 0;
    while (rank < net->info->size && net->link_peers[rank] != from) rank++;
    if (rank == net->info->size || r->heard[rank]) continue;
    r->heard[rank] = true;
    r->absent--;
    if (kind == HETRA_FRAME_HELLO) record_hello(r, rank, &frame.header);
  }
  return r->status || is_complete(r) || is_refused(net);
}

static hetra_status timed_out(const round *r) {
  int32_t absent[HETRA_MAX_GROUP_SIZE], count = 0;
  for (int32_t rank = 0; rank < r->net->info->size; rank++) {
    if (!r->heard[rank]) absent[count++] = rank;
  }
  return hetra_blame_absence(r->net->info->rank, r->net->info->size, absent, count);
}

static hetra_status all_gather_frames(hetra_net_bootstrap *net, hetra_header own) {
  round r = {net, own, .absent = net->info->size - 1};
  r.heard[net->info->rank] = true;
  send_to_all(net, &own, NULL);
  for (int64_t since = hetra_now(), deadline = hetra_awake_time() + net->timeout;;) {
    hetra_link_wait(net->link, &(hetra_eventcount){0}, is_over, &r, since, 0,
                    hetra_next_slice(deadline));
    if (r.status || is_complete(&r)) return r.status;
    bool is_last = own.kind == HETRA_FRAME_READY;
    HETRA_TRY(check(net, is_last ? r.heard : NULL));
    HETRA_TRY((is_last ? net->watch_later : net->watch)(net->context));
    if (hetra_awake_time() >= deadline) return r.absent ? timed_out(&r) : HETRA_OK;
  }
}

hetra_status hetra_net_bootstrap_begin(hetra_net_bootstrap *net) {
  const hetra_rank_info *info = net->info;
  HETRA_TRY(hetra_entropy(&net->address, sizeof net->address));
  net->host_ids[info->rank] = info->host_id;
  hetra_header hello = {.kind = HETRA_FRAME_HELLO,
                        .hello = {info->host_id, hetra_rank_info_order(info), net->address,
                                  info->members ? info->members[info->rank] : info->rank}};
  HETRA_TRY(all_gather_frames(net, hello));
  for (int32_t first = 0; first < info->size; first++) {
    int32_t count = 0;
    for (int32_t rank = first; rank < info->size; rank++) {
      count += net->host_ids[rank] == net->host_ids[first];
    }
    if (count <= HETRA_MAX_HOST_RANKS) continue;
    return HETRA_INVALID("%d ranks are on the host of rank %d, and at most %d can be", count, first,
                         HETRA_MAX_HOST_RANKS);
  }
  return HETRA_OK;
}

hetra_status hetra_net_bootstrap_end(hetra_net_bootstrap *net, hetra_status status) {
  if (status == HETRA_OK)
    status = all_gather_frames(net, (hetra_header){.kind = HETRA_FRAME_READY});
  if (status == HETRA_OK) return status;
  // A peer's refusal is the likelier root cause of this rank's failure.
  if (net->refused) status = refusal(net);
  hetra_header header = {.kind = HETRA_FRAME_REFUSAL, .notice.status = (int32_t)status};
  send_to_all(net, &header, hetra_error_message());
  hetra_link_flush(net->link, net->route);
  hetra_link_report_failure(net->link, status, net->timeout);
  return status;
}
