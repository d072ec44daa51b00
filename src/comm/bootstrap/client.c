// The side of a rendezvous that calls on the host.
#include "base/os/file.h"
#include "base/os/socket.h"
#include "comm/bootstrap/protocol.h"

static int32_t host_name(const hetra_participant *self) {
  return hetra_name_of(self, self->local->info.root);
}

static hetra_status check_patience(const hetra_participant *self) {
  HETRA_TRY(self->local->watch(self->local->context));
  if (hetra_awake_time() < self->deadline) return HETRA_OK;
  return HETRA_FAIL(
      HETRA_ERROR_TIMEOUT,
      "rank %d reached its timeout forming a group of %d: rank %d did not answer at @%s. "
      "It has not come, or failed before this rank did",
      hetra_name_of(self, self->local->info.rank), self->local->info.size, host_name(self),
      self->socket_name.text);
}

// Reports this rank's failure, and prefers the host's account, which knows who is missing. If this
// rank `is_ready`, that may be a GO that was already on its way, and the others have then formed
// the group with it.
static hetra_status give_up(const hetra_participant *self, int connection, hetra_status status,
                            bool is_ready, hetra_local_message *verdict) {
  hetra_local_message failure = hetra_local_message_compose(self, HETRA_LOCAL_FAILED, status);
  hetra_local_message_tell(connection, &failure);
  if (hetra_poll(&connection, 1, hetra_grace / 5) == 0 &&
      hetra_local_message_receive(connection, verdict, NULL, 0) == HETRA_OK) {
    if (verdict->kind == HETRA_LOCAL_FAILED)
      return HETRA_FAIL(hetra_local_message_status(verdict), "%s", verdict->text);
    if (is_ready && verdict->kind == HETRA_LOCAL_GO && status != HETRA_ERROR_INTERRUPTED)
      return HETRA_OK;
  }
  return HETRA_FAIL(status, "%s", failure.text);
}

// Leaves `in` with kind 0 if the host has hung up.
static hetra_status await_host(hetra_participant *self, int connection,
                               hetra_local_message_kind expected, hetra_local_message *in) {
  hetra_status status = HETRA_OK;
  while (status == HETRA_OK && hetra_poll(&connection, 1, hetra_next_slice(self->deadline)) < 0) {
    status = check_patience(self);
  }
  if (status == HETRA_OK) {
    status = hetra_local_message_receive(
        connection, in, self->all, expected == HETRA_LOCAL_PEER_TABLE ? self->local->info.size : 0);
    if (status == HETRA_ERROR_PEER_DIED) return HETRA_OK;
  }
  if (status != HETRA_OK) return give_up(self, connection, status, expected == HETRA_LOCAL_GO, in);
  if (in->kind && !hetra_stamp_is_own(in->stamp)) {
    return hetra_blame_version(host_name(self), in->stamp, hetra_name_of(self, self->hello.rank));
  }
  if (in->kind == HETRA_LOCAL_FAILED)
    return HETRA_FAIL(hetra_local_message_status(in), "%s", in->text);
  if (in->kind == expected) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE, "what listens at @%s is not rank %d",
                    self->socket_name.text, self->local->info.root);
}

// Calls until it is welcomed. A hang-up before that is only an earlier meeting, or a crowded one.
static hetra_status knock(hetra_participant *self, int *connection) {
  for (int64_t pause = 100 * HETRA_MICROSECOND;;
       pause = hetra_min(2 * pause, HETRA_WAIT_SLICE / 2)) {
    hetra_status status = hetra_socket_connect(self->socket_name.text, connection);
    if (status != HETRA_OK && !hetra_retreat(self, status)) return status;
    // A rank with only bad news does not wait long to deliver it.
    if (self->hello.status)
      self->deadline = hetra_min(self->deadline, hetra_awake_time() + hetra_grace);
    if (*connection >= 0) {
      hetra_local_message reply = {0};
      hetra_status sent = hetra_local_message_send(*connection, &self->hello, &self->local->fds,
                                                   !self->hello.status);
      if (sent == HETRA_OK) {
        status = await_host(self, *connection, HETRA_LOCAL_WELCOME, &reply);
        if (reply.kind || (status != HETRA_OK && status != HETRA_ERROR_PEER_DIED)) return status;
      } else if (sent != HETRA_ERROR_PEER_DIED && !hetra_retreat(self, sent)) {
        return sent;
      }
      hetra_close(connection);
    }
    HETRA_TRY(check_patience(self));
    hetra_sleep(pause);
  }
}

static hetra_status be_introduced(hetra_participant *self, int connection) {
  hetra_local_message in;
  HETRA_TRY(await_host(self, connection, HETRA_LOCAL_PEER_TABLE, &in));
  if (!in.kind) return hetra_blame_death(host_name(self));
  hetra_status status = self->local->attach(self->local->context, &in.peer_table, self->all);
  if (status == HETRA_OK) status = hetra_local_message_say(self, connection, HETRA_LOCAL_READY);
  if (status != HETRA_OK) return give_up(self, connection, status, false, &in);
  self->deadline = hetra_awake_time() + self->local->timeout;
  HETRA_TRY(await_host(self, connection, HETRA_LOCAL_GO, &in));
  return in.kind ? HETRA_OK : hetra_blame_death(host_name(self));
}

hetra_status hetra_bootstrap_client(hetra_participant *self) {
  int connection = -1;
  hetra_status status = knock(self, &connection);
  if (status == HETRA_OK) status = be_introduced(self, connection);
  hetra_close(&connection);
  return self->hello.status
             ? hetra_blame_joining(hetra_name_of(self, self->hello.rank),
                                   hetra_local_message_status(&self->hello), self->hello.text)
             : status;
}
