#include "support/store.h"

#include <pthread.h>

#include "support/system.h"
#include "support/test.h"

typedef struct record {
  char key[64];
  size_t size;
  uint8_t value[8192];
} record;

typedef struct table {
  pthread_mutex_t lock;
  bool is_closed;
  record records[16];
} table;

// Locks the table. A key that is absent gets an empty record.
static record *lock_record(table *t, const char *key) {
  pthread_mutex_lock(&t->lock);
  record *r = t->records;
  while (*r->key && strcmp(r->key, key) != 0) assert_true(++r < t->records + COUNT_OF(t->records));
  snprintf(r->key, sizeof r->key, "%s", key);
  return r;
}

static hetra_status unlock(table *t) {
  bool is_closed = t->is_closed;
  pthread_mutex_unlock(&t->lock);
  return is_closed ? hetra_fail(HETRA_ERROR_SYSTEM, "the store is closed") : HETRA_OK;
}

static hetra_status set(void *context, const char *key, const void *value, size_t size) {
  record *r = lock_record(context, key);
  assert_true(strncmp(key, "hetra/", 6) == 0 && size > 0 && size <= sizeof r->value);
  memcpy(r->value, value, r->size = size);
  return unlock(context);
}

static hetra_status get(void *context, const char *key, void *value, size_t *size) {
  record *r = lock_record(context, key);
  memcpy(value, r->value, *size < r->size ? *size : r->size);
  *size = r->size;
  return unlock(context);
}

hetra_store store_create(void) {
  table *t = shared_zeroed(sizeof *t);
  pthread_mutexattr_t shared;
  pthread_mutexattr_init(&shared);
  pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_mutex_init(&t->lock, &shared);
  return (hetra_store){sizeof(hetra_store), t, set, get};
}

void store_overwrite(const hetra_store *store, uint8_t byte, size_t size) {
  table *t = store->context;
  FOR_EACH (r, t->records) memset(r->value, byte, r->size = size);
}

void store_set_closed(const hetra_store *store, bool is_closed) {
  table *t = store->context;
  pthread_mutex_lock(&t->lock);
  t->is_closed = is_closed;
  pthread_mutex_unlock(&t->lock);
}
