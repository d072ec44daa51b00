#include "comm/p2p/match.h"

#include "base/os/heap.h"

void hetra_match_init(hetra_match_table *table) {
  table->buckets = table->first_buckets;
  table->bits = HETRA_MATCH_FIRST_BITS;
}

static void free_buckets(const hetra_match_table *table, hetra_match_entry **buckets) {
  if (buckets != table->first_buckets) hetra_heap_free((void *)buckets);
}

void hetra_match_destroy(hetra_match_table *table) { free_buckets(table, table->buckets); }

// Two rounds, since tags often step by a power of two or by another regular stride.
static uint64_t hash(uint64_t key) {
  key *= UINT64_C(0x9e3779b97f4a7c15);
  return (key ^ key >> 32) * UINT64_C(0x9e3779b97f4a7c15);
}

// The link to the key's oldest entry, or the end of its bucket.
static hetra_match_entry **find(const hetra_match_table *table, uint64_t key) {
  hetra_match_entry **link = &table->buckets[hash(key) >> (64 - table->bits)];
  while (*link && (*link)->key != key) link = &(*link)->next;
  return link;
}

hetra_match_entry *hetra_match_oldest(const hetra_match_table *table, uint64_t key) {
  return *find(table, key);
}

static HETRA_COLD void grow(hetra_match_table *table) {
  int64_t count = INT64_C(1) << table->bits;
  hetra_match_entry **old = table->buckets;
  hetra_match_entry **larger = HETRA_NEW_ARRAY(hetra_match_entry *, 2 * count);
  if (!larger) return;
  table->buckets = larger;
  table->bits++;
  for (int64_t i = 0; i < count; i++) {
    for (hetra_match_entry *entry; (entry = old[i]);) {
      old[i] = entry->next;
      entry->next = NULL;
      *find(table, entry->key) = entry;
    }
  }
  free_buckets(table, old);
}

void hetra_match_add(hetra_match_table *table, hetra_match_entry *entry, uint64_t key) {
  hetra_match_entry **link = find(table, key);
  entry->key = key;
  entry->next = NULL;
  if (*link) {
    hetra_list_append(&(*link)->queue, &entry->queue);
    return;
  }
  hetra_list_init(&entry->queue);
  *link = entry;
  if (++table->keys > INT64_C(1) << table->bits) grow(table);
}

void hetra_match_remove(hetra_match_table *table, hetra_match_entry *entry) {
  hetra_match_entry **link = find(table, entry->key);
  assert(*link);
  if (hetra_list_is_empty(&entry->queue)) {
    *link = entry->next;
    table->keys--;
  } else if (*link == entry) {
    *link = HETRA_CONTAINER_OF(entry->queue.next, hetra_match_entry, queue);
    (*link)->next = entry->next;
  }
  hetra_list_remove(&entry->queue);
}
