#include "comm/shm/inbox.h"

#include "hetra/group.h"

static_assert(HETRA_MAX_HOST_RANKS <= 64, "each writer has a bit of `blocked`");
static_assert(sizeof(hetra_inbox_slot) == HETRA_CACHE_LINE, "a small message is one line");

static uint64_t position(uint32_t slots, uint32_t bytes) { return (uint64_t)slots << 32 | bytes; }
static uint32_t slots_of(uint64_t position) { return (uint32_t)(position >> 32); }
static uint32_t bytes_of(uint64_t position) { return (uint32_t)position; }

// What a payload takes of the inbox's bytes.
static uint32_t footprint(int32_t size) {
  bool is_in_slot = (size_t)size <= sizeof((hetra_inbox_slot *)0)->payload;
  return is_in_slot ? 0 : (uint32_t)hetra_round_up(size, HETRA_CACHE_LINE);
}

// A payload is never split: one that would run over the end begins at the start.
static uint64_t advance(uint64_t from, uint32_t size) {
  uint32_t rest = HETRA_INBOX_BYTES - bytes_of(from) % HETRA_INBOX_BYTES;
  return position(slots_of(from) + 1, bytes_of(from) + (size > rest ? rest : 0) + size);
}

// Signed, since `freed` may have been read after `end` was worked out, and have passed it.
static bool fits(uint64_t end, uint64_t freed) {
  return (int32_t)(slots_of(end) - slots_of(freed)) <= HETRA_INBOX_SLOTS &&
         (int32_t)(bytes_of(end) - bytes_of(freed)) <= (int32_t)HETRA_INBOX_BYTES;
}

static bool fits_by_now(hetra_inbox *inbox, uint64_t end) {
  uint64_t freed = atomic_load(&inbox->freed);
  atomic_store(&inbox->known_freed, freed);
  return fits(end, freed);
}

// The writer sets its bit and then looks at `freed`; the owner stores that and then looks at the
// bits. So one of them sees the other.
static bool has_room(hetra_inbox *inbox, uint64_t end, int32_t place) {
  if (fits(end, atomic_load(&inbox->known_freed)) || fits_by_now(inbox, end)) return true;
  atomic_fetch_or(&inbox->blocked, UINT64_C(1) << place);
  return fits_by_now(inbox, end);
}

static void ring(hetra_inbox *inbox) {
  hetra_eventcount_notify(&inbox->waiters);
  if (atomic_load(&inbox->is_unattended)) hetra_eventcount_notify(&inbox->background);
}

void hetra_inbox_signal(hetra_inbox *inbox) {
  atomic_store(&inbox->is_signalled, true);
  ring(inbox);
}

const char *hetra_inbox_payload(const hetra_inbox *inbox, const hetra_inbox_slot *slot) {
  uint32_t size = footprint(slot->packet.size);
  return size ? inbox->bytes + (slot->end - size) % HETRA_INBOX_BYTES : slot->payload;
}

bool hetra_inbox_push(hetra_inbox *inbox, int32_t place, const hetra_packet *packet,
                      const hetra_rows *data, int64_t first) {
  uint64_t start = atomic_load(&inbox->reserved), end;
  do {
    end = advance(start, footprint(packet->size));
    if (!has_room(inbox, end, place)) return false;
  } while (!atomic_compare_exchange_weak(&inbox->reserved, &start, end));
  hetra_inbox_slot *slot = &inbox->slots[slots_of(start) % HETRA_INBOX_SLOTS];
  slot->end = bytes_of(end);
  slot->packet = *packet;
  if (packet->size) {
    hetra_rows_read(data, first, packet->size / data->element_size,
                    (char *)hetra_inbox_payload(inbox, slot));
  }
  atomic_store(&slot->stamp, slots_of(end));
  ring(inbox);
  return true;
}

uint64_t hetra_inbox_pop(hetra_inbox *inbox, uint32_t next) {
  atomic_store(&inbox->freed, position(next + 1, inbox->slots[next % HETRA_INBOX_SLOTS].end));
  return atomic_load(&inbox->blocked) ? atomic_exchange(&inbox->blocked, 0) : 0;
}
