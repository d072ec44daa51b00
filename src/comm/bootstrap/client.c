// A client's side of the local bootstrap. local.h has the protocol.
#include "base/os/file.h"
#include "base/os/socket.h"
#include "comm/bootstrap/protocol.h"

static int32_t root_rank(const hetra_participant *self) {
  return hetra_global_rank(self, self->local->info.root);
}

static hetra_status check_deadline(const hetra_participant *self) {
  HETRA_TRY(self->local->watch(self->local->context));
  if (hetra_awake_time() < self->deadline) return HETRA_OK;
  return HETRA_FAIL(
      HETRA_ERROR_TIMEOUT,
      "rank %d reached its timeout bootstrapping a group of %d: rank %d did not answer at @%s. "
      "It has not come, or failed before this rank did",
      hetra_global_rank(self, self->local->info.rank), self->local->info.size, root_rank(self),
      self->socket_name.text);
}

// Reports this rank's failure, and prefers the root's error, which names the missing ranks. If this
// rank `is_ready`, the reply may be a GO that was already on its way, and the bootstrap has then
// succeeded.
static hetra_status give_up(const hetra_participant *self, int connection, hetra_status status,
                            bool is_ready, hetra_local_message *verdict) {
  hetra_local_message failure = hetra_local_message_compose(self, HETRA_LOCAL_FAILED, status);
  hetra_local_message_send_failure(connection, &failure);
  if (hetra_poll(&connection, 1, hetra_bootstrap_grace / 5) == 0 &&
      hetra_local_message_receive(connection, verdict, NULL, 0) == HETRA_OK) {
    if (verdict->kind == HETRA_LOCAL_FAILED)
      return HETRA_FAIL(hetra_local_message_status(verdict), "%s", verdict->text);
    if (is_ready && verdict->kind == HETRA_LOCAL_GO && status != HETRA_ERROR_INTERRUPTED)
      return HETRA_OK;
  }
  return HETRA_FAIL(status, "%s", failure.text);
}

// Leaves `in` with kind 0 if the root has hung up.
static hetra_status await_root(hetra_participant *self, int connection,
                               hetra_local_message_kind expected, hetra_local_message *in) {
  hetra_status status = HETRA_OK;
  while (status == HETRA_OK && hetra_poll(&connection, 1, hetra_next_slice(self->deadline)) < 0) {
    status = check_deadline(self);
  }
  if (status == HETRA_OK) {
    status = hetra_local_message_receive(
        connection, in, self->all, expected == HETRA_LOCAL_PEER_TABLE ? self->local->info.size : 0);
    if (status == HETRA_ERROR_PEER_DIED) return HETRA_OK;
  }
  if (status != HETRA_OK) return give_up(self, connection, status, expected == HETRA_LOCAL_GO, in);
  if (in->kind && !hetra_stamp_is_own(in->stamp)) {
    return hetra_blame_version(root_rank(self), in->stamp,
                               hetra_global_rank(self, self->hello.rank));
  }
  if (in->kind == HETRA_LOCAL_FAILED)
    return HETRA_FAIL(hetra_local_message_status(in), "%s", in->text);
  if (in->kind == expected) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE, "what listens at @%s is not rank %d",
                    self->socket_name.text, self->local->info.root);
}

// Connects and sends HELLO until the root replies. A hang-up before that is no failure: the
// listener was an earlier bootstrap's, or had too many pending connections.
static hetra_status connect_to_root(hetra_participant *self, int *connection) {
  for (int64_t pause = 100 * HETRA_MICROSECOND;;
       pause = hetra_min(2 * pause, HETRA_WAIT_SLICE / 2)) {
    hetra_status status = hetra_socket_connect(self->socket_name.text, connection);
    if (status != HETRA_OK && !hetra_hello_set_failure(self, status)) return status;
    // A rank that has only a failure to report waits no longer than the grace period.
    if (self->hello.status)
      self->deadline = hetra_min(self->deadline, hetra_awake_time() + hetra_bootstrap_grace);
    if (*connection >= 0) {
      hetra_local_message reply = {0};
      hetra_status sent = hetra_local_message_send(*connection, &self->hello, &self->local->fds,
                                                   !self->hello.status);
      if (sent == HETRA_OK) {
        status = await_root(self, *connection, HETRA_LOCAL_WELCOME, &reply);
        if (reply.kind || (status != HETRA_OK && status != HETRA_ERROR_PEER_DIED)) return status;
      } else if (sent != HETRA_ERROR_PEER_DIED && !hetra_hello_set_failure(self, sent)) {
        return sent;
      }
      hetra_close(connection);
    }
    HETRA_TRY(check_deadline(self));
    hetra_sleep(pause);
  }
}

static hetra_status attach_to_peers(hetra_participant *self, int connection) {
  hetra_local_message in;
  HETRA_TRY(await_root(self, connection, HETRA_LOCAL_PEER_TABLE, &in));
  if (!in.kind) return hetra_blame_death(root_rank(self));
  hetra_status status = self->local->attach(self->local->context, &in.peer_table, self->all);
  if (status == HETRA_OK)
    status = hetra_local_message_send_empty(self, connection, HETRA_LOCAL_READY);
  if (status != HETRA_OK) return give_up(self, connection, status, false, &in);
  self->deadline = hetra_awake_time() + self->local->timeout;
  HETRA_TRY(await_root(self, connection, HETRA_LOCAL_GO, &in));
  return in.kind ? HETRA_OK : hetra_blame_death(root_rank(self));
}

hetra_status hetra_bootstrap_client(hetra_participant *self) {
  int connection = -1;
  hetra_status status = connect_to_root(self, &connection);
  if (status == HETRA_OK) status = attach_to_peers(self, connection);
  hetra_close(&connection);
  return self->hello.status
             ? hetra_blame_joining(hetra_global_rank(self, self->hello.rank),
                                   hetra_local_message_status(&self->hello), self->hello.text)
             : status;
}
