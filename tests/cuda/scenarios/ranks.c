// Collectives between the processes of a launcher: on one card, or on a card each.
//
// Each rank prints the way that its workspace took.
#include <stdio.h>

#include "scenarios.h"

enum { ROWS = 5, HIDDEN = 1000, COUNT = ROWS * HIDDEN };

typedef struct rank {
  hetra_group *group;
  hetra_workspace *workspace;
  int32_t index, size;
  hetra_device device;
  hetra_stream *stream;
  hetra_tensor *input, *residual, *gamma, *normed;
} rank;

static hetra_tensor *new_rows(const rank *self, int64_t rows) {
  hetra_tensor *tensor;
  must(hetra_tensor_create(self->device, HETRA_F32, 2, (int64_t[]){rows, HIDDEN}, &tensor));
  return tensor;
}

static rank join(hetra_device device, bool card_each, const char *backend) {
  rank self = {.device = device};
  must(hetra_group_create(NULL, &self.group));
  self.index = hetra_group_rank(self.group);
  self.size = hetra_group_size(self.group);
  expect(self.size > 1, "this scenario needs a launcher, such as hetra run -n 2");
  if (card_each && hetra_device_count(device.type) < self.size) skip("there are too few cards");
  if (card_each) self.device.index = self.index;
  self.stream = new_stream(self.device);
  hetra_workspace_options options = {sizeof options, ROWS,         HIDDEN,
                                     HETRA_F32,      &self.device, backend};
  optional(hetra_workspace_create(self.group, &options, &self.workspace));
  hetra_workspace_info info = {.struct_size = sizeof info};
  must(hetra_workspace_get_info(self.workspace, &info));
  if (self.index == 0)
    printf("over %s%s%s\n", info.backend, *info.fallback ? ": " : "", info.fallback);
  self.input = new_rows(&self, ROWS);
  self.residual = new_rows(&self, ROWS);
  self.normed = new_rows(&self, ROWS);
  self.gamma = new_rows(&self, 1);
  must(hetra_fill(2, hetra_tensor_view(self.gamma), self.stream));
  return self;
}

static void leave(rank *self) {
  hetra_tensor *tensors[] = {self->input, self->residual, self->gamma, self->normed};
  for (size_t i = 0; i < COUNT_OF(tensors); i++) hetra_tensor_release(tensors[i]);
  hetra_workspace_release(self->workspace);
  hetra_group_release(self->group);
  hetra_stream_release(self->stream);
  if (is_simulated()) expect_no_leak(self->device, 0);
}

// Small integers, whose sums are exact.
static float share_of(int32_t index, int round, int i) {
  return (float)((i + round) % 13 * (index + 1));
}

static void prepare_round(const rank *self, int round) {
  float *share = allocate(COUNT * sizeof *share);
  for (int i = 0; i < COUNT; i++) share[i] = share_of(self->index, round, i);
  hetra_view host = hetra_view_2d(share, HETRA_F32, ROWS, HIDDEN);
  must(hetra_copy(&host, hetra_tensor_view(self->input), self->stream));
  must(hetra_fill(round, hetra_tensor_view(self->residual), self->stream));
}

static hetra_status reduce(const rank *self, hetra_algorithm algorithm) {
  const hetra_view *residual = hetra_tensor_view(self->residual);
  hetra_norm norm = {sizeof norm, residual, hetra_tensor_view(self->gamma), residual,
                     hetra_tensor_view(self->normed)};
  hetra_fusion step = {sizeof step, hetra_tensor_view(self->input), .norm = &norm,
                       .algorithm = algorithm};
  return hetra_all_reduce_fused(self->workspace, &step, self->stream);
}

static void expect_round(const rank *self, int round) {
  const float *sums = fetch(hetra_tensor_view(self->residual), self->stream);
  const float *normed = fetch(hetra_tensor_view(self->normed), self->stream);
  trying("round %d", round);
  for (int i = 0; i < COUNT; i++) {
    float right = (float)round;
    for (int32_t index = 0; index < self->size; index++) right += share_of(index, round, i);
    expect(sums[i] == right, "sum %d is %g instead of %g", i, sums[i], right);
  }
  expect_doubled_norm(sums, normed, ROWS, HIDDEN);
}

static hetra_algorithm algorithm_of(int round) {
  return round % 2 ? HETRA_ALGORITHM_TWO_SHOT : HETRA_ALGORITHM_ONE_SHOT;
}

static void expect_rounds(const rank *self) {
  for (int round = 0; round < 4; round++) {
    prepare_round(self, round);
    if (round % self->size == self->index) queue_pause(self->stream);
    must(reduce(self, algorithm_of(round)));
    expect_round(self, round);
  }
}

static void expect_sums(rank self) {
  expect_rounds(&self);
  leave(&self);
}

// The last rank's process ends as a passing check's does, with no word to the others.
static bool survives(const rank *self) {
  must(hetra_stream_synchronize(self->stream));
  must(hetra_barrier(self->group, NULL));
  return self->index + 1 < self->size;
}

static void expect_death_reported(rank self) {
  expect_rounds(&self);
  if (!survives(&self)) return;
  hetra_status status = reduce(&self, HETRA_ALGORITHM_AUTO);
  if (status == HETRA_OK) status = hetra_stream_synchronize(self.stream);
  must_fail(status, HETRA_ERROR_PEER_DIED, "rank");
  must(hetra_stream_reset(self.stream));
  must(hetra_fill(1, hetra_tensor_view(self.input), self.stream));
  expect_all(hetra_tensor_view(self.input), 1, self.stream);
  leave(&self);
}

// ---- On one card

static void sums_are_right(hetra_device device) { expect_sums(join(device, false, NULL)); }

static void a_death_fails_the_others(hetra_device device) {
  expect_death_reported(join(device, false, NULL));
}

// As at the first launch of one of its kernels, which a driver loads once the device is idle.
static void the_engine_may_wait_for_the_device_between_calls(hetra_device device) {
  rank self = join(device, false, NULL);
  enter_context(self.device);
  for (int round = 0; round < 2; round++) {
    CUdeviceptr own;
    driver(cuMemAlloc(&own, 1));
    prepare_round(&self, round);
    queue_pause(self.stream);
    must(reduce(&self, algorithm_of(round)));
    driver(cuMemFree(own));
    expect_round(&self, round);
  }
  leave(&self);
}

// Closing a peer's memory waits for the device, and keeps the caller from opening the gate.
static void closing_a_workspace_waits_for_no_blocked_stream(hetra_device device) {
  rank self = join(device, false, NULL);
  gate *shut = queue_gate(new_stream(device));
  hetra_workspace_close(self.workspace);
  pause_briefly();
  must(hetra_fill(1, hetra_tensor_view(self.input), self.stream));
  expect_all(hetra_tensor_view(self.input), 1, self.stream);
  open_gate(shut);
  must(hetra_barrier(self.group, NULL));
}

// NCCL does not let ranks share a card.
static void a_capture_is_refused_and_later_calls_work(hetra_device device) {
  rank self = join(device, false, NULL);
  enter_context(self.device);
  begin_capture(self.stream);
  hetra_status status = reduce(&self, HETRA_ALGORITHM_AUTO);
  expect(status != HETRA_OK && strstr(hetra_error_message(), "NCCL"), "the call was captured");
  driver(cuGraphExecDestroy(end_capture(self.stream)));
  expect_sums(self);
}

const check rank_scenarios[] = {
    CHECK(sums_are_right),
    CHECK(a_death_fails_the_others),
    CHECK(the_engine_may_wait_for_the_device_between_calls),
    CHECK(closing_a_workspace_waits_for_no_blocked_stream),
    CHECK(a_capture_is_refused_and_later_calls_work),
    {0},
};

// ---- On a card each

static void sums_are_right_by_default(hetra_device device) {
  expect_sums(join(device, true, NULL));
}

static void sums_are_right_over_nccl(hetra_device device) {
  expect_sums(join(device, true, "nccl"));
}

static void a_death_fails_the_others_over_nccl(hetra_device device) {
  expect_death_reported(join(device, true, "nccl"));
}

static CUgraphExec capture_reduction(const rank *self, hetra_algorithm algorithm) {
  begin_capture(self->stream);
  optional(reduce(self, algorithm));
  return end_capture(self->stream);
}

static void replays_and_plain_calls_can_be_mixed(hetra_device device) {
  rank self = join(device, true, NULL);
  enter_context(self.device);
  CUgraphExec graphs[2];
  for (int i = 0; i < 2; i++) graphs[i] = capture_reduction(&self, algorithm_of(i));
  for (int round = 0; round < 6; round++) {
    prepare_round(&self, round);
    if (round % self.size == self.index) queue_pause(self.stream);
    if (round % 3 == 2) {
      must(reduce(&self, HETRA_ALGORITHM_AUTO));
    } else {
      replay(graphs[round % 2], self.stream);
    }
    expect_round(&self, round);
  }
  for (int i = 0; i < 2; i++) driver(cuGraphExecDestroy(graphs[i]));
  leave(&self);
}

static void ranks_that_capture_different_calls_are_told(hetra_device device) {
  rank self = join(device, true, "nccl");
  hetra_view rows;
  must(hetra_view_slice(hetra_tensor_view(self.input), 0, 0, 1 + self.index, 1, &rows));
  hetra_fusion step = {sizeof step, &rows, &rows};
  enter_context(self.device);
  begin_capture(self.stream);
  must_fail(hetra_all_reduce_fused(self.workspace, &step, self.stream), HETRA_ERROR_MISMATCH, "");
  end_capture(self.stream);
}

static void a_death_ends_a_replay_with_an_error(hetra_device device) {
  rank self = join(device, true, NULL);
  enter_context(self.device);
  CUgraphExec graph = capture_reduction(&self, HETRA_ALGORITHM_AUTO);
  if (!survives(&self)) return;
  CUdeviceptr own;
  driver(cuMemAlloc(&own, 1));
  replay(graph, self.stream);
  driver(cuMemFree(own));  // which waits for the kernel, and must not keep its abort out
  driver(cuStreamSynchronize(native_of(self.stream)));
  must_fail(hetra_group_status(self.group), HETRA_ERROR_PEER_DIED, "rank");
  driver(cuGraphExecDestroy(graph));
  leave(&self);
}

const check card_scenarios[] = {
    CHECK(sums_are_right_by_default),
    CHECK(sums_are_right_over_nccl),
    CHECK(a_death_fails_the_others_over_nccl),
    CHECK(replays_and_plain_calls_can_be_mixed),
    CHECK(ranks_that_capture_different_calls_are_told),
    CHECK(a_death_ends_a_replay_with_an_error),
    {0},
};
