#include "comm/summit.h"

#include "base/os/process.h"
#include "comm/protocol.h"

// One frame from each other rank.
typedef struct round {
  hetra_summit *summit;
  hetra_header own;
  bool heard[HETRA_MAX_GROUP_SIZE];
  int32_t absent;
  hetra_status status;
} round;

static void tell_all(const hetra_summit *summit, hetra_header *header, const char *text) {
  header->route = summit->route;
  for (int32_t rank = 0; rank < summit->seat->size; rank++) {
    if (rank == summit->seat->rank) continue;
    hetra_link_send(summit->link, summit->addresses[rank], (hetra_dispatch){header, .text = text});
  }
}

static bool is_refused(hetra_summit *summit) {
  if (!summit->refused &&
      hetra_link_take(summit->link, summit->route, HETRA_FRAME_REFUSAL, &summit->refusal) >= 0) {
    summit->refused = hetra_reported_failure(summit->refusal.header.notice.status);
  }
  return summit->refused;
}

static hetra_status refusal(hetra_summit *summit) {
  return is_refused(summit) ? HETRA_FAIL(summit->refused, "%s", summit->refusal.text) : HETRA_OK;
}

// A rank that has said READY may have gone on, and even gone.
static hetra_status check(hetra_summit *summit, const bool *excused) {
  HETRA_TRY(hetra_link_poll(summit->link));
  HETRA_TRY(refusal(summit));
  for (int32_t rank = 0; rank < summit->seat->size; rank++) {
    if (excused && excused[rank]) continue;
    HETRA_TRY(hetra_link_check(summit->link, summit->addresses[rank], rank));
  }
  return HETRA_OK;
}

hetra_status hetra_summit_check(hetra_summit *summit) { return check(summit, NULL); }

static void hear_hello(round *r, int32_t rank, const hetra_header *theirs) {
  r->summit->sites[rank] = theirs->hello.site;
  if (rank == r->summit->seat->host) r->summit->venue = theirs->hello.venue;
  if (theirs->hello.order == r->own.hello.order) return;
  r->status = hetra_blame_order(r->own.hello.member, theirs->hello.member);
}

// Nothing would move this rank's own frames once the group has formed.
static bool is_complete(const round *r) {
  return !r->absent && !hetra_link_is_sending(r->summit->link, r->summit->route);
}

static bool is_over(void *context) {
  round *r = context;
  hetra_summit *summit = r->summit;
  hetra_frame frame;
  hetra_frame_kind kind = (hetra_frame_kind)r->own.kind;
  for (int32_t from; (from = hetra_link_take(summit->link, summit->route, kind, &frame)) >= 0;) {
    int32_t rank = 0;
    while (rank < summit->seat->size && summit->addresses[rank] != from) rank++;
    if (rank == summit->seat->size || r->heard[rank]) continue;
    r->heard[rank] = true;
    r->absent--;
    if (kind == HETRA_FRAME_HELLO) hear_hello(r, rank, &frame.header);
  }
  return r->status || is_complete(r) || is_refused(summit);
}

static hetra_status timed_out(const round *r) {
  int32_t absent[HETRA_MAX_GROUP_SIZE], count = 0;
  for (int32_t rank = 0; rank < r->summit->seat->size; rank++) {
    if (!r->heard[rank]) absent[count++] = rank;
  }
  return hetra_blame_absence(r->summit->seat->rank, r->summit->seat->size, absent, count);
}

static hetra_status go_round(hetra_summit *summit, hetra_header own) {
  round r = {summit, own, .absent = summit->seat->size - 1};
  r.heard[summit->seat->rank] = true;
  tell_all(summit, &own, NULL);
  for (int64_t since = hetra_now(), deadline = hetra_awake_time() + summit->timeout;;) {
    hetra_link_wait(summit->link, &(hetra_eventcount){0}, is_over, &r, since, 0,
                    hetra_next_slice(deadline));
    if (r.status || is_complete(&r)) return r.status;
    bool is_last = own.kind == HETRA_FRAME_READY;
    HETRA_TRY(check(summit, is_last ? r.heard : NULL));
    HETRA_TRY((is_last ? summit->watch_later : summit->watch)(summit->context));
    if (hetra_awake_time() >= deadline) return r.absent ? timed_out(&r) : HETRA_OK;
  }
}

hetra_status hetra_summit_greet(hetra_summit *summit) {
  const hetra_seat *seat = summit->seat;
  HETRA_TRY(hetra_entropy(&summit->venue, sizeof summit->venue));
  summit->sites[seat->rank] = seat->site;
  hetra_header hello = {.kind = HETRA_FRAME_HELLO,
                        .hello = {seat->site, hetra_seat_order(seat), summit->venue,
                                  seat->members ? seat->members[seat->rank] : seat->rank}};
  HETRA_TRY(go_round(summit, hello));
  for (int32_t first = 0; first < seat->size; first++) {
    int32_t count = 0;
    for (int32_t rank = first; rank < seat->size; rank++) {
      count += summit->sites[rank] == summit->sites[first];
    }
    if (count <= HETRA_MAX_HOST_RANKS) continue;
    return HETRA_INVALID("%d ranks are on the host of rank %d, and at most %d can be", count, first,
                         HETRA_MAX_HOST_RANKS);
  }
  return HETRA_OK;
}

hetra_status hetra_summit_conclude(hetra_summit *summit, hetra_status status) {
  if (status == HETRA_OK) status = go_round(summit, (hetra_header){.kind = HETRA_FRAME_READY});
  if (status == HETRA_OK) return status;
  // Another's refusal is the likelier cause of whatever has gone wrong here.
  if (summit->refused) status = refusal(summit);
  hetra_header header = {.kind = HETRA_FRAME_REFUSAL, .notice.status = (int32_t)status};
  tell_all(summit, &header, hetra_error_message());
  hetra_link_flush(summit->link, summit->route);
  hetra_link_report_failure(summit->link, status, summit->timeout);
  return status;
}
