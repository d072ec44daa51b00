// The other collectives and messages, against the CPU's; and what becomes of a call that cannot
// end.
#include "check/members.h"

enum { RANKS = 3, LARGE = 450000 };  // a part of that many f32 takes two rounds

typedef enum kind {
  BROADCAST,
  ALL_GATHER,
  GATHER,
  SCATTER,
  ALL_TO_ALL,
  ALL_REDUCE,
  REDUCE,
  REDUCE_SCATTER,
  UNEVEN_GATHER,
  UNEVEN_SCATTER,
  UNEVEN_ALL_TO_ALL,
  RING,
  KINDS
} kind;

typedef struct exercise {
  kind what;
  twin input, output;
  int64_t sent[RANKS], received[RANKS];
} exercise;

static hetra_status pass_round_the_ring(const member *self, const hetra_view *input,
                                        const hetra_view *output, hetra_stream *stream) {
  int32_t next = (self->rank + 1) % RANKS;
  if (self->rank == 0) HETRA_TRY(hetra_send(self->group, input, next, 7, stream));
  HETRA_TRY(hetra_receive(self->group, output, HETRA_ANY_SOURCE, 7, NULL, stream));
  return self->rank == 0 ? HETRA_OK : hetra_send(self->group, input, next, 7, stream);
}

static hetra_status perform(const member *self, const exercise *e, side where) {
  hetra_group *group = self->group;
  const hetra_view *in = view_on(&e->input, where), *out = view_on(&e->output, where);
  hetra_stream *on = self->streams[where];
  switch (e->what) {
    case BROADCAST: return hetra_broadcast(group, out, 1, on);
    case ALL_GATHER: return hetra_all_gather(group, in, out, on);
    case GATHER: return hetra_gather(group, in, out, 2, on);
    case SCATTER: return hetra_scatter(group, in, out, 1, on);
    case ALL_TO_ALL: return hetra_all_to_all(group, out, out, on);
    case ALL_REDUCE: return hetra_all_reduce(group, in, out, HETRA_MAXIMUM, on);
    case REDUCE: return hetra_reduce(group, in, out, HETRA_SUM, 0, on);
    case REDUCE_SCATTER: return hetra_reduce_scatter(group, in, out, HETRA_AVERAGE, on);
    case UNEVEN_GATHER: return hetra_all_gather_uneven(group, in, out, e->received, on);
    case UNEVEN_SCATTER: return hetra_reduce_scatter_uneven(group, in, e->sent, out, HETRA_SUM, on);
    case UNEVEN_ALL_TO_ALL:
      return hetra_all_to_all_uneven(group, in, e->sent, out, e->received, on);
    default: return pass_round_the_ring(self, in, out, on);
  }
}

// Only ranks 0 and 1 have much to say to each other, and nobody has anything for rank 2's part.
static int64_t count_between(kind what, int32_t from, int32_t to, int64_t each) {
  if (what == UNEVEN_ALL_TO_ALL) return from == 0 && to == 1 ? each : 5 * ((from + 2 * to) % 4);
  return what < UNEVEN_GATHER || what == RING
             ? each
             : each * (2 - (what == UNEVEN_GATHER ? from : to)) / 2;
}

// Rows of five, in a layout whose parts are no slices of it.
static twin new_side(const member *self, int64_t count, int which) {
  return new_twin_of_numbers(self->device, HETRA_F32, rows_of(which, count / 5, 5));
}

static void expect_exercise(const member *self, kind what, int64_t each, int which) {
  if (self->rank == 0) trying("collective %d with parts of %" PRId64, what, each);
  exercise e = {what};
  int64_t sent = 0, received = 0;
  for (int32_t peer = 0; peer < RANKS; peer++) {
    sent += e.sent[peer] = count_between(what, self->rank, peer, each);
    received += e.received[peer] = count_between(what, peer, self->rank, each);
  }
  bool cuts_input = what == SCATTER || what == REDUCE_SCATTER || what == UNEVEN_SCATTER ||
                    what == UNEVEN_ALL_TO_ALL;
  bool cuts_output = what == ALL_GATHER || what == GATHER || what == ALL_TO_ALL ||
                     what == UNEVEN_GATHER || what == UNEVEN_ALL_TO_ALL;
  seed_twins(self->rank);
  e.input = new_side(self, cuts_input ? sent : e.sent[0], which);
  e.output = new_side(self, cuts_output ? received : e.received[0], which ? which + 1 : 0);
  for (side where = DEVICE; where <= HOST; where++) {
    must(perform(self, &e, where));
    must(hetra_stream_synchronize(self->streams[where]));
  }
  expect_same(&e.output);
}

static void every_collective(member *self) {
  for (kind what = 0; what < KINDS; what++) {
    expect_exercise(self, what, 70, (int)what + 1);
    expect_exercise(self, what, 0, 0);
  }
}

static void each_gives_the_cpus_bits(hetra_device device) {
  on_every_rank(new_ranks(device, RANKS), every_collective);
}

// The call after the uneven one finds out whether the ranks are still in step.
static void large_collectives(member *self) {
  expect_exercise(self, UNEVEN_ALL_TO_ALL, 2 * LARGE, 0);
  expect_exercise(self, ALL_GATHER, 70, 0);
  expect_exercise(self, UNEVEN_SCATTER, 2 * LARGE, 0);
}

static void ranks_may_take_different_numbers_of_rounds(hetra_device device) {
  on_every_rank(new_ranks(device, RANKS), large_collectives);
}

// ---- Failures

static hetra_status queue_sum(const member *self, const twin *data) {
  hetra_fusion fusion = {sizeof fusion, &data->device, &data->device,
                         .algorithm = HETRA_ALGORITHM_TWO_SHOT};
  return hetra_all_reduce_fused(self->workspaces[DEVICE], &fusion, self->streams[DEVICE]);
}

// The failure may be known already when the call is made. Either way the stream must come free.
static void expect_failure(const member *self, hetra_status made, hetra_status expected,
                           const char *words) {
  hetra_stream *stream = self->streams[DEVICE];
  must_fail(made == HETRA_OK ? hetra_stream_synchronize(stream) : made, expected, words);
  must_fail(hetra_group_status(self->group), expected, words);
  optional(hetra_stream_reset(stream));
  const atomic_bool *ran = queue_flag(stream);
  must(hetra_stream_synchronize(stream));
  expect(*ran, "the stream runs nothing after a failed call");
}

static twin begin(member *self, int64_t length) {
  twin data = new_twin_of_numbers(self->device, HETRA_F32, line_of(length));
  regroup(self);
  use_workspace(self, NULL, 1);
  plain_barrier(self);
  return data;
}

static void disagree(member *self) {
  twin data = begin(self, self->rank == 1 ? 64 : 80);
  expect_failure(self, queue_sum(self, &data), HETRA_ERROR_MISMATCH, "f32[1, 64]");

  twin output = begin(self, 80);
  int64_t counts[RANKS] = {10, 30, 40}, others[RANKS] = {10, 31, 39};
  hetra_view part;
  must(hetra_view_slice(&data.device, 0, 0, counts[self->rank], 1, &part));
  expect_failure(self,
                 hetra_all_gather_uneven(self->group, &part, &output.device,
                                         self->rank ? counts : others, self->streams[DEVICE]),
                 HETRA_ERROR_MISMATCH, "30 elements to rank 0, which expects 31");
}

static void a_mismatch_fails_every_rank(hetra_device device) {
  on_every_rank(new_ranks(device, RANKS), disagree);
}

static void desert(member *self) {
  for (int aborts = 0; aborts < 2; aborts++) {
    twin data = begin(self, 64);
    hetra_status made = self->rank == 1 ? HETRA_OK : queue_sum(self, &data);
    plain_barrier(self);
    if (self->rank != 1) {
      expect_failure(self, made, aborts ? HETRA_ERROR_ABORTED : HETRA_ERROR_PEER_LEFT, "rank 1");
    } else if (aborts) {
      hetra_group_abort(self->group, NULL);
    } else {
      hetra_group_close(self->group);
    }
    plain_barrier(self);
  }
}

static void a_rank_that_aborts_or_leaves_frees_the_others_streams(hetra_device device) {
  on_every_rank(new_ranks(device, RANKS), desert);
}

static void stay_away(member *self) {
  twin data = new_twin_of_numbers(self->device, HETRA_F32, line_of(64));
  must(queue_sum(self, &data));  // so that the kernels have been built
  must(hetra_stream_synchronize(self->streams[DEVICE]));
  regroup_with_short_timeout(self);
  if (self->rank == 0) expect_failure(self, queue_sum(self, &data), HETRA_ERROR_TIMEOUT, "rank 1");
  plain_barrier(self);
}

static void a_rank_that_never_calls_is_a_timeout(hetra_device device) {
  on_every_rank(new_ranks(device, 2), stay_away);
}

static void lose_a_rank(member *self) {
  twin data = begin(self, 64);
  must(queue_sum(self, &data));
  must(hetra_stream_synchronize(self->streams[DEVICE]));
  if (self->rank == 1) queue_gate(self->streams[DEVICE]);
  for (int i = 0; i < 3; i++) must(queue_sum(self, &data));
  plain_barrier(self);
  if (self->rank == 1) die(self);
  expect_failure(self, HETRA_OK, HETRA_ERROR_PEER_DIED, "rank 1");
}

static void a_dead_rank_frees_the_others_streams(hetra_device device) {
  in_processes(device, RANKS, "collectives.a_dead_rank_frees_the_others_streams", lose_a_rank);
}

const check collective_checks[] = {
    CHECK(each_gives_the_cpus_bits),
    CHECK(ranks_may_take_different_numbers_of_rounds),
    CHECK(a_mismatch_fails_every_rank),
    CHECK(a_rank_that_aborts_or_leaves_frees_the_others_streams),
    CHECK(a_rank_that_never_calls_is_a_timeout),
    CHECK(a_dead_rank_frees_the_others_streams),
    {0},
};
