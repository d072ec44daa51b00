// The side of a rendezvous that listens, checks each guest and introduces them all.
#include "base/os/file.h"
#include "base/os/process.h"
#include "base/os/socket.h"
#include "comm/bootstrap/protocol.h"

#define MAX_STRANGERS 64  // connections that have not said hello yet

// Sockets are served in this order, so that new callers cannot keep a guest from being heard.
enum { STRANGERS = HETRA_MAX_HOST_RANKS, DOOR = STRANGERS + MAX_STRANGERS };

typedef struct host {
  hetra_participant *self;
  int32_t rank;
  int sockets[DOOR + 1];  // the guests' by rank
  uint32_t accepted, stranger_places;
  uint64_t absent;  // a bit for each rank that has not been heard from, or is being waited for
  hetra_cpu_share cpus;
  hetra_peer_table peer_table;
} host;

static uint64_t bit(int32_t rank) {
  return rank >= 0 && rank < HETRA_MAX_HOST_RANKS ? UINT64_C(1) << rank : 0;
}

static hetra_status timed_out(const host *h, int32_t waiter) {
  int32_t absent[HETRA_MAX_HOST_RANKS], count = 0;
  for (int32_t rank = 0; rank < HETRA_MAX_HOST_RANKS; rank++) {
    if (h->absent & bit(rank)) absent[count++] = hetra_name_of(h->self, rank);
  }
  return hetra_blame_absence(hetra_name_of(h->self, waiter), h->self->local->info.size, absent,
                             count);
}

static hetra_status blame(const host *h, int32_t rank, hetra_status status, const char *reason) {
  return hetra_blame_joining(hetra_name_of(h->self, rank), status, reason);
}

static hetra_status own_fault(const host *h, hetra_status status) {
  return status == HETRA_OK ? status : blame(h, h->rank, status, hetra_error_message());
}

// Only another thread of this rank can be holding a subgroup's venue, and they take turns.
static hetra_status listen_at_venue(host *h) {
  const hetra_local_bootstrap *local = h->self->local;
  int64_t deadline = h->self->deadline;
  if (!local->info.members) deadline = hetra_min(deadline, hetra_awake_time() + hetra_grace);
  for (;; hetra_sleep(5 * HETRA_MILLISECOND)) {
    HETRA_TRY(hetra_socket_listen(h->self->socket_name.text, &h->sockets[DOOR]));
    if (h->sockets[DOOR] >= 0) return HETRA_OK;
    if (local->info.members) HETRA_TRY(local->watch(local->context));
    if (hetra_awake_time() < deadline) continue;
    int holder;
    HETRA_TRY(hetra_socket_connect(h->self->socket_name.text, &holder));  // it may be another user
    hetra_close(&holder);
    return HETRA_FAIL(HETRA_ERROR_BUSY,
                      "another rank %d is forming a group at @%s; give each job its own HETRA_JOB "
                      "or id, and groups that form together their own names",
                      h->rank, h->self->socket_name.text);
  }
}

static void dismiss_strangers(host *h) {
  for (int32_t i = STRANGERS; i < DOOR; i++) hetra_close(&h->sockets[i]);
}

// Strangers may be what has used up the descriptors, so from the first shortage on they come one at
// a time. False if they do already.
static bool thin_the_crowd(host *h) {
  if (h->stranger_places == 1) return false;
  h->stranger_places = 1;
  dismiss_strangers(h);
  return true;
}

// The oldest stranger makes room. If it was a guest after all, it will call again.
static hetra_status accept_stranger(host *h) {
  int *place = &h->sockets[STRANGERS + h->accepted++ % h->stranger_places];
  hetra_close(place);
  hetra_status status = hetra_socket_accept(h->sockets[DOOR], place);
  return status == HETRA_OK || thin_the_crowd(h) ? HETRA_OK : own_fault(h, status);
}

// A subgroup's guest is known by its place in the host's list, whatever its own list says. One that
// has no place there is early for a later subgroup.
static hetra_status receive_hello(const host *h, int connection, hetra_local_message *hello,
                                  hetra_rank_fds *fds) {
  const hetra_rank_info *info = &h->self->local->info;
  hetra_status status = hetra_local_message_receive(connection, hello, fds, fds ? 1 : 0);
  if (!info->members || !hetra_stamp_is_own(hello->stamp)) return status;
  hello->rank = 0;
  while (hello->rank < info->size && info->members[hello->rank] != hello->member) hello->rank++;
  if (hello->rank == info->size) hello->kind = 0;
  return status;
}

static hetra_status check_hello(const host *h, const hetra_local_message *hello) {
  const hetra_local_message *own = &h->self->hello;
  if (!hetra_stamp_is_own(hello->stamp)) {
    return hetra_blame_version(hetra_name_of(h->self, hello->rank), hello->stamp,
                               hetra_name_of(h->self, h->rank));
  }
  if (hello->set != own->set) {
    return HETRA_FAIL(
        HETRA_ERROR_MISMATCH,
        "the parent's ranks %d and %d wait for each other in subgroups with different "
        "members, %d and %d of them",
        own->member, hello->member, own->size, hello->size);
  }
  if (hello->size != own->size) {
    return HETRA_FAIL(HETRA_ERROR_MISMATCH, "rank %d expects a group of %d but rank %d expects %d",
                      hello->rank, hello->size, h->rank, own->size);
  }
  if (hello->order != own->order) return hetra_blame_order(own->member, hello->member);
  if (!(h->absent & bit(hello->rank))) {
    return HETRA_FAIL(HETRA_ERROR_MISMATCH, "two members of the group both claim to be rank %d",
                      hello->rank);
  }
  if (hello->status) return blame(h, hello->rank, hetra_local_message_status(hello), hello->text);
  return hello->host_id == own->host_id ? HETRA_OK : hetra_blame_distance(h->rank, hello->rank);
}

static hetra_status greet(host *h, int *stranger) {
  hetra_local_message hello;
  hetra_rank_fds fds = {-1, -1};
  hetra_status status = receive_hello(h, *stranger, &hello, &fds);
  bool has_spoken = status == HETRA_OK || status == HETRA_ERROR_PEER_DIED || hello.kind;
  if ((has_spoken && hello.kind != HETRA_LOCAL_HELLO) ||
      (status != HETRA_OK && thin_the_crowd(h))) {
    hetra_rank_fds_close(&fds);
    hetra_close(stranger);
    return HETRA_OK;
  }
  status = status == HETRA_OK ? check_hello(h, &hello) : own_fault(h, status);
  if (status == HETRA_OK)
    status = own_fault(h, hetra_local_message_say(h->self, *stranger, HETRA_LOCAL_WELCOME));
  h->absent &= ~bit(hello.rank);
  if (status != HETRA_OK) {
    hetra_local_message refusal = hetra_local_message_compose(h->self, HETRA_LOCAL_FAILED, status);
    hetra_local_message_tell(*stranger, &refusal);
    hetra_rank_fds_close(&fds);
    hetra_close(stranger);
    return status;
  }
  h->sockets[hello.rank] = *stranger;
  *stranger = -1;
  h->self->all[hello.rank] = fds;
  h->peer_table.processes[hello.rank] = hello.peer_table.processes[0];
  hetra_cpu_share_merge(&h->cpus, &hello.cpus);
  return HETRA_OK;
}

static hetra_status hear_guest(host *h, int32_t rank) {
  hetra_local_message word;
  hetra_status status = hetra_local_message_receive(h->sockets[rank], &word, NULL, 0);
  if (status == HETRA_ERROR_PEER_DIED) return hetra_blame_death(hetra_name_of(h->self, rank));
  HETRA_TRY(own_fault(h, status));
  if (word.kind == HETRA_LOCAL_READY) {
    h->absent &= ~bit(rank);
    return HETRA_OK;
  }
  if (word.status == HETRA_ERROR_TIMEOUT) return timed_out(h, rank);
  return blame(h, rank, hetra_local_message_status(&word), word.text);
}

static hetra_status await_absent(host *h) {
  const hetra_local_bootstrap *local = h->self->local;
  while (h->absent) {
    int32_t ready =
        hetra_poll(h->sockets, HETRA_COUNT_OF(h->sockets), hetra_next_slice(h->self->deadline));
    if (ready == DOOR) {
      HETRA_TRY(accept_stranger(h));
    } else if (ready >= 0) {
      HETRA_TRY(ready >= STRANGERS ? greet(h, &h->sockets[ready]) : hear_guest(h, ready));
    }
    if (!h->absent) break;
    HETRA_TRY(own_fault(h, local->watch(local->context)));
    if (hetra_awake_time() >= h->self->deadline) return timed_out(h, h->rank);
  }
  return HETRA_OK;
}

static void close_door(host *h) {
  hetra_close(&h->sockets[DOOR]);
  dismiss_strangers(h);
}

static hetra_status introduce(host *h) {
  hetra_participant *self = h->self;
  const hetra_local_bootstrap *local = self->local;
  HETRA_TRY(own_fault(h, hetra_entropy(&h->peer_table.address, sizeof h->peer_table.address)));
  h->peer_table.cpus = hetra_cpu_share_count(&h->cpus);
  hetra_local_message peer_table =
      hetra_local_message_compose(self, HETRA_LOCAL_PEER_TABLE, HETRA_OK);
  peer_table.peer_table = h->peer_table;
  self->all[h->rank] = local->fds;
  self->deadline = hetra_awake_time() + local->timeout;
  // One guest at a time: descriptors in flight count against the sender's limit on open files.
  hetra_status status = HETRA_OK;
  for (int32_t rank = 0; rank < local->info.size && status == HETRA_OK; rank++) {
    if (rank == h->rank) continue;
    h->absent = bit(rank);
    status = hetra_local_message_send(h->sockets[rank], &peer_table, self->all, local->info.size);
    bool is_sent = status == HETRA_OK || status == HETRA_ERROR_PEER_DIED;
    status = is_sent ? await_absent(h) : own_fault(h, status);
  }
  self->all[h->rank] = (hetra_rank_fds){-1, -1};
  HETRA_TRY(status);
  HETRA_TRY(own_fault(h, local->attach(local->context, &h->peer_table, self->all)));
  for (int32_t rank = 0; rank < local->info.size; rank++) {
    if (rank != h->rank)
      HETRA_TRY(own_fault(h, hetra_local_message_say(self, h->sockets[rank], HETRA_LOCAL_GO)));
    hetra_close(&h->sockets[rank]);
  }
  return HETRA_OK;
}

// Tells the failure to ranks that are a moment late, which would otherwise wait out their timeout.
// A rank that was told already is trying again, and its call is left for the next meeting. Trouble
// in the parent group needs no telling, since they watch that too.
static void linger(host *h, const hetra_local_message *verdict) {
  const hetra_local_bootstrap *local = h->self->local;
  for (int64_t deadline = hetra_awake_time() + hetra_grace;
       h->absent && hetra_awake_time() < deadline;) {
    int32_t ready = hetra_poll(h->sockets, HETRA_COUNT_OF(h->sockets), hetra_next_slice(deadline));
    if (ready < 0 && local->watch(local->context) != HETRA_OK) return;
    if (ready == DOOR && accept_stranger(h) != HETRA_OK) return;
    if (ready < STRANGERS || ready == DOOR) continue;
    hetra_local_message hello;
    if (receive_hello(h, h->sockets[ready], &hello, NULL) == HETRA_OK &&
        hello.kind == HETRA_LOCAL_HELLO && (h->absent & bit(hello.rank))) {
      hetra_local_message_tell(h->sockets[ready], verdict);
      h->absent &= ~bit(hello.rank);
    }
    hetra_close(&h->sockets[ready]);
  }
}

hetra_status hetra_bootstrap_root(hetra_participant *self) {
  int32_t size = self->local->info.size;
  host h = {.self = self,
            .rank = self->local->info.root,
            .stranger_places = MAX_STRANGERS,
            .cpus = self->hello.cpus};
  h.absent = (UINT64_MAX >> (64 - size)) & ~bit(h.rank);
  h.peer_table.processes[h.rank] = self->hello.peer_table.processes[0];
  for (size_t i = 0; i < HETRA_COUNT_OF(h.sockets); i++) h.sockets[i] = -1;

  hetra_status status = size > 1 ? listen_at_venue(&h) : HETRA_OK;
  bool is_short = status == HETRA_ERROR_SYSTEM || status == HETRA_ERROR_OUT_OF_MEMORY;
  if (is_short && hetra_retreat(self, status)) hetra_ignore(listen_at_venue(&h));
  if (self->hello.status)
    status = blame(&h, h.rank, hetra_local_message_status(&self->hello), self->hello.text);
  if (status == HETRA_OK) status = await_absent(&h);
  // The venue is free before any guest can go on to another meeting there.
  if (!h.absent) close_door(&h);
  if (status == HETRA_OK) status = introduce(&h);

  hetra_local_message verdict = hetra_local_message_compose(self, HETRA_LOCAL_FAILED, status);
  for (int32_t rank = 0; rank < size; rank++) {
    if (h.sockets[rank] >= 0) hetra_local_message_tell(h.sockets[rank], &verdict);
    hetra_close(&h.sockets[rank]);
  }
  bool gave_up = status == HETRA_ERROR_TIMEOUT || status == HETRA_ERROR_INTERRUPTED;
  for (int32_t rank = 0; status != HETRA_OK && rank < size; rank++) {
    hetra_rank_fds_close(&self->all[rank]);  // it may be descriptors that ran out
  }
  if (status != HETRA_OK) self->local->make_room(self->local->context);
  if (h.sockets[DOOR] >= 0 && !gave_up) linger(&h, &verdict);
  close_door(&h);
  return status == HETRA_OK ? status : HETRA_FAIL(status, "%s", verdict.text);
}
