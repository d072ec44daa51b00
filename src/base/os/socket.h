// Messages and descriptors between processes of one user, over abstract Unix sockets. Nothing here
// blocks except hetra_poll.
#ifndef HETRA_BASE_OS_SOCKET_H
#define HETRA_BASE_OS_SOCKET_H

#include "base/common.h"

#define HETRA_MAX_DESCRIPTORS 128

// Listen, connect and accept give -1, with HETRA_OK, when a retry makes sense: the name is taken,
// nobody listens, or no connection from this user is pending.
HETRA_MUST_CHECK hetra_status hetra_socket_listen(const char *name, int *listener);
HETRA_MUST_CHECK hetra_status hetra_socket_connect(const char *name, int *connection);
HETRA_MUST_CHECK hetra_status hetra_socket_accept(int listener, int *connection);

// The process at the other end, or -1.
int32_t hetra_socket_peer(int connection);

// Send and receive give HETRA_ERROR_PEER_DIED if the other end has closed.
HETRA_MUST_CHECK hetra_status hetra_socket_send(int connection, const void *message, size_t size,
                                                const int *descriptors, int32_t count);
// Takes one waiting message. `size` gives the room and gets the message's whole length, which may
// be more, even if the call then fails. `count` gives the room for descriptors and gets how many
// came.
HETRA_MUST_CHECK hetra_status hetra_socket_receive(int connection, void *message, size_t *size,
                                                   int *descriptors, int32_t *count);

// The index of a descriptor that is readable or closed within `limit`, or -1. Negative descriptors
// are passed over.
int32_t hetra_poll(const int *descriptors, int32_t count, int64_t limit);

#endif
