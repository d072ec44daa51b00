// Messages whose elements say which message they are of, and non-blocking calls that pass them.
#ifndef HETRA_TESTS_MESSAGES_H
#define HETRA_TESTS_MESSAGES_H

#include "support/ranks.h"

#define UNBUFFERED 100000  // elements: too many to be sent before a receive asks for them

// `count` elements of i32 on the heap, and a zero after them.
hetra_view message(int32_t key, int64_t count);
void check_and_free(hetra_view view, int32_t key);

// Blocking calls that must succeed.
void send_key(member *self, int32_t key, int64_t count, int32_t to, int32_t tag);
void receive_key(member *self, int32_t key, int64_t count, int32_t from, int32_t tag);

// A non-blocking call and its memory.
typedef struct transfer {
  hetra_view view;
  hetra_future *future;
} transfer;

transfer begin_send(member *self, int32_t key, int64_t count, int32_t to, int32_t tag);

// Its elements are those of key -1 until the message comes.
transfer begin_receive(member *self, int64_t count, int32_t from, int32_t tag);

// Waits for it, checks that its elements are those of `key` whether or not it failed, and frees it.
hetra_status end_transfer(transfer pending, int32_t key);

// Returns once it has finished, having done nothing to help it.
void watch_future(hetra_future *future);

#endif
