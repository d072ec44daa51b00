// A rendezvous by hand: for playing a rank, or something that is not one, at a test's own venue.
#ifndef HETRA_TESTS_CALLERS_H
#define HETRA_TESTS_CALLERS_H

#include "comm/bootstrap/protocol.h"

#define MOST_PASSED_DESCRIPTORS 253  // that Linux lets a message carry

// Each gives -1 if the address has no listener, is taken or has no caller.
int call_at(hetra_socket_name name);
int listen_at(hetra_socket_name name);
int answer(int listener);

// What `rank` of `size` on this host would say.
hetra_local_message word_from(int32_t rank, int32_t size, hetra_local_message_kind kind);

// Sends the bytes as one message, with that many descriptors. False if they were not taken.
bool say(int connection, const void *bytes, size_t size, int descriptors);

// Waits for a word if `blocks`. Its kind is 0 if there is none, or the other end has hung up.
hetra_local_message hear(int connection, bool blocks);

#endif
