// Groups that form from an id, an all-gather function or a parent, and those that cannot.
#include <unistd.h>

#include "comm/bootstrap/identity.h"
#include "comm/shm/channel.h"
#include "support/ranks.h"
#include "support/streams.h"

static void run_ungrouped(int32_t size, void (*body)(member *self)) {
  run_ranks((job){body, size, .ungrouped = true});
}

static hetra_status join_as(member *self, int32_t rank, int32_t size) {
  return hetra_group_create_with_id(&self->id, rank, size, &self->job.options, &self->group);
}

static void use_everything(member *self) {
  assert_int_equal(hetra_group_rank(self->group), self->rank);
  assert_int_equal(hetra_group_size(self->group), self->size);
  FOR_EACH (algorithm, forced_algorithms) {
    recipe from = {HETRA_BF16, 3, 70, .algorithm = *algorithm};
    check_pattern(self, HETRA_PATTERN_RESIDUAL_RMS_NORM, from);
  }
  assert_ok(sum_and_check(self->workspace, 40000, 0));
  int32_t all[HETRA_MAX_GROUP_SIZE];
  hetra_view mine = hetra_view_1d(&self->rank, HETRA_I32, 1);
  hetra_view gathered = hetra_view_1d(all, HETRA_I32, self->size);
  assert_ok(hetra_all_gather(self->group, &mine, &gathered, NULL));
  for (int32_t rank = 0; rank < self->size; rank++) assert_int_equal(all[rank], rank);
}

TEST(sixty_four_threads_form_a_group) { run_threads(HETRA_MAX_HOST_RANKS, use_everything); }

TEST(sixty_four_processes_form_a_group) { run_processes(HETRA_MAX_HOST_RANKS, use_everything); }

static void form_again_and_again(member *self) {
  generator delays = seeded((uint64_t)self->rank);
  for (int round = 0; round < 30; round++) {
    sleep_for(1e-4 * (double)random_between(&delays, 0, 10));
    assert_ok(join_as(self, (self->rank + round) % self->size, self->size));
    assert_group_works(self->group);
    leave_group(self);
  }
}

TEST(an_id_can_be_used_again_at_once_and_leaves_no_descriptor_or_mapping) {
  int descriptors = count_entries("/proc/self/fd");
  run_ungrouped(3, form_again_and_again);
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
  assert_int_equal(mapped_memfd_bytes(), 0);
}

TEST(a_name_always_gives_the_same_id_and_a_new_id_is_unique) {
  hetra_group_id first, second;
  assert_ok(hetra_group_id_from_name("job", &first));
  assert_ok(hetra_group_id_from_name("job", &second));
  assert_memory_equal(&first, &second, sizeof first);
  assert_ok(hetra_group_id_from_name("job2", &second));
  assert_memory_not_equal(&first, &second, sizeof first);
  assert_ok(hetra_group_id_create(&first));
  assert_ok(hetra_group_id_create(&second));
  assert_memory_not_equal(&first, &second, sizeof first);
}

static void bad_arguments(member *self) {
  assert_invalid(join_as(self, 2, 2), "rank is 2");
  assert_invalid(join_as(self, -1, 2), "rank is -1");
  assert_invalid(join_as(self, 0, 0), "size is 0");
  assert_invalid(join_as(self, 0, 65), "size is 65");
  const struct {
    hetra_group_options options;
    const char *field;
  } cases[] = {
      {{.struct_size = 0}, "struct_size"},
      {{sizeof(hetra_group_options), .timeout_seconds = -2}, "timeout_seconds"},
      {{sizeof(hetra_group_options), .timeout_seconds = __builtin_nan("")}, "timeout_seconds"},
      {{sizeof(hetra_group_options), .spin_seconds = -2}, "spin_seconds"},
      {{sizeof(hetra_group_options), .bind_numa_node = true, .numa_node = -1}, "numa_node"}};
  FOR_EACH (each, cases)
    assert_invalid(hetra_group_create(&each->options, &self->group), each->field);
  self->id.bytes[8]++;  // the version
  assert_fails(join_as(self, 0, 1), HETRA_ERROR_INCOMPATIBLE, "version");
  self->id = (hetra_group_id){{0}};
  assert_invalid(join_as(self, 0, 1), "group id");
  assert_null(self->group);
}

TEST(a_bad_rank_size_option_or_id_is_refused_by_name) { run_ungrouped(1, bad_arguments); }

static hetra_status gather_through_group(void *group, const void *mine, void *all, size_t bytes) {
  hetra_view input = hetra_view_1d((void *)mine, HETRA_U8, (int64_t)bytes);
  hetra_view output = hetra_view_2d(all, HETRA_U8, hetra_group_size(group), (int64_t)bytes);
  return hetra_all_gather(group, &input, &output, NULL);
}

static void form_by_all_gather(member *self) {
  hetra_group *group = NULL;
  assert_ok(hetra_group_create_with_all_gather(gather_through_group, self->group, self->rank,
                                               self->size, NULL, &group));
  assert_int_equal(hetra_group_rank(group), self->rank);
  leave_group(self);
  assert_group_works(group);
  hetra_group_release(group);
}

TEST(a_group_forms_from_the_callers_all_gather) { run_processes(3, form_by_all_gather); }

static hetra_status gather_badly(void *failure, const void *mine, void *all, size_t bytes) {
  memset(all, 0, 2 * bytes);
  memcpy(all, mine, bytes);
  return failure ? give_up(failure) : HETRA_OK;
}

TEST(an_all_gather_function_that_fails_or_misplaces_its_bytes_is_reported) {
  hetra_group *group = NULL;
  assert_fails(hetra_group_create_with_all_gather(gather_badly, "no route", 0, 2, NULL, &group),
               HETRA_ERROR_ABORTED, "no route");
  assert_invalid(hetra_group_create_with_all_gather(gather_badly, NULL, 1, 2, NULL, &group),
                 "all_gather", "rank 1");
  assert_null(group);
}

static void split_in_two(member *self) {
  const int32_t halves[][2] = {{2, 0}, {1, 3}};
  hetra_group *half = NULL;
  assert_ok(hetra_group_create_subgroup(self->group, 2, halves[self->rank % 2], NULL, &half));
  assert_int_equal(halves[self->rank % 2][hetra_group_rank(half)], self->rank);
  assert_group_works(half);
  plain_barrier(self);
  if (self->rank == 1) hetra_group_abort(half, NULL);
  assert_group_works(self->group);
  plain_barrier(self);
  hetra_group_abort(self->group, NULL);
  if (self->rank % 2 == 0) assert_group_works(half);
  hetra_group_release(half);
}

TEST(subgroups_take_their_order_from_the_list_and_fail_independently) {
  run_processes(4, split_in_two);
}

static void bad_members(member *self) {
  hetra_group *group = NULL, *parent = self->group;
  int32_t other = 1 - self->rank;
  assert_invalid(hetra_group_create_subgroup(parent, 2, (int32_t[]){0, 0}, NULL, &group),
                 "members[1]");
  assert_invalid(hetra_group_create_subgroup(parent, 2, (int32_t[]){2, 0}, NULL, &group),
                 "members[0]");
  assert_invalid(hetra_group_create_subgroup(parent, 1, &other, NULL, &group), "not among");
  assert_invalid(hetra_group_create_subgroup(parent, 0, &other, NULL, &group), "size is 0");
  assert_null(group);
}

TEST(a_bad_list_of_members_is_refused) { run_threads(2, bad_members); }

typedef const int32_t orders[3][3];  // each rank's list

static void order_differently(member *self) {
  orders *lists = self->context;
  hetra_group *group = NULL;
  assert_fails(
      hetra_group_create_subgroup(self->group, 3, (*lists)[self->rank], &self->job.options, &group),
      HETRA_ERROR_MISMATCH, "ranks 0 and 2", "different orders");
  assert_ok(hetra_group_create_subgroup(self->group, 3, (*lists)[2], NULL, &group));
  assert_int_equal((*lists)[2][hetra_group_rank(group)], self->rank);
  assert_group_works(group);
  hetra_group_release(group);
  plain_barrier(self);
}

TEST(members_that_list_a_subgroup_in_different_orders_are_told_and_can_try_again) {
  static orders cases[] = {{{0, 1, 2}, {0, 1, 2}, {1, 0, 2}},   // each has a rank of its own
                           {{0, 1, 2}, {0, 1, 2}, {2, 1, 0}},   // two come first
                           {{2, 1, 0}, {2, 1, 0}, {1, 0, 2}},   // none does
                           {{0, 1, 2}, {0, 1, 2}, {0, 2, 1}}};  // two come second
  await_latecomers();
  FOR_EACH (each, cases) {
    run_ranks((job){order_differently, 3, .options.timeout_seconds = 20, .context = (void *)each});
  }
}

typedef struct roll {
  int32_t size, members[3];
} roll;

static void list_different_members(member *self) {
  const roll *own = &((const roll *)self->context)[self->rank];
  hetra_group *group = NULL;
  if (own->size) {
    assert_fails(hetra_group_create_subgroup(self->group, own->size, own->members, NULL, &group),
                 HETRA_ERROR_MISMATCH, "ranks 0 and 1", "different members");
  }
  plain_barrier(self);
  assert_ok(hetra_group_create_subgroup(self->group, 3, (int32_t[]){0, 1, 2}, NULL, &group));
  assert_group_works(group);
  hetra_group_release(group);
}

TEST(members_that_wait_for_each_other_in_different_subgroups_are_told_and_can_try_again) {
  static roll cases[][3] = {{{2, {0, 1}}, {3, {0, 1, 2}}}, {{3, {2, 1, 0}}, {2, {1, 0}}}};
  FOR_EACH (each, cases) run_ranks((job){list_different_members, 3, .context = *each});
}

static bool count_polls(void *polls) {
  atomic_fetch_add((atomic_int *)polls, 1);
  return false;
}

static void pair_with_rank_zero(member *self, int32_t other) {
  atomic_int *polls = self->context;
  hetra_group_options options = {sizeof options, .interrupt = count_polls,
                                 .interrupt_context = &polls[self->rank]};
  hetra_group *group = NULL;
  assert_ok(hetra_group_create_subgroup(self->group, 2, (int32_t[]){0, other}, &options, &group));
  assert_group_works(group);
  hetra_group_release(group);
}

// Rank 2 calls several times while rank 0 is waiting for rank 1.
static void pair_in_turn(member *self) {
  atomic_int *polls = self->context;
  if (self->rank == 2) await_count(&polls[0], 1);
  if (self->rank == 1) await_count(&polls[2], 3);
  if (self->rank != 2) pair_with_rank_zero(self, 1);
  if (self->rank != 1) pair_with_rank_zero(self, 2);
}

static void *pair_with_rank_one(void *self) {
  pair_with_rank_zero(self, 1);
  return NULL;
}

static void pair_at_once(member *self) {
  if (self->rank > 0) {
    pair_in_turn(self);
    return;
  }
  pthread_t other = start_thread(pair_with_rank_one, self);
  await_count(self->context, 1);
  pair_with_rank_zero(self, 2);
  join_thread(other);
}

TEST(a_member_that_is_early_for_the_next_subgroup_waits_its_turn) {
  run_ranks((job){pair_in_turn, 3, .context = shared_zeroed(3 * sizeof(atomic_int))});
  run_ranks((job){pair_at_once, 3, .context = shared_zeroed(3 * sizeof(atomic_int))});
}

static void lose_a_member(member *self) {
  if (self->rank == 2) _exit(0);
  hetra_group *group = NULL;
  const int32_t members[] = {self->rank ? 2 : 0, self->rank ? 1 : 2};
  assert_fails(hetra_group_create_subgroup(self->group, 2, members, NULL, &group),
               HETRA_ERROR_PEER_DIED, "in the parent group, rank 2 died");
}

TEST(a_subgroup_does_not_wait_for_a_member_that_has_died) { run_processes(3, lose_a_member); }

static void miss_two_ranks(member *self) {
  // Rank 0 outwaits the other, whose report must still name those that are missing.
  self->job.options.timeout_seconds = self->rank ? 1 : 60;
  assert_fails(join_as(self, 2 * self->rank, 4), HETRA_ERROR_TIMEOUT, "ranks 1, 3 did not join");
}

TEST_ALONE(ranks_that_never_join_are_named) {
  await_latecomers();
  run_ungrouped(2, miss_two_ranks);
}

static void miss_rank_zero(member *self) {
  self->job.options.timeout_seconds = 0.1;
  assert_fails(join_as(self, 1, 2), HETRA_ERROR_TIMEOUT, "rank 0 did not");
}

TEST(a_rank_0_that_never_joins_is_named) { run_ungrouped(1, miss_rank_zero); }

static void disagree_on_the_size(member *self) {
  assert_fails(join_as(self, self->rank, 2 + self->rank), HETRA_ERROR_MISMATCH, "rank 1",
               "group of 3", "expects 2");
}

TEST(ranks_that_disagree_on_the_size_are_shown_both) { run_ungrouped(2, disagree_on_the_size); }

static void claim_one_rank_twice(member *self) {
  assert_fails(join_as(self, self->rank > 0, 3), HETRA_ERROR_MISMATCH, "both claim to be rank 1");
}

TEST(two_members_that_claim_one_rank_are_told) { run_ungrouped(3, claim_one_rank_twice); }

static bool always(void *unused) {
  (void)unused;
  return true;
}

static void be_interrupted(member *self) {
  self->job.options.interrupt = always;
  assert_fails(join_as(self, 0, 2), HETRA_ERROR_INTERRUPTED, "rank 0");
  assert_fails(join_as(self, 1, 2), HETRA_ERROR_INTERRUPTED, "rank 1");
}

TEST(the_interrupt_hook_ends_a_wait_for_members) { run_ungrouped(1, be_interrupted); }

typedef struct lobby {
  int32_t victim;
  atomic_int polls[3];
} lobby;

static void wait_for_a_fourth(member *self) {
  lobby *shared = self->context;
  if (self->rank > 0) await_count(&shared->polls[0], 1);
  self->job.options.interrupt = count_polls;
  self->job.options.interrupt_context = &shared->polls[self->rank];
  assert_fails(join_as(self, self->rank, 4), HETRA_ERROR_PEER_DIED,
               FORMATTED("rank %d died", shared->victim));
}

TEST(a_rank_that_dies_during_the_bootstrap_is_named) {
  for (int32_t victim = 0; victim < 2; victim++) {
    lobby *shared = shared_zeroed(sizeof *shared);
    shared->victim = victim;
    member *ranks = start_ranks(
        (job){wait_for_a_fourth, 3, .processes = true, .ungrouped = true, .context = shared});
    FOR_EACH (polls, shared->polls) await_count(polls, 1);
    await_count(&shared->polls[0], shared->polls[0] + 6);  // enough to have greeted both
    kill_rank(&ranks[victim]);
    finish_ranks(ranks);
  }
}

typedef struct last_moment {
  atomic_int listening, stalled, attached, formed;
} last_moment;

// Rank 2 holds the bootstrap up until rank 1 waits for GO. Rank 1 then sleeps through both
// that and its timeout.
static bool oversleep(void *context) {
  member *self = context;
  last_moment *stage = self->context;
  if (self->rank == 0) stage->listening = 1;
  if (self->rank == 2) {
    stage->stalled = 1;
    await_count(&stage->attached, 1);
  }
  if (self->rank == 1 &&
      mapped_memfd_bytes() > 2 * (int64_t)sizeof(hetra_segment)) {  // the others' too
    stage->attached = 1;
    await_count(&stage->formed, 1);
    sleep_for(self->job.options.timeout_seconds);
  }
  return false;
}

static void form_at_the_last_moment(member *self) {
  last_moment *stage = self->context;
  if (self->rank) await_count(self->rank == 2 ? &stage->listening : &stage->stalled, 1);
  self->job.options.timeout_seconds = self->rank == 1 ? 2 : 60;
  self->job.options.interrupt = oversleep;
  self->job.options.interrupt_context = self;
  assert_ok(join_as(self, self->rank, self->size));
  stage->formed = 1;
  plain_barrier(self);
}

TEST(a_rank_that_gives_up_just_as_the_group_forms_joins_it_after_all) {
  run_ranks((job){form_at_the_last_moment, 3, .processes = true, .ungrouped = true,
                  .context = shared_zeroed(sizeof(last_moment))});
}
