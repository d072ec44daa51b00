#include "comm/rendezvous.h"

#include <stdio.h>

#include "base/error.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/process.h"
#include "base/socket.h"
#include "base/wait.h"
#include "hetra/version.h"

#define MAGIC UINT64_C(0x6865747261727a76)

// Covers the channel's layout and the way that calls are cut into steps, too.
#define PROTOCOL 1

// How long a taken venue may take to come free, as it does when an earlier run is still exiting;
// and how long a failure is kept on offer for the ranks that have not arrived.
#define GRACE HETRA_SECOND

#define MAX_STRANGERS 64  // connections that have not said hello yet

typedef enum message_kind { HELLO = 1, WELCOME, ROSTER, READY, GO, FAILED } message_kind;

typedef struct message {
  // The same in every protocol, so that mismatched libraries can say that they are.
  uint64_t magic;
  uint32_t protocol, kind;
  int32_t rank, size;
  int32_t status;                 // FAILED, or a HELLO from a rank that could not prepare
  char text[HETRA_MESSAGE_SIZE];  // its reason; otherwise the library's version

  uint64_t order;        // HELLO
  hetra_cpu_share cpus;  // HELLO
  hetra_roster roster;   // ROSTER; a HELLO has only its own process, first
} message;

typedef struct session {
  const hetra_meeting *meeting;
  char address[80];
  int64_t deadline;
  message hello;
  hetra_credentials all[HETRA_MAX_GROUP_SIZE];
} session;

static message compose(const session *s, message_kind kind, hetra_status status) {
  message out = {.magic = MAGIC,
                 .protocol = PROTOCOL,
                 .kind = status == HETRA_OK || kind == HELLO ? kind : FAILED,
                 .rank = s->meeting->seat.rank,
                 .size = s->meeting->seat.size,
                 .status = (int32_t)status};
  snprintf(out.text, sizeof out.text, "%s", status ? hetra_error_message() : hetra_version());
  return out;
}

// For words whose loss shows in another way: the connection closes. Keeps this thread's message.
static void tell(int connection, const message *word) {
  hetra_failure *kept = word->status ? hetra_failure_capture((hetra_status)word->status) : NULL;
  hetra_ignore(hetra_socket_send(connection, word, sizeof *word, NULL, 0));
  hetra_ignore(hetra_failure_raise(kept));
  hetra_failure_release(kept);
}

// Anything that is not one of our messages arrives as kind 0.
static hetra_status receive(int connection, message *in, hetra_credentials *into, int32_t room) {
  size_t size = sizeof *in;
  int descriptors[HETRA_MAX_DESCRIPTORS];
  int32_t count = 2 * room;
  memset(in, 0, sizeof *in);
  HETRA_TRY(hetra_socket_receive(connection, in, &size, descriptors, &count));
  for (int32_t i = 0; i < count; i++) {
    *(i % 2 ? &into[i / 2].lifeline : &into[i / 2].memory) = descriptors[i];
  }
  in->text[sizeof in->text - 1] = '\0';
  if (in->magic != MAGIC || (in->protocol == PROTOCOL && size != sizeof *in)) in->kind = 0;
  return HETRA_OK;
}

static hetra_status send_with(int connection, const message *out, const hetra_credentials *all,
                              int32_t count) {
  int descriptors[HETRA_MAX_DESCRIPTORS];
  for (int32_t i = 0; i < 2 * count; i++) {
    descriptors[i] = i % 2 ? all[i / 2].lifeline : all[i / 2].memory;
  }
  return hetra_socket_send(connection, out, sizeof *out, descriptors, 2 * count);
}

static void close_credentials(hetra_credentials *credentials) {
  hetra_close(&credentials->memory);
  hetra_close(&credentials->lifeline);
}

static hetra_status status_in(const message *in) {
  return in->status ? (hetra_status)in->status : HETRA_ERROR_SYSTEM;
}

static hetra_status blame(int32_t rank, hetra_status status, const char *reason) {
  return HETRA_FAIL(status, "rank %d could not join the group: %s", rank, reason);
}

static hetra_status died(int32_t rank) {
  return HETRA_FAIL(HETRA_ERROR_PEER_DIED, "rank %d died while the group was forming", rank);
}

static int64_t next_slice(int64_t deadline) {
  return hetra_max(0, hetra_min(deadline - hetra_now(), HETRA_WAIT_SLICE));
}

// ---- The host

typedef struct host {
  session *session;
  // The listener, then the guests by rank, then the strangers.
  int sockets[HETRA_MAX_GROUP_SIZE + MAX_STRANGERS];
  int32_t accepted;
  uint64_t absent;  // a bit for each rank that has not been heard from, or is being waited for
  hetra_cpu_share cpus;
  hetra_roster roster;
} host;

static uint64_t bit(int32_t rank) {
  return rank >= 0 && rank < HETRA_MAX_GROUP_SIZE ? UINT64_C(1) << rank : 0;
}

static hetra_status timed_out(const host *h, int32_t waiter) {
  char ranks[5 * HETRA_MAX_GROUP_SIZE] = "";
  for (int32_t rank = 0; rank < HETRA_MAX_GROUP_SIZE; rank++) {
    if (h->absent & bit(rank)) hetra_append(ranks, sizeof ranks, "%s%d", *ranks ? ", " : "", rank);
  }
  return HETRA_FAIL(HETRA_ERROR_TIMEOUT,
                    "rank %d timed out forming a group of %d: rank%s %s did not join", waiter,
                    h->session->meeting->seat.size, h->absent & (h->absent - 1) ? "s" : "", ranks);
}

static hetra_status listen_at_venue(host *h) {
  int64_t deadline = hetra_min(h->session->deadline, hetra_now() + GRACE);
  for (;; hetra_sleep(5 * HETRA_MILLISECOND)) {
    HETRA_TRY(hetra_socket_listen(h->session->address, &h->sockets[0]));
    if (h->sockets[0] >= 0) return HETRA_OK;
    if (hetra_now() < deadline) continue;
    return HETRA_FAIL(HETRA_ERROR_BUSY,
                      "another rank 0 is forming a group at @%s; give each job its own HETRA_JOB "
                      "or id, and groups that form together their own names",
                      h->session->address);
  }
}

// The oldest stranger makes room. If it was a guest after all, it will call again.
static hetra_status accept_stranger(host *h) {
  int connection;
  HETRA_TRY(hetra_socket_accept(h->sockets[0], &connection));
  if (connection < 0) return HETRA_OK;
  int *place = &h->sockets[HETRA_MAX_GROUP_SIZE + h->accepted++ % MAX_STRANGERS];
  hetra_close(place);
  *place = connection;
  return HETRA_OK;
}

static hetra_status check_hello(const host *h, const message *hello) {
  int32_t size = h->session->meeting->seat.size;
  if (hello->protocol != PROTOCOL) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                      "rank %d has Hetra %.32s (protocol %u) but rank 0 has %s (protocol %d)",
                      hello->rank, hello->text, hello->protocol, hetra_version(), PROTOCOL);
  }
  if (hello->size != size) {
    return HETRA_FAIL(HETRA_ERROR_MISMATCH, "rank %d expects a group of %d but rank 0 expects %d",
                      hello->rank, hello->size, size);
  }
  if (hello->order != h->session->meeting->seat.order) {
    return HETRA_FAIL(HETRA_ERROR_MISMATCH,
                      "the subgroup's rank %d lists its members in another order than its rank 0",
                      hello->rank);
  }
  if (!(h->absent & bit(hello->rank))) {
    return HETRA_FAIL(HETRA_ERROR_MISMATCH, "two members of the group both claim to be rank %d",
                      hello->rank);
  }
  return hello->status ? blame(hello->rank, status_in(hello), hello->text) : HETRA_OK;
}

static hetra_status greet(host *h, int *stranger) {
  message hello;
  hetra_credentials credentials = {-1, -1};
  hetra_status status = receive(*stranger, &hello, &credentials, 1);
  if (status == HETRA_ERROR_PEER_DIED || (status == HETRA_OK && hello.kind != HELLO)) {
    close_credentials(&credentials);
    hetra_close(stranger);
    return HETRA_OK;
  }
  if (status == HETRA_OK) status = check_hello(h, &hello);
  message reply = compose(h->session, WELCOME, status);
  tell(*stranger, &reply);
  h->absent &= ~bit(hello.rank);
  if (status != HETRA_OK) {
    close_credentials(&credentials);
    hetra_close(stranger);
    return status;
  }
  h->sockets[hello.rank] = *stranger;
  *stranger = -1;
  h->session->all[hello.rank] = credentials;
  h->roster.processes[hello.rank] = hello.roster.processes[0];
  hetra_cpu_share_merge(&h->cpus, &hello.cpus);
  return HETRA_OK;
}

static hetra_status hear_guest(host *h, int32_t rank) {
  message word;
  if (receive(h->sockets[rank], &word, NULL, 0) != HETRA_OK) return died(rank);
  if (word.kind == READY) {
    h->absent &= ~bit(rank);
    return HETRA_OK;
  }
  if (word.status == HETRA_ERROR_TIMEOUT) return timed_out(h, rank);
  return blame(rank, status_in(&word), word.text);
}

static hetra_status await_absent(host *h) {
  const hetra_meeting *meeting = h->session->meeting;
  while (h->absent) {
    int32_t ready =
        hetra_poll(h->sockets, HETRA_COUNT_OF(h->sockets), next_slice(h->session->deadline));
    if (ready == 0) HETRA_TRY(accept_stranger(h));
    if (ready > 0 && ready < HETRA_MAX_GROUP_SIZE) HETRA_TRY(hear_guest(h, ready));
    if (ready >= HETRA_MAX_GROUP_SIZE) HETRA_TRY(greet(h, &h->sockets[ready]));
    if (!h->absent) break;
    hetra_status status = meeting->watch(meeting->context);
    if (status != HETRA_OK) return blame(0, status, hetra_error_message());
    if (hetra_now() >= h->session->deadline) return timed_out(h, 0);
  }
  return HETRA_OK;
}

static void close_door(host *h) {
  hetra_close(&h->sockets[0]);
  for (int32_t i = 0; i < MAX_STRANGERS; i++) hetra_close(&h->sockets[HETRA_MAX_GROUP_SIZE + i]);
}

static hetra_status introduce(host *h) {
  session *s = h->session;
  const hetra_meeting *meeting = s->meeting;
  HETRA_TRY(hetra_entropy(&h->roster.venue, sizeof h->roster.venue));
  h->roster.cpus = hetra_cpu_share_count(&h->cpus);
  message roster = compose(s, ROSTER, HETRA_OK);
  roster.roster = h->roster;
  s->all[0] = meeting->credentials;
  s->deadline = hetra_now() + meeting->timeout;
  // One guest at a time: descriptors in flight count against the sender's limit on open files.
  hetra_status status = HETRA_OK;
  for (int32_t rank = 1; rank < meeting->seat.size && status == HETRA_OK; rank++) {
    h->absent = bit(rank);
    status = send_with(h->sockets[rank], &roster, s->all, meeting->seat.size);
    if (status == HETRA_OK || status == HETRA_ERROR_PEER_DIED) status = await_absent(h);
  }
  s->all[0] = (hetra_credentials){-1, -1};
  HETRA_TRY(status);
  status = meeting->attach(meeting->context, &h->roster, s->all);
  return status == HETRA_OK ? status : blame(0, status, hetra_error_message());
}

// Tells the failure to ranks that are a moment late, which would otherwise wait out their timeout.
// A rank that was told already is trying again, and its call is left for the next meeting.
static void linger(host *h, const message *verdict) {
  for (int64_t deadline = hetra_now() + GRACE; h->absent && hetra_now() < deadline;) {
    int32_t ready = hetra_poll(h->sockets, HETRA_COUNT_OF(h->sockets), next_slice(deadline));
    if (ready == 0 && accept_stranger(h) != HETRA_OK) return;
    if (ready <= 0) continue;
    message hello;
    if (receive(h->sockets[ready], &hello, NULL, 0) == HETRA_OK && hello.kind == HELLO &&
        (h->absent & bit(hello.rank))) {
      tell(h->sockets[ready], verdict);
      h->absent &= ~bit(hello.rank);
    }
    hetra_close(&h->sockets[ready]);
  }
}

static hetra_status run_host(session *s) {
  int32_t size = s->meeting->seat.size;
  host h = {.session = s, .absent = (UINT64_MAX >> (64 - size)) & ~bit(0), .cpus = s->hello.cpus};
  h.roster.processes[0] = s->hello.roster.processes[0];
  for (size_t i = 0; i < HETRA_COUNT_OF(h.sockets); i++) h.sockets[i] = -1;

  hetra_status status = size > 1 ? listen_at_venue(&h) : HETRA_OK;
  if (s->hello.status) status = blame(0, status_in(&s->hello), s->hello.text);
  if (status == HETRA_OK) status = await_absent(&h);
  // The venue is free before any guest can go on to another meeting there.
  if (!h.absent) close_door(&h);
  if (status == HETRA_OK) status = introduce(&h);

  message verdict = compose(s, GO, status);
  for (int32_t rank = 1; rank < size; rank++) {
    if (h.sockets[rank] >= 0) tell(h.sockets[rank], &verdict);
    hetra_close(&h.sockets[rank]);
  }
  bool gave_up = status == HETRA_ERROR_TIMEOUT || status == HETRA_ERROR_INTERRUPTED;
  if (h.sockets[0] >= 0 && !gave_up) linger(&h, &verdict);
  close_door(&h);
  return status == HETRA_OK ? status : HETRA_FAIL(status, "%s", verdict.text);
}

// ---- A guest

static hetra_status check_patience(const session *s) {
  HETRA_TRY(s->meeting->watch(s->meeting->context));
  if (hetra_now() < s->deadline) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_TIMEOUT,
                    "rank %d timed out forming a group of %d: rank 0 did not answer at @%s",
                    s->meeting->seat.rank, s->meeting->seat.size, s->address);
}

// Reports this rank's failure, and prefers the host's account, which knows who is missing.
static hetra_status give_up(const session *s, int connection, hetra_status status) {
  message failure = compose(s, FAILED, status), verdict;
  tell(connection, &failure);
  bool answered = hetra_poll(&connection, 1, 4 * HETRA_WAIT_SLICE) == 0 &&
                  receive(connection, &verdict, NULL, 0) == HETRA_OK && verdict.kind == FAILED;
  return answered ? HETRA_FAIL(status_in(&verdict), "%s", verdict.text)
                  : HETRA_FAIL(status, "%s", failure.text);
}

// Leaves `in` with kind 0 if the host has hung up.
static hetra_status await_host(session *s, int connection, message_kind expected, message *in) {
  hetra_status status = HETRA_OK;
  while (status == HETRA_OK && hetra_poll(&connection, 1, next_slice(s->deadline)) < 0) {
    status = check_patience(s);
  }
  if (status == HETRA_OK) {
    status = receive(connection, in, s->all, expected == ROSTER ? s->meeting->seat.size : 0);
    if (status == HETRA_ERROR_PEER_DIED) return HETRA_OK;
  }
  if (status != HETRA_OK) return give_up(s, connection, status);
  if (in->kind == FAILED) return HETRA_FAIL(status_in(in), "%s", in->text);
  if (in->kind == expected) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE, "what listens at @%s is not rank 0", s->address);
}

// Calls until it is welcomed. A hang-up before that is only an earlier meeting ending.
static hetra_status knock(session *s, int *connection) {
  // A rank with only bad news does not wait long to deliver it.
  if (s->hello.status) s->deadline = hetra_min(s->deadline, hetra_now() + GRACE);
  for (int64_t pause = 100 * HETRA_MICROSECOND;;
       pause = hetra_min(2 * pause, HETRA_WAIT_SLICE / 2)) {
    HETRA_TRY(hetra_socket_connect(s->address, connection));
    if (*connection >= 0) {
      message reply = {0};
      hetra_status sent =
          send_with(*connection, &s->hello, &s->meeting->credentials, !s->hello.status);
      if (sent == HETRA_OK) sent = await_host(s, *connection, WELCOME, &reply);
      if (reply.kind || (sent != HETRA_OK && sent != HETRA_ERROR_PEER_DIED)) return sent;
      hetra_close(connection);
    }
    HETRA_TRY(check_patience(s));
    hetra_sleep(pause);
  }
}

static hetra_status be_introduced(session *s, int connection) {
  message in;
  HETRA_TRY(await_host(s, connection, ROSTER, &in));
  if (!in.kind) return died(0);
  hetra_status status = s->meeting->attach(s->meeting->context, &in.roster, s->all);
  if (status != HETRA_OK) return give_up(s, connection, status);
  message ready = compose(s, READY, HETRA_OK);
  tell(connection, &ready);
  s->deadline = hetra_now() + s->meeting->timeout;
  HETRA_TRY(await_host(s, connection, GO, &in));
  return in.kind ? HETRA_OK : died(0);
}

static hetra_status run_guest(session *s) {
  int connection = -1;
  hetra_status status = knock(s, &connection);
  if (status == HETRA_OK) status = be_introduced(s, connection);
  hetra_close(&connection);
  return s->hello.status ? blame(s->hello.rank, status_in(&s->hello), s->hello.text) : status;
}

hetra_status hetra_rendezvous(const hetra_meeting *meeting) {
  session s = {.meeting = meeting, .deadline = hetra_now() + meeting->timeout};
  s.hello = compose(&s, HELLO, meeting->prepared);
  s.hello.order = meeting->seat.order;
  hetra_cpu_share_get(&s.hello.cpus);
  s.hello.roster.processes[0].token = hetra_process_token();
  s.hello.roster.processes[0].id = hetra_process_id();
  snprintf(s.address, sizeof s.address, "hetra/%u/%016" PRIx64 "%016" PRIx64, hetra_user_id(),
           meeting->seat.venue.key[0], meeting->seat.venue.key[1]);
  for (int32_t i = 0; i < HETRA_MAX_GROUP_SIZE; i++) s.all[i] = (hetra_credentials){-1, -1};

  hetra_status status = meeting->seat.rank == 0 ? run_host(&s) : run_guest(&s);
  for (int32_t i = 0; i < HETRA_MAX_GROUP_SIZE; i++) close_credentials(&s.all[i]);
  return status;
}
