// The calls that a rank has made lately, kept where its peers can read them.
#ifndef HETRA_COMM_SHM_HISTORY_H
#define HETRA_COMM_SHM_HISTORY_H

#include "comm/wire/description.h"

// A call in shared memory. It is atomic for reports, which read the description while its owner may
// be replacing it, and then `sequence`. One that acquires a new word sees the new sequence too.
typedef struct hetra_entry {
  _Atomic uint64_t sequence;
  _Atomic uint64_t description[sizeof(hetra_description) / sizeof(uint64_t)];
} hetra_entry;

static inline void hetra_entry_write(hetra_entry *entry, uint64_t sequence,
                                     const hetra_description *call) {
  uint64_t words[HETRA_COUNT_OF(entry->description)];
  memcpy(words, call, sizeof words);
  atomic_store_explicit(&entry->sequence, sequence, memory_order_relaxed);
  for (size_t i = 0; i < HETRA_COUNT_OF(words); i++) {
    atomic_store_explicit(&entry->description[i], words[i], memory_order_release);
  }
}

static inline hetra_description hetra_entry_description(const hetra_entry *entry) {
  uint64_t words[HETRA_COUNT_OF(entry->description)];
  for (size_t i = 0; i < HETRA_COUNT_OF(words); i++) {
    words[i] = atomic_load_explicit(&entry->description[i], memory_order_acquire);
  }
  hetra_description call;
  memcpy(&call, words, sizeof call);
  return call;
}

#define HETRA_HISTORY_ENTRIES 32

// Call n is entry n % HETRA_HISTORY_ENTRIES. Only a report moves these lines off their owner's
// core.
typedef struct hetra_history {
  alignas(HETRA_CACHE_LINE) _Atomic uint64_t made;
  hetra_entry entries[HETRA_HISTORY_ENTRIES];
} hetra_history;

static inline void hetra_history_add(hetra_history *history, uint64_t sequence,
                                     const hetra_description *call) {
  hetra_entry_write(&history->entries[sequence % HETRA_HISTORY_ENTRIES], sequence, call);
  // Publishes the entry.
  atomic_store_explicit(&history->made, sequence, memory_order_release);
}

#endif
