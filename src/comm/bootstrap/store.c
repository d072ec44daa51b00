// Bootstrap through a key-value store. Each rank writes one key, and may find anything in the
// others', so a value counts only if it repeats a nonce that its reader drew for this attempt:
//
//   root (rank 0)  its nonce
//   client         an entry: its own nonce and the root's, written again whenever that changes
//   root           once every entry has its nonce, a verdict that lists the clients' nonces
//
// The ranks then form the group at an address made from the root's nonce, which the root cannot
// finish before all have read the verdict. After a bad verdict it waits for them to say so.
#include "hetra/store.h"

#include <stdio.h>

#include "base/os/process.h"
#include "base/util/sized.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/protocol.h"

// The two layouts never change, so that ranks with different libraries get far enough to say so.
// A value may be written without its trailing zeros.

typedef struct entry {
  uint64_t nonce, root_nonce;
  uint64_t host_id;
  int32_t size;
  int32_t status;  // a failure, whose message is `text`
  uint8_t can_connect, has_left;
  char text[1024];
} entry;

typedef struct verdict {
  uint64_t root_nonce;
  uint32_t is_final, spans_hosts;
  int32_t status;  // a failure, whose message is `text`
  char text[1028];
  uint64_t nonces[HETRA_MAX_GROUP_SIZE];  // 0 for a rank that did not come
} verdict;

typedef struct bootstrap {
  hetra_store store;
  hetra_bootstrap bootstrap;
  int64_t deadline, pause;
  entry own;
  verdict verdict;
} bootstrap;

// ---- The store

typedef struct request {
  const hetra_store *store;
  char key[48];
  void *value;
  size_t size;
} request;

static request request_for(const bootstrap *b, int32_t rank, void *value, size_t size) {
  request r = {&b->store, .value = value, .size = size};
  snprintf(r.key, sizeof r.key, "hetra/%016" PRIx64 "/%d", b->bootstrap.info.address.key[0], rank);
  return r;
}

static hetra_status call_set(void *argument) {
  request *r = argument;
  return r->store->set(r->store->context, r->key, r->value, r->size);
}

static hetra_status call_get(void *argument) {
  request *r = argument;
  return r->store->get(r->store->context, r->key, r->value, &r->size);
}

static hetra_status call_connect(void *argument) {
  request *r = argument;
  return r->store->connect(r->store->context, r->key, r->value);
}

static hetra_status publish(const bootstrap *b, void *value, size_t size) {
  while (size > 1 && !((char *)value)[size - 1]) size--;
  request r = request_for(b, b->bootstrap.info.rank, value, size);
  return hetra_call_user(call_set, &r);
}

// An absent value reads as zeros, and so does one that is too long to be Hetra's.
static hetra_status fetch(const bootstrap *b, int32_t rank, void *value, size_t size) {
  request r = request_for(b, rank, value, size);
  HETRA_TRY(hetra_call_user(call_get, &r));
  size_t valid = r.size <= size ? r.size : 0;
  memset((char *)value + valid, 0, size - valid);
  return HETRA_OK;
}

// ---- Waiting

static hetra_status back_off(bootstrap *b) {
  const hetra_channel_options *options = &b->bootstrap.options;
  hetra_sleep(hetra_min(b->pause, hetra_next_slice(b->deadline)));
  b->pause = hetra_min(b->pause + b->pause / 4, HETRA_WAIT_SLICE);
  if (!options->interrupt || !options->interrupt(options->interrupt_context)) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INTERRUPTED, "rank %d was interrupted while waiting for its peers",
                    b->bootstrap.info.rank);
}

static void begin_wait(bootstrap *b, int64_t limit) {
  b->deadline = hetra_awake_time() + limit;
  b->pause = 200 * HETRA_MICROSECOND;
}

// Records this thread's message as the attempt's failure, unless it has one. The ranks that are
// still to come then get only a moment in which to hear of it.
static void note_failure(bootstrap *b, hetra_status status) {
  if (status == HETRA_OK || b->own.status) return;
  b->own.status = (int32_t)status;
  hetra_append(b->own.text, sizeof b->own.text, "%s", hetra_error_message());
  b->deadline = hetra_min(b->deadline, hetra_awake_time() + hetra_grace);
}

static hetra_status blame_self(const bootstrap *b, hetra_status status) {
  return status ? hetra_blame_joining(b->bootstrap.info.rank, status, hetra_error_message())
                : status;
}

// Reads each client's entry, and keeps the nonces of those that have come to this root's attempt.
// Lists the others in `absent`.
static hetra_status read_entries(bootstrap *b, int32_t *absent, int32_t *count) {
  const hetra_rank_info *info = &b->bootstrap.info;
  bool can_connect = b->own.can_connect;
  int32_t remote = 0;
  *count = 0;
  for (int32_t rank = 1; rank < info->size; rank++) {
    entry e;
    HETRA_TRY(fetch(b, rank, &e, sizeof e));
    hetra_awake_time();  // or a long pass would be taken for a suspension
    bool has_come = e.root_nonce == b->verdict.root_nonce;
    b->verdict.nonces[rank] = has_come ? e.nonce : 0;
    if (!has_come) absent[(*count)++] = rank;
    if (!has_come || info->rank != 0) continue;
    if (e.status) {
      note_failure(
          b, HETRA_FAIL(hetra_reported_failure(e.status), "%.*s", (int)sizeof e.text, e.text));
    } else if (e.size != info->size) {
      note_failure(
          b, HETRA_FAIL(HETRA_ERROR_MISMATCH, "rank %d expects a group of %d but rank 0 expects %d",
                        rank, e.size, info->size));
    }
    if (!remote && e.host_id != info->host_id) remote = rank;
    can_connect &= e.can_connect != 0;
  }
  b->verdict.spans_hosts = remote != 0;
  if (remote && !can_connect) note_failure(b, hetra_blame_distance(0, remote));
  return HETRA_OK;
}

// ---- The root

static hetra_status await_entries(bootstrap *b) {
  int32_t size = b->bootstrap.info.size, absent[HETRA_MAX_GROUP_SIZE], count;
  b->verdict.root_nonce = b->own.nonce;
  HETRA_TRY(publish(b, &b->verdict, sizeof b->verdict));
  for (;;) {
    HETRA_TRY(read_entries(b, absent, &count));
    if (!count) break;
    if (hetra_awake_time() >= b->deadline) {
      note_failure(b, hetra_blame_absence(0, size, absent, count));
      break;
    }
    HETRA_TRY(back_off(b));
  }
  if (!b->verdict.spans_hosts) note_failure(b, hetra_group_check_one_host(size));
  return HETRA_OK;
}

// The root may host the store, or overwrite the verdict with its next attempt.
static hetra_status await_departures(bootstrap *b) {
  begin_wait(b, hetra_grace);
  for (int32_t rank = 1; rank < b->bootstrap.info.size; rank++) {
    while (b->verdict.nonces[rank] && hetra_awake_time() < b->deadline) {
      entry e;
      HETRA_TRY(fetch(b, rank, &e, sizeof e));
      if (e.has_left || e.nonce != b->verdict.nonces[rank]) break;
      HETRA_TRY(back_off(b));
    }
  }
  return HETRA_OK;
}

static void run_root(bootstrap *b) {
  note_failure(b, blame_self(b, await_entries(b)));
  b->verdict.is_final = true;
  b->verdict.status = b->own.status;
  memcpy(b->verdict.text, b->own.text, sizeof b->own.text);
  hetra_status status = publish(b, &b->verdict, sizeof b->verdict);
  note_failure(b, blame_self(b, status));
  if (status == HETRA_OK && b->own.status) hetra_ignore(await_departures(b));
}

// ---- A client

// Only an unfinished attempt's nonce is repeated, so without one the root has not come.
static hetra_status blame_absent_ranks(bootstrap *b) {
  int32_t absent[HETRA_MAX_GROUP_SIZE], count = 0;
  if (b->verdict.root_nonce && !b->verdict.is_final) HETRA_TRY(read_entries(b, absent, &count));
  if (!count) absent[count++] = 0;
  return hetra_blame_absence(b->bootstrap.info.rank, b->bootstrap.info.size, absent, count);
}

static hetra_status await_verdict(bootstrap *b) {
  const verdict *v = &b->verdict;
  for (;;) {
    HETRA_TRY(blame_self(b, fetch(b, 0, &b->verdict, sizeof b->verdict)));
    if (v->nonces[b->bootstrap.info.rank] == b->own.nonce && v->is_final) {
      if (!v->status) return HETRA_OK;
      return HETRA_FAIL(hetra_reported_failure(v->status), "%.*s", (int)sizeof v->text, v->text);
    }
    if (!v->is_final && v->root_nonce != b->own.root_nonce) {
      b->own.root_nonce = v->root_nonce;
      HETRA_TRY(blame_self(b, publish(b, &b->own, sizeof b->own)));
      b->pause = 200 * HETRA_MICROSECOND;
    }
    if (hetra_awake_time() >= b->deadline) return blame_absent_ranks(b);
    HETRA_TRY(back_off(b));
  }
}

static void run_client(bootstrap *b) {
  note_failure(b, await_verdict(b));
  b->own.has_left = true;
  if (b->own.status) hetra_ignore(publish(b, &b->own, sizeof b->own));
}

// ---- Both

// A rank with no entropy still comes, to say so.
static hetra_status draw_nonce(uint64_t *nonce) {
  uint64_t drawn = 0;
  hetra_status status = hetra_entropy(&drawn, sizeof drawn);
  *nonce = (drawn ^ (uint64_t)hetra_now()) | 1;
  return status;
}

static hetra_status form_group(const bootstrap *b, const hetra_group_options *options,
                               hetra_group **group) {
  const hetra_rank_info *info = &b->bootstrap.info;
  hetra_transport transport = {sizeof transport, .rank = info->rank, .size = info->size};
  request r = {&b->store, .value = &transport};
  snprintf(r.key, sizeof r.key, "hetra/session/%016" PRIx64, b->verdict.root_nonce);
  if (b->verdict.spans_hosts) {
    HETRA_TRY(hetra_call_user(call_connect, &r));
    return hetra_group_create_with_transport(&transport, options, group);
  }
  hetra_group_id id;
  HETRA_TRY(hetra_group_id_from_name(r.key, &id));
  return hetra_group_create_with_id(&id, info->rank, info->size, options, group);
}

hetra_status hetra_group_create_with_store(const hetra_store *store, int32_t rank, int32_t size,
                                           const hetra_group_options *options,
                                           hetra_group **group) {
  HETRA_REQUIRE(store);
  bootstrap b = {0};
  HETRA_TRY(hetra_sized_read("hetra_store", store, HETRA_SIZE_THROUGH(hetra_store, connect),
                             &b.store, sizeof b.store));
  if (!b.store.set || !b.store.get) return HETRA_INVALID("the store's set or get is NULL");
  HETRA_TRY(hetra_group_check_rank(rank, size));
  b.bootstrap =
      hetra_group_prepare((hetra_rank_info){.rank = rank, .size = size}, NULL, options, group);
  b.own =
      (entry){.host_id = b.bootstrap.info.host_id, .size = size, .can_connect = !!b.store.connect};
  begin_wait(&b, b.bootstrap.timeout);
  note_failure(&b, blame_self(&b, b.bootstrap.prepared));
  note_failure(&b, blame_self(&b, draw_nonce(&b.own.nonce)));
  (rank == 0 ? run_root : run_client)(&b);
  if (b.own.status) return HETRA_FAIL((hetra_status)b.own.status, "%s", b.own.text);
  return form_group(&b, options, group);
}
