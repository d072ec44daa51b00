#include "support/mock_peer.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/test.h"

static int open_at(hetra_socket_name name, bool listens) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  memcpy(address.sun_path + 1, name.text, strlen(name.text));
  socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name.text));
  int opened = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0);
  assert_that(opened >= 0, "cannot open a socket: %s", strerror(errno));
  if (listens ? bind(opened, (struct sockaddr *)&address, size) == 0 && listen(opened, 8) == 0
              : connect(opened, (struct sockaddr *)&address, size) == 0) {
    return opened;
  }
  close(opened);
  return -1;
}

int mock_connect(hetra_socket_name name) { return open_at(name, false); }
int mock_listen(hetra_socket_name name) { return open_at(name, true); }
int mock_accept(int listener) { return accept4(listener, NULL, NULL, SOCK_NONBLOCK); }

hetra_local_message mock_message(int32_t rank, int32_t size, hetra_local_message_kind kind) {
  hetra_rank_info info = {0};
  assert_ok(hetra_host_id(NULL, &info.host_id));
  return (hetra_local_message){.stamp = HETRA_STAMP_OF(HETRA_OWN_VERSION),
                               .kind = kind,
                               .rank = rank,
                               .size = size,
                               .host_id = info.host_id,
                               .set = hetra_rank_info_set(&info),
                               .order = hetra_rank_info_order(&info)};
}

bool mock_send(int connection, const void *bytes, size_t size, int descriptors) {
  union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MOST_PASSED_DESCRIPTORS * sizeof(int))];
  } rights = {.bytes = {0}};
  size_t length = (size_t)descriptors * sizeof(int);
  rights.header = (struct cmsghdr){
      .cmsg_len = CMSG_LEN(length), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  for (size_t at = 0; at < length; at += sizeof(int)) {
    memcpy(rights.bytes + CMSG_LEN(at), &(int){STDERR_FILENO}, sizeof(int));
  }
  struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, size},
                           .msg_iovlen = 1,
                           .msg_control = &rights,
                           .msg_controllen = descriptors ? CMSG_SPACE(length) : 0};
  return sendmsg(connection, &message, MSG_NOSIGNAL) >= 0;
}

hetra_local_message mock_receive(int connection, bool blocks) {
  hetra_local_message word = {0};
  if (blocks) poll(&(struct pollfd){connection, POLLIN}, 1, -1);
  // A peer that closed without reading shows as a reset before its last message.
  if (recv(connection, &word, sizeof word, 0) < 0) recv(connection, &word, sizeof word, 0);
  return word;
}
