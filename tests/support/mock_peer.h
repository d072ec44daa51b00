// The local bootstrap by hand: for playing a rank, or something that is not one, at a test's own
// address.
#ifndef HETRA_TESTS_MOCK_PEER_H
#define HETRA_TESTS_MOCK_PEER_H

#include "comm/bootstrap/protocol.h"

#define MOST_PASSED_DESCRIPTORS 253  // that Linux lets a message carry

// Connect, listen and accept give -1 if there is no listener, the address is taken, or none is
// pending.
int mock_connect(hetra_socket_name name);
int mock_listen(hetra_socket_name name);
int mock_accept(int listener);

// What `rank` of `size` on this host would say.
hetra_local_message mock_message(int32_t rank, int32_t size, hetra_local_message_kind kind);

// Sends the bytes as one message, with that many descriptors. False if they were not taken.
bool mock_send(int connection, const void *bytes, size_t size, int descriptors);

// Waits for a message if `blocks`. Its kind is 0 if there is none, or the other end has hung up.
hetra_local_message mock_receive(int connection, bool blocks);

#endif
