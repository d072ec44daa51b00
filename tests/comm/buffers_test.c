// Tensors that are allocated from a workspace, and that peers read where they lie.
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "comm/group/buffers.h"
#include "support/allocations.h"
#include "support/ranks.h"
#include "support/streams.h"

#define MIB (INT64_C(1) << 20)
#define COUNT 50000  // floats: more than a slot, and enough for any algorithm to be zero-copy

static hetra_status try_floats(hetra_workspace *workspace, int64_t count, hetra_tensor **tensor) {
  return hetra_workspace_allocate(workspace, HETRA_F32, 1, &count, tensor);
}

static hetra_tensor *new_floats(hetra_workspace *workspace, int64_t count) {
  hetra_tensor *tensor = NULL;
  assert_ok(try_floats(workspace, count, &tensor));
  return tensor;
}

static float *floats_of(const hetra_tensor *tensor) {
  return hetra_view_address(hetra_tensor_view(tensor));
}

static void set_all(float *values, int64_t count, float value) {
  for (int64_t i = 0; i < count; i++) values[i] = value;
}

static void assert_all(const float *values, int64_t count, float value) {
  for (int64_t i = 0; i < count; i++) {
    assert_that(values[i] == value, "value %" PRId64 " is %g instead of %g", i, (double)values[i],
                (double)value);
  }
}

static int64_t limit_of(const hetra_workspace *workspace) {
  hetra_workspace_info info = {.struct_size = sizeof info};
  assert_ok(hetra_workspace_get_info(workspace, &info));
  return info.buffer_bytes;
}

static hetra_status sum_into(const member *self, const hetra_tensor *input, float *sums,
                             hetra_algorithm algorithm) {
  hetra_view output = hetra_view_1d(sums, HETRA_F32, COUNT);
  hetra_fusion fusion = {sizeof fusion, hetra_tensor_view(input), &output, NULL, algorithm};
  return hetra_all_reduce_fused(self->workspace, &fusion, NULL);
}

static void zero_copy_in_every_way(member *self) {
  const hetra_pattern patterns[] = {HETRA_PATTERN_RESIDUAL_RMS_NORM, HETRA_PATTERN_ALL_REDUCE,
                                    HETRA_PATTERN_RESIDUAL_RMS_NORM_OUT_FP4};
  // All inputs are zero-copy or only the second is, in each form, apart from the outputs or under
  // them.
  for (uint64_t mix = 0; mix < 2 * 3 * 2; mix++) {
    recipe from = {HETRA_F32,
                   37,
                   1008,
                   .aliasing = mix & 1 ? IN_PLACE : SEPARATE,
                   .algorithm = (hetra_algorithm)(mix / 2 % 3),
                   .variant = mix,
                   .sharded = mix / 2 % 3 == 0,
                   .zero_copy = mix < 6 || self->rank == 1 ? self->workspace : NULL};
    check_pattern(self, patterns[from.sharded ? mix / 6 * 2 : mix / 3 % 3], from);
    if (SLOWED && mix % 4) continue;
    from.tokens = 1;
    from.hidden = mix % 4 == 1 ? 7 : 33001;
    from.layout = mix % 4 == 3 ? REVERSED : DENSE;
    check_pattern(self, patterns[0], from);
  }
}

TEST(any_ranks_may_pass_views_of_buffers_to_any_algorithm_even_in_place) {
  run_threads(3, zero_copy_in_every_way);
  if (SLOWED) return;
  run_processes(3, zero_copy_in_every_way);
  run_threads(2, zero_copy_in_every_way);
}

// Each lane is zero-copy, and gets a part of each rank's rows that may be empty.
static void zero_copy_with_a_team(member *self) {
  assert_ok(hetra_group_start_team(self->group, 3));
  for (uint64_t mix = 0; mix < 4; mix++) {
    check_pattern(self,
                  mix == 3 ? HETRA_PATTERN_MOE_FINALIZE_RESIDUAL_RMS_NORM
                           : HETRA_PATTERN_RESIDUAL_RMS_NORM_GROUP_FP8,
                  (recipe){HETRA_F32, 5, 8000, .aliasing = mix == 1 ? SEPARATE : IN_PLACE,
                           .algorithm = (hetra_algorithm)(mix % 3), .sharded = mix % 3 == 0,
                           .zero_copy = self->workspace});
  }
}

TEST(a_team_may_share_a_call_on_buffers) { run_threads(3, zero_copy_with_a_team); }

static void zero_copy_across_hosts(member *self) {
  for (hetra_algorithm algorithm = 0; algorithm <= HETRA_ALGORITHM_TWO_SHOT; algorithm++) {
    check_pattern(self, HETRA_PATTERN_RESIDUAL_RMS_NORM,
                  (recipe){HETRA_F32, 17, 1000, .algorithm = algorithm, .sharded = !algorithm,
                           .zero_copy = self->workspace});
  }
}

TEST(buffers_give_the_same_results_across_hosts) { run_across_hosts(zero_copy_across_hosts); }

static void read_in_place(member *self) {
  hetra_tensor *input = self->rank == 0 ? new_floats(self->workspace, COUNT) : NULL;
  if (!input)
    assert_ok(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){COUNT}, &input));
  set_all(floats_of(input), COUNT, 1);
  int64_t mapped = mapped_memfd_bytes(), allocations = allocation_count();
  assert_ok(sum_into(self, input, floats_of(input), HETRA_ALGORITHM_TWO_SHOT));
  assert_int_equal(allocation_count(), allocations);
  plain_barrier(
      self);  // a wait that sees a peer leave makes a message, and a thread's first allocates
  assert_all(floats_of(input), COUNT, (float)self->size);
  // Two ranks stage their inputs wherever those lie.
  assert_int_equal(mapped_memfd_bytes() > mapped, self->rank > 0 && self->size > 2);
  hetra_tensor_release(input);
}

TEST(only_a_rank_that_reads_a_buffer_maps_its_peers) {
  run_processes(2, read_in_place);
  run_processes(3, read_in_place);
}

static void produce_without_barriers(member *self) {
  hetra_tensor *input = new_floats(self->workspace, COUNT);
  float *sums = allocate(COUNT, sizeof *sums);
  for (int round = 0; round < (SLOWED ? 20 : 200); round++) {
    set_all(floats_of(input), COUNT, (float)round);
    assert_ok(sum_into(self, input, sums, forced_algorithms[round % 2]));
    set_all(floats_of(input), COUNT, -1);
    assert_all(sums, COUNT, (float)(round * self->size));
  }
  free(sums);
  hetra_tensor_release(input);
}

TEST(a_producer_may_write_its_next_input_as_soon_as_a_call_completes) {
  run_threads(2, produce_without_barriers);
  run_threads(3, produce_without_barriers);
}

static void fill_the_limit(member *self) {
  int64_t quarter = limit_of(self->workspace) / 4 / (int64_t)sizeof(float);
  hetra_tensor *parts[4], *refused = NULL;
  FOR_EACH (part, parts) {
    *part = new_floats(self->workspace, quarter);
    floats_of(*part)[0] = floats_of(*part)[quarter - 1] = 1;
  }
  const char *limit = FORMATTED("%" PRId64, limit_of(self->workspace));
  assert_fails(try_floats(self->workspace, 1, &refused), HETRA_ERROR_OUT_OF_MEMORY, "4 bytes",
               limit);
  hetra_tensor_release(new_floats(self->workspace, 0));
  int64_t gap = hetra_buffer_offset(self->group, floats_of(parts[1]));
  hetra_tensor_release(parts[2]);
  hetra_tensor_release(parts[1]);
  assert_fails(try_floats(self->workspace, 2 * quarter + 1, &refused), HETRA_ERROR_OUT_OF_MEMORY,
               "no room");
  parts[1] = new_floats(self->workspace, 1);
  parts[2] = new_floats(self->workspace, quarter);
  assert_int_equal(hetra_buffer_offset(self->group, floats_of(parts[1])), gap);
  assert_int_equal(hetra_buffer_offset(self->group, floats_of(parts[2])), gap + MIB / 16);
  FOR_EACH (part, parts) hetra_tensor_release(*part);
  assert_fails(try_floats(self->workspace, INT64_MAX / 4, &refused), HETRA_ERROR_OUT_OF_MEMORY,
               limit);
  assert_fails(try_floats(self->workspace, INT64_MAX, &refused), HETRA_ERROR_OVERFLOW, "tensor");
  assert_invalid(try_floats(self->workspace, -1, &refused), "negative");
  assert_null(refused);
}

TEST(each_rank_may_allocate_up_to_the_limit_and_reuse_the_gaps) { run_threads(2, fill_the_limit); }

// What is mapped is what mlockall would commit, and what counts against ulimit -v.
static void use_more_and_more_buffers(member *self) {
  int64_t before = mapped_memfd_bytes();
  hetra_tensor *inputs[20];
  for (int64_t i = 0; i < (int64_t)COUNT_OF(inputs); i++) {
    inputs[i] = new_floats(self->workspace, COUNT);
    set_all(floats_of(inputs[i]), COUNT, (float)i);
    assert_ok(sum_into(self, inputs[i], floats_of(inputs[i]), HETRA_ALGORITHM_TWO_SHOT));
    assert_true(mapped_memfd_bytes() - before <= 4 * self->size * (i + 1) * MIB / 4);
  }
  for (int64_t i = 0; i < (int64_t)COUNT_OF(inputs); i++) {
    assert_ok(sum_into(self, inputs[i], floats_of(inputs[i]), HETRA_ALGORITHM_TWO_SHOT));
    assert_all(floats_of(inputs[i]), COUNT, (float)(i * self->size * self->size));
    hetra_tensor_release(inputs[i]);
  }
}

TEST(buffers_take_address_space_in_proportion_to_their_size) {
  run_processes(3, use_more_and_more_buffers);
}

static void come_and_go(member *self) {
  int64_t before = status_bytes("RssShmem:");
  hetra_tensor *kept = new_floats(self->workspace, COUNT),
               *large = new_floats(self->workspace, 4 * MIB);
  assert_true(status_bytes("RssShmem:") < before + 2 * MIB);
  memset(floats_of(large), 1, 16 * MIB);
  assert_true(status_bytes("RssShmem:") > before + 14 * MIB);
  hetra_tensor_release(large);
  assert_true(status_bytes("RssShmem:") < before + 2 * MIB);

  set_all(floats_of(kept), COUNT, 3);
  hetra_workspace_close(self->workspace);
  assert_fails(try_floats(self->workspace, 1, &large), HETRA_ERROR_INVALID_STATE, "closed");
  leave_group(self);
  assert_all(floats_of(kept), COUNT, 3);
  join_group(self);
  assert_ok(sum_into(self, kept, floats_of(kept), HETRA_ALGORITHM_TWO_SHOT));
  assert_all(floats_of(kept), COUNT, 6);
  leave_group(self);
  hetra_tensor_release(kept);
  assert_int_equal(mapped_memfd_bytes(), 0);
}

TEST(a_buffer_has_memory_from_first_touch_to_release_and_outlives_its_group) {
  run_processes(2, come_and_go);
}

typedef struct heritage {
  hetra_workspace *workspace;
  hetra_tensor *buffer;
} heritage;

static void release_in_child(void *context) {
  heritage *from = context;
  hetra_tensor *refused = NULL;
  assert_fails(try_floats(from->workspace, 1, &refused), HETRA_ERROR_INVALID_STATE, "fork");
  hetra_tensor_release(from->buffer);
}

static void fork_with_a_buffer(member *self) {
  heritage ours = {self->workspace, new_floats(self->workspace, COUNT)};
  set_all(floats_of(ours.buffer), COUNT, 5);
  assert_process_succeeds(start_process(release_in_child, &ours));
  assert_all(floats_of(ours.buffer), COUNT, 5);
  hetra_tensor_release(ours.buffer);
}

TEST(a_forked_child_neither_takes_nor_wipes_its_parents_buffers) {
  run_processes(1, fork_with_a_buffer);
}

static void run_out_of_memory(member *self) {
  hetra_tensor *tensor = NULL, *first = new_floats(self->workspace, 1);
  float *place = floats_of(first);
  hetra_tensor_release(first);
  for (int64_t successes = 0; !tensor; successes++) {
    fail_allocation_after(successes);
    hetra_status status = try_floats(self->workspace, 1, &tensor);
    assert_int_equal(status, allocation_did_fail() ? HETRA_ERROR_OUT_OF_MEMORY : HETRA_OK);
  }
  assert_ptr_equal(floats_of(tensor), place);
  hetra_tensor_release(tensor);
}

TEST(a_failed_allocation_leaves_no_buffer_behind) { run_threads(1, run_out_of_memory); }

static void limit_file_sizes(member *self) {
  const struct rlimit limit = {64 * MIB, 64 * MIB};
  if (self->rank == 1) assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
  join_group(self);
  hetra_tensor *tensor = NULL;
  if (self->rank == 1) {
    assert_fails(try_floats(self->workspace, 1, &tensor), HETRA_ERROR_OUT_OF_MEMORY, "ulimit -f");
  }
  assert_ok(sum_and_check(self->workspace, 10, 0));
}

TEST(a_limit_on_file_sizes_takes_away_only_the_buffers) {
  run_ranks((job){limit_file_sizes, 2, .processes = true, .ungrouped = true});
}

static void fail_to_map(member *self) {
  hetra_tensor *input = new_floats(self->workspace, COUNT);
  float *sums = allocate(COUNT, sizeof *sums);
  if (self->rank == 1) refuse_system_call(SYS_mremap, ENOMEM);
  assert_fails(sum_into(self, input, sums, HETRA_ALGORITHM_TWO_SHOT), HETRA_ERROR_OUT_OF_MEMORY,
               "rank 1 cannot reach", "rank 0");
  plain_barrier(self);
  free(sums);
  hetra_tensor_release(input);
}

TEST(a_rank_that_cannot_map_a_zero_copy_input_fails_the_group) { run_processes(3, fail_to_map); }

// The reader stalls at its first write of a sum, until the input's owner has given up and moved on.
enum { STALLED = 1, MOVED_ON };
static atomic_int *progress;
static float *guarded_sums;
static bool is_owner;  // the one that gives up

static void stall(int signal) {
  (void)signal;
  atomic_store(progress, STALLED);
  await_count(progress, MOVED_ON);
  mprotect(guarded_sums, COUNT * sizeof(float), PROT_READ | PROT_WRITE);
}

static bool peer_has_stalled(void *context) {
  (void)context;
  return is_owner && atomic_load(progress) == STALLED;
}

static void reuse_an_input_too_soon(member *self) {
  hetra_tensor *input = new_floats(self->workspace, COUNT);
  guarded_sums = shared_zeroed(COUNT * sizeof(float));
  is_owner = self->rank == 0;
  if (self->rank == 1) {
    assert_int_equal(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = stall}, NULL), 0);
    assert_int_equal(mprotect(guarded_sums, COUNT * sizeof(float), PROT_NONE), 0);
  }
  assert_fails(sum_into(self, input, guarded_sums, HETRA_ALGORITHM_ONE_SHOT),
               HETRA_ERROR_INTERRUPTED, "rank 0");
  set_all(floats_of(input), COUNT, 7);
  if (is_owner) atomic_store(progress, MOVED_ON);
  plain_barrier(self);
  hetra_tensor_release(input);
}

TEST(a_call_fails_if_the_inputs_owner_gave_up_while_it_was_reading) {
  progress = shared_zeroed(sizeof *progress);
  run_ranks(
      (job){reuse_an_input_too_soon, 3, .processes = true, .options.interrupt = peer_has_stalled});
}

static hetra_tensor *filled(const member *self, bool from_workspace, double value) {
  hetra_tensor *tensor = from_workspace ? new_floats(self->workspace, COUNT) : NULL;
  if (!tensor)
    assert_ok(hetra_tensor_create(hetra_cpu(0), HETRA_F32, 1, (int64_t[]){COUNT}, &tensor));
  assert_ok(hetra_fill(value, hetra_tensor_view(tensor), NULL));
  assert_ok(hetra_stream_synchronize(NULL));
  return tensor;
}

static void drop_while_queued(member *self) {
  hetra_stream *allocating = new_stream(), *reducing = new_stream();
  hetra_stream_guard guard = {0};
  assert_ok(hetra_stream_guard_enter(&guard, allocating));
  for (int from_workspace = 0; from_workspace < 2; from_workspace++) {
    gate held = 0;
    hetra_tensor *first = filled(self, from_workspace, 1), *second = NULL;
    if (self->rank == 0) block_until_open(reducing, &held);
    assert_ok(all_reduce(self->workspace, *hetra_tensor_view(first), reducing));
    if (self->rank == 0) {
      hetra_tensor_release(first);
      first = NULL;
      second = filled(self, from_workspace, 9);
      open_gate(&held);
    }
    assert_ok(hetra_stream_synchronize(reducing));
    assert_all(floats_of(second ? second : first), COUNT, second ? 9 : 2);
    hetra_tensor_release(first);
    hetra_tensor_release(second);
  }
  hetra_stream_guard_leave(&guard);
  hetra_stream_release(allocating);
  hetra_stream_release(reducing);
}

TEST(a_tensor_dropped_under_a_queued_call_does_not_share_memory_with_the_next) {
  run_threads(2, drop_while_queued);
}
