#include "support/allocations.h"
#include "support/mock_backend.h"
#include "support/ranks.h"
#include "support/streams.h"

#define MIB (INT64_C(1) << 20)

static hetra_status create(member *self, int64_t tokens, int64_t hidden, hetra_dtype dtype,
                           hetra_workspace **workspace) {
  hetra_workspace_options options = {sizeof options, tokens, hidden, dtype};
  return hetra_workspace_create(self->group, &options, workspace);
}

static hetra_workspace_info info_of(const hetra_workspace *workspace) {
  hetra_workspace_info info = {.struct_size = sizeof info};
  assert_ok(hetra_workspace_get_info(workspace, &info));
  return info;
}

static void small_workspace(member *self) {
  hetra_workspace *workspace = NULL;
  assert_ok(create(self, 8, 64, HETRA_BF16, &workspace));
  hetra_workspace_info info = info_of(workspace);
  assert_string_equal(info.backend, "shm");
  assert_true(info.rank == self->rank && info.world_size == 2 && info.capacity_bytes == 1024);
  assert_true(hetra_workspace_is_sufficient(workspace, 2, 8, 64, HETRA_F16));
  assert_true(hetra_workspace_is_sufficient(workspace, 2, 2, 128, HETRA_F32));
  assert_true(hetra_workspace_is_sufficient(workspace, 2, 0, 4096, HETRA_F32));
  assert_false(hetra_workspace_is_sufficient(workspace, 2, 1, 513, HETRA_BF16));
  assert_false(hetra_workspace_is_sufficient(workspace, 3, 1, 1, HETRA_BF16));
  assert_false(hetra_workspace_is_sufficient(workspace, 2, -1, -1, HETRA_BF16));
  assert_false(hetra_workspace_is_sufficient(workspace, 2, INT64_C(1) << 62, 4, HETRA_F32));
  assert_false(hetra_workspace_is_sufficient(NULL, 2, 1, 1, HETRA_BF16));
  assert_ok(sum_and_check(workspace, 100000, 0));
  hetra_workspace_release(workspace);
}

TEST(a_workspace_says_what_it_was_made_for_and_runs_larger_calls_too) {
  run_threads(2, small_workspace);
}

static void sweep_past_capacity(member *self) {
  hetra_workspace *plain = self->workspace;
  assert_ok(create(self, 4, 24, HETRA_BF16, &self->workspace));
  FOR_EACH (dtype, arithmetic_dtypes) {
    for (int64_t tokens = 0; tokens <= 12; tokens += SLOWED ? 3 : 1) {
      assert_int_equal(
          hetra_workspace_is_sufficient(self->workspace, self->size, tokens, 24, *dtype),
          tokens <= (*dtype == HETRA_F32 ? 2 : 4));
      for (hetra_algorithm algorithm = 0; algorithm <= HETRA_ALGORITHM_TWO_SHOT; algorithm++) {
        check_pattern(self, HETRA_PATTERN_RESIDUAL_RMS_NORM,
                      (recipe){*dtype, tokens, 24, .algorithm = algorithm, .sharded = !algorithm});
      }
    }
  }
  hetra_workspace_release(plain);
}

TEST(calls_up_to_three_times_a_small_workspace_are_right_whether_or_not_it_is_sufficient) {
  const int32_t sizes[] = {1, 2, 3, 4, 8};
  FOR_EACH (size, sizes) run_threads(*size, sweep_past_capacity);
}

static void huge_workspaces(member *self) {
  hetra_workspace *workspace = NULL;
  const int64_t overflowing[][2] = {{INT64_MAX, INT64_MAX},
                                    {INT64_C(1) << 61, 1},
                                    {INT64_C(1) << 32, INT64_C(1) << 32},
                                    {3, INT64_MAX / 3}};
  FOR_EACH (shape, overflowing) {
    assert_fails(create(self, (*shape)[0], (*shape)[1], HETRA_F32, &workspace),
                 HETRA_ERROR_OVERFLOW, "max_tokens", FORMATTED("%" PRId64, (*shape)[0]));
  }
  assert_invalid(create(self, -1, 8, HETRA_F32, &workspace), "negative");
  assert_invalid(create(self, 8, 8, (hetra_dtype)0, &workspace), "dtype");
  assert_null(workspace);
  const int64_t exact[][3] = {{131072, 4096, INT64_C(1) << 31}, {INT64_MAX / 4, 1, INT64_MAX - 3}};
  FOR_EACH (shape, exact) {
    assert_ok(create(self, (*shape)[0], (*shape)[1], HETRA_F32, &workspace));
    assert_int_equal(info_of(workspace).capacity_bytes, (*shape)[2]);
    assert_true(hetra_workspace_is_sufficient(workspace, 2, (*shape)[0], (*shape)[1], HETRA_F32));
    assert_false(
        hetra_workspace_is_sufficient(workspace, 2, (*shape)[0] + 1, (*shape)[1], HETRA_F32));
    assert_ok(sum_and_check(workspace, 10, 0));
    hetra_workspace_release(workspace);
  }
}

TEST(a_huge_workspace_has_an_exact_size_or_an_overflow_error) { run_threads(2, huge_workspaces); }

static void different_workspaces(member *self) {
  hetra_workspace *workspace = NULL;
  assert_fails(create(self, 16 << self->rank, 64, HETRA_F16, &workspace), HETRA_ERROR_MISMATCH,
               "workspace", "f16[16, 64]", "f16[32, 64]");
  assert_null(workspace);
}

TEST(ranks_that_ask_for_different_workspaces_are_shown_both) {
  run_threads(2, different_workspaces);
}

static void close_workspace(member *self) {
  hetra_group_release(self->group);
  self->group = NULL;
  assert_ok(sum_and_check(self->workspace, 10, 0));
  if (self->rank == 0) {
    assert_fails(sum_and_check(self->workspace, 10, 0), HETRA_ERROR_PEER_LEFT, "rank 1");
  } else {
    hetra_workspace_release(hetra_workspace_retain(self->workspace));
    hetra_workspace_close(self->workspace);
    hetra_workspace_close(self->workspace);
    assert_fails(sum_and_check(self->workspace, 10, 0), HETRA_ERROR_INVALID_STATE, "closed");
    assert_false(hetra_workspace_is_sufficient(self->workspace, 2, 0, 1, HETRA_F32));
  }
  plain_barrier(self);
}

TEST(a_workspace_holds_its_group_until_it_is_closed) { run_threads(2, close_workspace); }

static void other_devices(member *self) {
  hetra_view view = hetra_view_1d(self, HETRA_F32, 100);
  view.device = mock_register(mock_table("mock"), 0);
  assert_ok(sum_and_check(self->workspace, 10, 0));
  assert_invalid(all_reduce(self->workspace, view, NULL), "mock:0", "cpu:0");
}

TEST(a_workspace_keeps_to_the_device_of_its_first_call) { run_threads(1, other_devices); }

static hetra_view touched(int64_t rows, int64_t columns) {
  size_t bytes = (size_t)(rows * columns) * sizeof(float);
  return hetra_view_2d(memset(allocate(bytes, 1), 0x3c, bytes), HETRA_F32, rows, columns);
}

static void call_everything(member *self, hetra_workspace *workspace, const hetra_view *rows,
                            const hetra_view *residual, const hetra_view *gamma) {
  hetra_norm norm = {sizeof norm, residual, gamma, residual, rows, .eps = 1};
  FOR_EACH (algorithm, forced_algorithms) {
    hetra_fusion fusion = {sizeof fusion, rows, NULL, &norm, *algorithm};
    assert_ok(hetra_all_reduce_fused(workspace, &fusion, NULL));
    hetra_view shard;
    int64_t first, count;
    assert_ok(hetra_workspace_owned_rows(workspace, rows->shape[0], &first, &count));
    assert_ok(hetra_view_slice(residual, 0, first, first + count, 1, &shard));
    fusion.norm = &(hetra_norm){sizeof norm, &shard, gamma, &shard, rows, .eps = 1};
    fusion.sharded_residual = true;
    assert_ok(hetra_all_reduce_fused(workspace, &fusion, NULL));
    fusion.norm = NULL;
    fusion.output = rows;
    assert_ok(hetra_all_reduce_fused(workspace, &fusion, NULL));
  }
  hetra_view share = *rows;
  share.shape[1] /= self->size;
  assert_ok(hetra_all_gather(self->group, &share, residual, NULL));
  assert_ok(hetra_broadcast(self->group, rows, 1, NULL));
  assert_ok(hetra_barrier(self->group, NULL));
  assert_ok(hetra_stream_synchronize(NULL));
}

static void measure_staging(member *self) {
  hetra_view rows = touched(768, 4096), residual = touched(768, 4096), gamma = touched(1, 4096);
  int64_t peak_before = status_bytes("VmHWM:");
  join_group(self);
  hetra_workspace *workspace = NULL;
  assert_ok(create(self, 131072, 4096, HETRA_F32, &workspace));
  int64_t mapped = mapped_memfd_bytes();
  call_everything(self, workspace, &rows, &residual, &gamma);
  // A process maps its peer's memory as well as its own.
  assert_int_equal(mapped_memfd_bytes(), mapped);
  assert_in_range(mapped / 2, 1, 8 * MIB);
  assert_in_range(info_of(workspace).staging_bytes, mapped / 2 - 65536, mapped / 2);
  if (!SANITIZED) assert_in_range(status_bytes("VmHWM:") - peak_before, 0, 8 * MIB);
  hetra_workspace_release(workspace);
  leave_group(self);
  assert_int_equal(mapped_memfd_bytes(), 0);
  free(rows.data);
  free(residual.data);
  free(gamma.data);
}

TEST(a_rank_stages_in_at_most_8_mib_whatever_the_message) {
  run_ranks((job){measure_staging, 2, .processes = true, .ungrouped = true});
}

static void count_allocations(member *self) {
  hetra_tensor *tensor = NULL;
  assert_ok(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 2, (int64_t[]){12, 4096}, &tensor));
  hetra_view rows = *hetra_tensor_view(tensor), residual = touched(12, 4096);
  hetra_view gamma = touched(1, 4096);
  memcpy(rows.data, residual.data, 12 * 4096 * sizeof(float));
  int64_t warm = 0;
  // Warmed by small calls, so that nothing can have grown to fit the large ones.
  for (int round = 0; round < 60; round++) {
    if (round == 30) warm = allocation_count();
    rows.shape[0] = residual.shape[0] = round < 30 ? 1 : 1 + round % 12;
    call_everything(self, self->workspace, &rows, &residual, &gamma);
  }
  assert_true(warm > 0);
  assert_int_equal(allocation_count(), warm);
  plain_barrier(
      self);  // a wait that sees a peer leave makes a message, and a thread's first allocates
  hetra_tensor_release(tensor);
  free(residual.data);
  free(gamma.data);
}

TEST(a_warm_collective_allocates_nothing) { run_processes(2, count_allocations); }

static void count_allocations_on_a_stream(member *self) {
  hetra_stream *stream = new_stream();
  hetra_stream_guard guard = {0};
  assert_ok(hetra_stream_guard_enter(&guard, stream));
  // A stream is warm once it has held as much work as it ever will.
  gate held = 0;
  block_until_open(stream, &held);
  for (int i = 0; i < 1000; i++) assert_ok(hetra_barrier(self->group, NULL));
  open_gate(&held);
  count_allocations(self);
  hetra_stream_guard_leave(&guard);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

TEST(a_warm_collective_on_a_stream_allocates_nothing) {
  run_processes(2, count_allocations_on_a_stream);
}
