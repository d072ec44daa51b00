// A hash table with a queue for each key, so that matching a message costs the same however many
// others are waiting. The entries lie inside their items.
#ifndef HETRA_COMM_P2P_MATCH_H
#define HETRA_COMM_P2P_MATCH_H

#include "base/util/list.h"

typedef struct hetra_match_entry {
  uint64_t key;
  hetra_list queue;                // of the entries with this key, with no head
  struct hetra_match_entry *next;  // in the bucket, which holds only each key's oldest
} hetra_match_entry;

#define HETRA_MATCH_FIRST_BITS 4

typedef struct hetra_match_table {
  hetra_match_entry **buckets;  // 2 ** bits of them
  int32_t bits;
  int64_t keys;
  hetra_match_entry *first_buckets[1 << HETRA_MATCH_FIRST_BITS];
} hetra_match_table;

// The table is all zeros before, and does not move afterwards.
void hetra_match_init(hetra_match_table *table);
void hetra_match_destroy(hetra_match_table *table);

// Cannot fail: short of memory, the table only gets slower.
void hetra_match_add(hetra_match_table *table, hetra_match_entry *entry, uint64_t key);
void hetra_match_remove(hetra_match_table *table, hetra_match_entry *entry);

// NULL if no entry has the key.
hetra_match_entry *hetra_match_oldest(const hetra_match_table *table, uint64_t key);

#endif
