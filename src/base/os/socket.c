#include "base/os/socket.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/os/error.h"
#include "base/os/file.h"

#define SOCKET_FLAGS (SOCK_CLOEXEC | SOCK_NONBLOCK)

typedef union control {
  char bytes[CMSG_SPACE(HETRA_MAX_DESCRIPTORS * sizeof(int))];
  size_t alignment;
} control;

// A leading NUL puts the name in the abstract namespace, where it goes when its socket does.
static socklen_t address_of(const char *name, struct sockaddr_un *address) {
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "%s", name);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
}

static int open_socket(void) {
  hetra_private_descriptor_begin();
  return hetra_private_descriptor_end(socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0));
}

static bool find_peer(int connection, struct ucred *peer) {
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer}) == 0;
}

int32_t hetra_socket_peer(int connection) {
  struct ucred peer;
  return find_peer(connection, &peer) ? peer.pid : -1;
}

hetra_status hetra_socket_listen(const char *name, int *listener) {
  struct sockaddr_un address;
  socklen_t length = address_of(name, &address);
  *listener = open_socket();
  if (*listener >= 0 && bind(*listener, (struct sockaddr *)&address, length) == 0 &&
      listen(*listener, SOMAXCONN) == 0) {
    return HETRA_OK;
  }
  hetra_status status =
      errno == EADDRINUSE ? HETRA_OK : HETRA_FAIL_ERRNO("cannot listen on @%s", name);
  hetra_close(listener);
  return status;
}

hetra_status hetra_socket_connect(const char *name, int *connection) {
  struct sockaddr_un address;
  socklen_t length = address_of(name, &address);
  hetra_status status = HETRA_OK;
  *connection = open_socket();
  struct ucred owner;
  if (*connection >= 0 && connect(*connection, (struct sockaddr *)&address, length) == 0 &&
      find_peer(*connection, &owner)) {
    if (owner.uid == geteuid()) return HETRA_OK;
    status = HETRA_FAIL(HETRA_ERROR_BUSY, "@%s is held by another user, %u", name, owner.uid);
  } else if (errno != ECONNREFUSED && errno != EAGAIN && errno != EINTR) {
    status = HETRA_FAIL_ERRNO("cannot connect to @%s", name);
  }
  hetra_close(connection);
  return status;
}

hetra_status hetra_socket_accept(int listener, int *connection) {
  hetra_private_descriptor_begin();
  *connection = hetra_private_descriptor_end(accept4(listener, NULL, NULL, SOCKET_FLAGS));
  hetra_status status = HETRA_OK;
  struct ucred caller;
  if (*connection >= 0 && find_peer(*connection, &caller)) {
    if (caller.uid == geteuid()) return HETRA_OK;
  } else if (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) {
    status = HETRA_FAIL_ERRNO("cannot accept a rank's connection");
  }
  hetra_close(connection);
  return status;
}

static hetra_status closed(void) {
  return HETRA_FAIL(HETRA_ERROR_PEER_DIED, "the other end has closed the connection");
}

hetra_status hetra_socket_send(int connection, const void *message, size_t size,
                               const int *descriptors, int32_t count) {
  assert(count <= HETRA_MAX_DESCRIPTORS);
  control rights = {0};
  struct msghdr header = {.msg_iov = &(struct iovec){(void *)message, size}, .msg_iovlen = 1};
  if (count > 0) {
    size_t bytes = (size_t)count * sizeof(int);
    struct cmsghdr part = {
        .cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(rights.bytes, &part, sizeof part);
    memcpy(rights.bytes + CMSG_LEN(0), descriptors, bytes);
    header.msg_control = rights.bytes;
    header.msg_controllen = CMSG_SPACE(bytes);
  }
  if (TEMP_FAILURE_RETRY(sendmsg(connection, &header, MSG_NOSIGNAL)) >= 0) return HETRA_OK;
  return errno == EPIPE || errno == ECONNRESET ? closed()
                                               : HETRA_FAIL_ERRNO("cannot send to a rank");
}

static ssize_t receive(int connection, struct msghdr *header) {
  return TEMP_FAILURE_RETRY(recvmsg(connection, header, MSG_CMSG_CLOEXEC | MSG_TRUNC));
}

hetra_status hetra_socket_receive(int connection, void *message, size_t *size, int *descriptors,
                                  int32_t *count) {
  control rights;
  struct msghdr header = {.msg_iov = &(struct iovec){message, *size},
                          .msg_iovlen = 1,
                          .msg_control = rights.bytes,
                          .msg_controllen = sizeof rights.bytes};
  int32_t room = *count;
  *count = 0;
  ssize_t received = receive(connection, &header);
  // A peer that closed without reading ours shows as a reset first, and then its last message.
  if (received < 0 && errno == ECONNRESET) received = receive(connection, &header);
  *size = received > 0 ? (size_t)received : 0;
  if (received < 0) return HETRA_FAIL_ERRNO("cannot receive from a rank");

  struct cmsghdr *part = CMSG_FIRSTHDR(&header);
  bool has_rights = part && part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS;
  bool whole = received > 0 && (room == 0 || !(header.msg_flags & MSG_CTRUNC));
  for (size_t at = 0; has_rights && CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
    int descriptor;
    memcpy(&descriptor, CMSG_DATA(part) + at, sizeof descriptor);
    if (whole && *count < room) {
      descriptors[(*count)++] = descriptor;
    } else {
      close(descriptor);
    }
  }
  if (received == 0) return closed();
  if (!whole) {
    return HETRA_FAIL(HETRA_ERROR_SYSTEM, "too many open files to receive the ranks' descriptors");
  }
  return HETRA_OK;
}

int32_t hetra_poll(const int *descriptors, int32_t count, int64_t limit) {
  struct pollfd polled[2 * HETRA_MAX_DESCRIPTORS];
  int32_t indices[HETRA_COUNT_OF(polled)];
  assert((size_t)count <= HETRA_COUNT_OF(polled));
  // Only the open ones, since poll refuses a list longer than the limit on open files.
  nfds_t open = 0;
  for (int32_t i = 0; i < count; i++) {
    if (descriptors[i] < 0) continue;
    indices[open] = i;
    polled[open++] = (struct pollfd){.fd = descriptors[i], .events = POLLIN};
  }
  if (poll(polled, open, (int)hetra_divide_up(limit, HETRA_MILLISECOND)) <= 0) return -1;
  for (nfds_t i = 0; i < open; i++) {
    if (polled[i].revents) return indices[i];
  }
  return -1;
}
