#include "comm/bootstrap/protocol.h"

#include <stdio.h>

#include "base/os/file.h"
#include "base/os/socket.h"

int64_t hetra_bootstrap_grace = HETRA_SECOND;

hetra_local_message hetra_local_message_compose(const hetra_participant *self,
                                                hetra_local_message_kind kind,
                                                hetra_status status) {
  hetra_local_message out = {
      .stamp = HETRA_STAMP_OF(HETRA_OWN_VERSION),
      .kind = status == HETRA_OK || kind == HETRA_LOCAL_HELLO ? kind : HETRA_LOCAL_FAILED,
      .rank = self->local->info.rank,
      .size = self->local->info.size,
      .status = (int32_t)status};
  if (status) snprintf(out.text, sizeof out.text, "%s", hetra_error_message());
  return out;
}

void hetra_local_message_send_failure(int connection, const hetra_local_message *message) {
  hetra_messages_mute();
  hetra_ignore(hetra_socket_send(connection, message, sizeof *message, NULL, 0));
  hetra_messages_unmute();
}

hetra_status hetra_local_message_send_empty(const hetra_participant *self, int connection,
                                            hetra_local_message_kind kind) {
  hetra_local_message message = hetra_local_message_compose(self, kind, HETRA_OK);
  hetra_status status = hetra_socket_send(connection, &message, sizeof message, NULL, 0);
  return status == HETRA_ERROR_PEER_DIED ? HETRA_OK : status;
}

static bool is_well_formed(const hetra_local_message *in, size_t size) {
  if (!hetra_stamp_is_own(in->stamp)) {
    return hetra_stamp_is_genuine(in->stamp) && size >= offsetof(hetra_local_message, size);
  }
  return size == sizeof *in && in->rank >= 0 && in->rank < in->size;
}

static bool carries_descriptors(const hetra_local_message *in) {
  return hetra_stamp_is_own(in->stamp) &&
         (in->kind == HETRA_LOCAL_PEER_TABLE || (in->kind == HETRA_LOCAL_HELLO && !in->status));
}

hetra_status hetra_local_message_receive(int connection, hetra_local_message *in,
                                         hetra_rank_fds *into, int32_t room) {
  size_t size = sizeof *in;
  int descriptors[HETRA_MAX_DESCRIPTORS];
  int32_t count = 2 * room;
  memset(in, 0, sizeof *in);
  hetra_status status = hetra_socket_receive(connection, in, &size, descriptors, &count);
  for (int32_t i = 0; i < count; i++) {
    *(i % 2 ? &into[i / 2].liveness_pipe : &into[i / 2].memory) = descriptors[i];
  }
  in->text[sizeof in->text - 1] = '\0';
  if (size == 0) return status;
  if (!is_well_formed(in, size)) in->kind = 0;
  // Whether there was room for descriptors matters only to a message that should have them.
  if (!carries_descriptors(in)) return HETRA_OK;
  HETRA_TRY(status);
  if (count < 2 * room) in->kind = 0;
  return HETRA_OK;
}

hetra_status hetra_local_message_send(int connection, const hetra_local_message *out,
                                      const hetra_rank_fds *all, int32_t count) {
  int descriptors[HETRA_MAX_DESCRIPTORS];
  assert(2 * count <= HETRA_MAX_DESCRIPTORS);
  for (int32_t i = 0; i < 2 * count; i++) {
    descriptors[i] = i % 2 ? all[i / 2].liveness_pipe : all[i / 2].memory;
  }
  return hetra_socket_send(connection, out, sizeof *out, descriptors, 2 * count);
}

void hetra_rank_fds_close(hetra_rank_fds *fds) {
  hetra_close(&fds->memory);
  hetra_close(&fds->liveness_pipe);
}

bool hetra_hello_set_failure(hetra_participant *self, hetra_status status) {
  if (self->hello.status) return false;
  self->hello.status = (int32_t)status;
  snprintf(self->hello.text, sizeof self->hello.text, "%s", hetra_error_message());
  self->local->close_own_fds(self->local->context);
  return true;
}

int32_t hetra_global_rank(const hetra_participant *self, int32_t rank) {
  return rank >= 0 && rank < self->local->info.size ? self->local->names[rank] : rank;
}

hetra_status hetra_blame_joining(int32_t rank, hetra_status status, const char *reason) {
  return HETRA_FAIL(status, "rank %d could not join the group: %s", rank, reason);
}

hetra_status hetra_blame_death(int32_t rank) {
  return HETRA_FAIL(HETRA_ERROR_PEER_DIED, "rank %d died or hung up during the group's bootstrap",
                    rank);
}

hetra_status hetra_blame_absence(int32_t waiter, int32_t size, const int32_t *absent,
                                 int32_t count) {
  char ranks[HETRA_MESSAGE_SIZE / 2] = "";
  for (int32_t i = 0; i < count; i++) {
    hetra_append(ranks, sizeof ranks, "%s%d", i ? ", " : "", absent[i]);
  }
  return HETRA_FAIL(
      HETRA_ERROR_TIMEOUT,
      "rank %d reached its timeout bootstrapping a group of %d: rank%s %s did not join", waiter,
      size, count > 1 ? "s" : "", ranks);
}

hetra_status hetra_blame_order(int32_t member, int32_t other) {
  return HETRA_FAIL(HETRA_ERROR_MISMATCH,
                    "the parent's ranks %d and %d list the subgroup's members in different orders",
                    member, other);
}

hetra_status hetra_blame_version(int32_t rank, hetra_stamp theirs, int32_t own_rank) {
  return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                    "rank %d has Hetra " HETRA_VERSION_FORMAT
                    " but rank %d has " HETRA_VERSION_FORMAT "; all ranks need the same",
                    rank, HETRA_VERSION_PARTS(theirs.version), own_rank,
                    HETRA_VERSION_PARTS(HETRA_OWN_VERSION));
}

hetra_status hetra_blame_different_hosts(int32_t rank, int32_t other) {
  return HETRA_FAIL(HETRA_ERROR_NO_TRANSPORT,
                    "ranks %d and %d are on different hosts" HETRA_NO_TRANSPORT_ADVICE, rank,
                    other);
}
