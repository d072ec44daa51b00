// Bootstrap through a key-value store. Each rank writes one key, and may find anything in the
// others', so a value counts only if it repeats a nonce that its reader drew for this attempt:
//
//   root (rank 0)  its nonce
//   client         an entry: its own nonce and the root's, written again whenever that changes
//   root           once every entry has its nonce, a verdict that lists the clients' nonces
//
// The ranks then bootstrap at an address made from the root's nonce, so the root cannot go on
// before all have read the verdict. After a failed verdict it waits for each to acknowledge it.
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

typedef struct attempt {
  hetra_store store;
  hetra_bootstrap bootstrap;
  int64_t deadline, pause;
  entry own;
  verdict verdict;
} attempt;

// ---- The store

typedef struct request {
  const hetra_store *store;
  char key[48];
  void *value;
  size_t size;
} request;

static request request_for(const attempt *a, int32_t rank, void *value, size_t size) {
  request r = {&a->store, .value = value, .size = size};
  snprintf(r.key, sizeof r.key, "hetra/%016" PRIx64 "/%d", a->bootstrap.info.address.key[0], rank);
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

static hetra_status publish(const attempt *a, void *value, size_t size) {
  while (size > 1 && !((char *)value)[size - 1]) size--;
  request r = request_for(a, a->bootstrap.info.rank, value, size);
  return hetra_call_user(call_set, &r);
}

// An absent value reads as zeros, and so does one that is too long to be Hetra's.
static hetra_status fetch(const attempt *a, int32_t rank, void *value, size_t size) {
  request r = request_for(a, rank, value, size);
  HETRA_TRY(hetra_call_user(call_get, &r));
  size_t valid = r.size <= size ? r.size : 0;
  memset((char *)value + valid, 0, size - valid);
  return HETRA_OK;
}

// ---- Waiting

static hetra_status back_off(attempt *a) {
  const hetra_channel_options *options = &a->bootstrap.options;
  hetra_sleep(hetra_min(a->pause, hetra_next_slice(a->deadline)));
  a->pause = hetra_min(a->pause + a->pause / 4, HETRA_WAIT_SLICE);
  if (!options->interrupt || !options->interrupt(options->interrupt_context)) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INTERRUPTED, "rank %d was interrupted while waiting for its peers",
                    a->bootstrap.info.rank);
}

static void begin_wait(attempt *a, int64_t limit) {
  a->deadline = hetra_awake_time() + limit;
  a->pause = 200 * HETRA_MICROSECOND;
}

// Records this thread's message as the attempt's failure, unless it has one. The wait for ranks
// that have not arrived is then cut to the grace period.
static void note_failure(attempt *a, hetra_status status) {
  if (status == HETRA_OK || a->own.status) return;
  a->own.status = (int32_t)status;
  hetra_append(a->own.text, sizeof a->own.text, "%s", hetra_error_message());
  a->deadline = hetra_min(a->deadline, hetra_awake_time() + hetra_bootstrap_grace);
}

static hetra_status blame_self(const attempt *a, hetra_status status) {
  return status ? hetra_blame_joining(a->bootstrap.info.rank, status, hetra_error_message())
                : status;
}

// Reads each client's entry, and keeps the nonces of those that have come to this root's attempt.
// Lists the others in `absent`.
static hetra_status read_entries(attempt *a, int32_t *absent, int32_t *count) {
  const hetra_rank_info *info = &a->bootstrap.info;
  bool can_connect = a->own.can_connect;
  int32_t remote = 0;
  *count = 0;
  for (int32_t rank = 1; rank < info->size; rank++) {
    entry e;
    HETRA_TRY(fetch(a, rank, &e, sizeof e));
    hetra_awake_time();  // or a long pass would be taken for a suspension
    bool has_joined = e.root_nonce == a->verdict.root_nonce;
    a->verdict.nonces[rank] = has_joined ? e.nonce : 0;
    if (!has_joined) absent[(*count)++] = rank;
    if (!has_joined || info->rank != 0) continue;
    if (e.status) {
      note_failure(
          a, HETRA_FAIL(hetra_reported_failure(e.status), "%.*s", (int)sizeof e.text, e.text));
    } else if (e.size != info->size) {
      note_failure(
          a, HETRA_FAIL(HETRA_ERROR_MISMATCH, "rank %d expects a group of %d but rank 0 expects %d",
                        rank, e.size, info->size));
    }
    if (!remote && e.host_id != info->host_id) remote = rank;
    can_connect &= e.can_connect != 0;
  }
  a->verdict.spans_hosts = remote != 0;
  if (remote && !can_connect) note_failure(a, hetra_blame_different_hosts(0, remote));
  return HETRA_OK;
}

// ---- The root

static hetra_status await_entries(attempt *a) {
  int32_t size = a->bootstrap.info.size, absent[HETRA_MAX_GROUP_SIZE], count;
  a->verdict.root_nonce = a->own.nonce;
  HETRA_TRY(publish(a, &a->verdict, sizeof a->verdict));
  for (;;) {
    HETRA_TRY(read_entries(a, absent, &count));
    if (!count) break;
    if (hetra_awake_time() >= a->deadline) {
      note_failure(a, hetra_blame_absence(0, size, absent, count));
      break;
    }
    HETRA_TRY(back_off(a));
  }
  if (!a->verdict.spans_hosts) note_failure(a, hetra_group_check_one_host(size));
  return HETRA_OK;
}

// Waits until the clients have read a failed verdict, since the root may then end the store or
// overwrite the verdict with its next attempt.
static hetra_status await_departures(attempt *a) {
  begin_wait(a, hetra_bootstrap_grace);
  for (int32_t rank = 1; rank < a->bootstrap.info.size; rank++) {
    while (a->verdict.nonces[rank] && hetra_awake_time() < a->deadline) {
      entry e;
      HETRA_TRY(fetch(a, rank, &e, sizeof e));
      if (e.has_left || e.nonce != a->verdict.nonces[rank]) break;
      HETRA_TRY(back_off(a));
    }
  }
  return HETRA_OK;
}

static void run_root(attempt *a) {
  note_failure(a, blame_self(a, await_entries(a)));
  a->verdict.is_final = true;
  a->verdict.status = a->own.status;
  memcpy(a->verdict.text, a->own.text, sizeof a->own.text);
  hetra_status status = publish(a, &a->verdict, sizeof a->verdict);
  note_failure(a, blame_self(a, status));
  if (status == HETRA_OK && a->own.status) hetra_ignore(await_departures(a));
}

// ---- A client

// Without the nonce of an unfinished attempt in the store, the absent rank is the root.
static hetra_status blame_absent_ranks(attempt *a) {
  int32_t absent[HETRA_MAX_GROUP_SIZE], count = 0;
  if (a->verdict.root_nonce && !a->verdict.is_final) HETRA_TRY(read_entries(a, absent, &count));
  if (!count) absent[count++] = 0;
  return hetra_blame_absence(a->bootstrap.info.rank, a->bootstrap.info.size, absent, count);
}

static hetra_status await_verdict(attempt *a) {
  const verdict *v = &a->verdict;
  for (;;) {
    HETRA_TRY(blame_self(a, fetch(a, 0, &a->verdict, sizeof a->verdict)));
    if (v->nonces[a->bootstrap.info.rank] == a->own.nonce && v->is_final) {
      if (!v->status) return HETRA_OK;
      return HETRA_FAIL(hetra_reported_failure(v->status), "%.*s", (int)sizeof v->text, v->text);
    }
    if (!v->is_final && v->root_nonce != a->own.root_nonce) {
      a->own.root_nonce = v->root_nonce;
      HETRA_TRY(blame_self(a, publish(a, &a->own, sizeof a->own)));
      a->pause = 200 * HETRA_MICROSECOND;
    }
    if (hetra_awake_time() >= a->deadline) return blame_absent_ranks(a);
    HETRA_TRY(back_off(a));
  }
}

static void run_client(attempt *a) {
  note_failure(a, await_verdict(a));
  a->own.has_left = true;
  if (a->own.status) hetra_ignore(publish(a, &a->own, sizeof a->own));
}

// ---- Every rank

// Gives a nonce even on failure, so that the rank can publish its error.
static hetra_status draw_nonce(uint64_t *nonce) {
  uint64_t drawn = 0;
  hetra_status status = hetra_entropy(&drawn, sizeof drawn);
  *nonce = (drawn ^ (uint64_t)hetra_now()) | 1;
  return status;
}

static hetra_status create_group(const attempt *a, const hetra_group_options *options,
                                 hetra_group **group) {
  const hetra_rank_info *info = &a->bootstrap.info;
  hetra_transport transport = {sizeof transport, .rank = info->rank, .size = info->size};
  request r = {&a->store, .value = &transport};
  snprintf(r.key, sizeof r.key, "hetra/session/%016" PRIx64, a->verdict.root_nonce);
  if (a->verdict.spans_hosts) {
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
  attempt a = {0};
  HETRA_TRY(HETRA_SIZED_READ(hetra_store, connect, store, &a.store));
  if (!a.store.set || !a.store.get) return HETRA_INVALID("the store's set or get is NULL");
  HETRA_TRY(hetra_group_check_rank(rank, size));
  a.bootstrap =
      hetra_group_prepare((hetra_rank_info){.rank = rank, .size = size}, NULL, options, group);
  a.own =
      (entry){.host_id = a.bootstrap.info.host_id, .size = size, .can_connect = !!a.store.connect};
  begin_wait(&a, a.bootstrap.timeout);
  note_failure(&a, blame_self(&a, a.bootstrap.prepared));
  note_failure(&a, blame_self(&a, draw_nonce(&a.own.nonce)));
  (rank == 0 ? run_root : run_client)(&a);
  if (a.own.status) return HETRA_FAIL((hetra_status)a.own.status, "%s", a.own.text);
  return create_group(&a, options, group);
}
