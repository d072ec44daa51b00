// A rank's inbox: a queue of packets in its shared memory, to which any rank of its host may write.
//
// A writer reserves a slot and room for the payload with one compare-and-swap, fills both, and
// stamps the slot. The owner reads the slots in order. A rank that is not reading therefore holds
// up only those who write to it, and what a writer has stamped outlasts the writer.
//
// Every atomic here is sequentially consistent, since each is a condition of some hetra_wait.
#ifndef HETRA_COMM_SHM_INBOX_H
#define HETRA_COMM_SHM_INBOX_H

#include "base/os/wait.h"
#include "comm/wire/packet.h"
#include "kernel/rows.h"

#define HETRA_INBOX_SLOTS 1024
#define HETRA_INBOX_BYTES (UINT32_C(2) << 20)

typedef struct hetra_inbox_slot {
  alignas(HETRA_CACHE_LINE) _Atomic uint32_t stamp;  // 1 + its number, once it is filled
  uint32_t end;                                      // the count of bytes after its payload
  hetra_packet packet;
  char payload[HETRA_CACHE_LINE - 2 * sizeof(uint32_t) - sizeof(hetra_packet)];  // if it fits
} hetra_inbox_slot;

// All zeros to begin with. A position counts slots in its high half and bytes in its low half, and
// each wraps.
typedef struct hetra_inbox {
  // The writers' line. Their copy of `freed` spares them the owner's line until they seem to lack
  // room.
  alignas(HETRA_CACHE_LINE) _Atomic uint64_t reserved, known_freed;
  alignas(HETRA_CACHE_LINE) _Atomic uint64_t freed;
  _Atomic uint64_t blocked;  // a bit for each writer that waits for room, by its local index

  // The owner's threads that wait for a request sleep on `waiters`, and its progress thread on
  // `background`, which is notified only while requests are pending and no thread waits for any.
  alignas(HETRA_CACHE_LINE) hetra_eventcount waiters, background;
  atomic_bool is_unattended;
  atomic_bool is_signalled;  // something other than a packet here needs the owner

  hetra_inbox_slot slots[HETRA_INBOX_SLOTS];
  char bytes[HETRA_INBOX_BYTES];
} hetra_inbox;

// Wakes the owner for something other than a packet here, such as one from another host.
void hetra_inbox_signal(hetra_inbox *inbox);

// Writes a packet whose payload is the elements of `data` from `first` on. If there is no room it
// returns false, and hetra_inbox_pop will give the writer's `place` once there is more.
bool hetra_inbox_push(hetra_inbox *inbox, int32_t place, const hetra_packet *packet,
                      const hetra_rows *data, int64_t first);

// ---- For the owner, whose `next` is the number of the slot to read

// The packet in that slot, or NULL if it has yet to be stamped.
static inline const hetra_inbox_slot *hetra_inbox_peek(const hetra_inbox *inbox, uint32_t next) {
  const hetra_inbox_slot *slot = &inbox->slots[next % HETRA_INBOX_SLOTS];
  return atomic_load(&slot->stamp) == next + 1 ? slot : NULL;
}

const char *hetra_inbox_payload(const hetra_inbox *inbox, const hetra_inbox_slot *slot);

// Frees that slot and those before it. Returns the places of the writers to be signalled, as bits.
uint64_t hetra_inbox_pop(hetra_inbox *inbox, uint32_t next);

// The number of the first slot that no writer has reserved.
static inline uint32_t hetra_inbox_end(const hetra_inbox *inbox) {
  return (uint32_t)(atomic_load(&inbox->reserved) >> 32);
}

#endif
