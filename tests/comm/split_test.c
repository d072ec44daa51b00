// Splitting a group by color and key.
#include "comm/group/group.h"
#include "support/ranks.h"

// Fails unless the group's ranks are these ranks of the world, in this order.
static void assert_members(const member *self, hetra_group *group, const int32_t *expected,
                           int32_t size) {
  int32_t own = self->rank, all[8];
  assert_int_equal(hetra_group_size(group), size);
  hetra_view input = hetra_view_1d(&own, HETRA_I32, 1),
             output = hetra_view_1d(all, HETRA_I32, size);
  assert_ok(hetra_all_gather(group, &input, &output, NULL));
  assert_memory_equal(all, expected, (size_t)size * sizeof *all);
}

static void split_unevenly(member *self) {
  const int32_t colors[] = {7, HETRA_NO_COLOR, 7, INT32_MAX, 7, 7};
  const int32_t keys[] = {INT32_MAX, 0, 3, 0, INT32_MIN, 3};
  hetra_group *group = self->group;
  if (self->rank == 0) assert_invalid(hetra_group_split(group, -2, 0, NULL, &group), "color is -2");
  assert_ok(hetra_group_split(self->group, colors[self->rank], keys[self->rank], NULL, &group));
  plain_barrier(self);
  leave_group(self);
  if (self->rank == 1) {
    assert_null(group);
  } else if (self->rank == 3) {
    assert_members(self, group, (int32_t[]){3}, 1);
  } else {
    assert_members(self, group, (int32_t[]){4, 2, 5, 0}, 4);
  }
  hetra_group_release(group);
}

TEST(ranks_of_a_color_form_a_group_in_the_order_of_their_keys_that_outlives_its_parent) {
  run_threads(6, split_unevenly);
  run_processes(6, split_unevenly);
}

static void split_twice(member *self) {
  int32_t rank = self->rank, half = rank / 4 * 4;
  hetra_group *halves, *twin, *pairs, *across;
  assert_ok(hetra_group_split(self->group, rank / 4, 0, NULL, &halves));
  assert_ok(hetra_group_split(self->group, rank / 4, -rank, NULL, &twin));
  assert_ok(hetra_group_split(halves, rank % 2, -rank, NULL, &pairs));
  assert_ok(hetra_group_split(self->group, rank % 4, 0, NULL, &across));
  for (int round = 0; round < 20; round++) {
    assert_members(self, halves, (int32_t[]){half, half + 1, half + 2, half + 3}, 4);
    assert_members(self, twin, (int32_t[]){half + 3, half + 2, half + 1, half}, 4);
    // Each pair makes its own number of calls.
    for (int i = 0; i <= rank % 2 + half; i++) {
      assert_members(self, pairs, (int32_t[]){half + rank % 2 + 2, half + rank % 2}, 2);
    }
    assert_members(self, across, (int32_t[]){rank % 4, rank % 4 + 4}, 2);
  }
  plain_barrier(self);
  if (rank == 0) hetra_group_abort(halves, NULL);
  assert_int_equal(hetra_barrier(halves, NULL), half ? HETRA_OK : HETRA_ERROR_ABORTED);
  hetra_group *others[] = {twin, pairs, across, self->group};
  FOR_EACH (group, others) assert_ok(hetra_barrier(*group, NULL));
  hetra_group *made[] = {halves, twin, pairs, across};
  FOR_EACH (group, made) hetra_group_release(*group);
}

TEST(nested_and_crossing_splits_share_neither_data_nor_failures) { run_processes(8, split_twice); }

TEST(splits_may_lie_within_hosts_or_across_them) {
  run_ranks((job){split_unevenly, .hosts = "aabbcc", .delivery = STUBBORN});
  run_ranks((job){split_twice, .hosts = "aaaabbcb", .delivery = ERRATIC});
}

static bool is_set(void *flag) { return *(bool *)flag; }

static void inherit_options(member *self) {
  assert_ok(hetra_group_set_timeout(self->group, 77));
  hetra_group_options own = {sizeof own, .timeout_seconds = 88};
  hetra_group *children[3];
  assert_ok(hetra_group_split(self->group, 0, 0, NULL, &children[0]));
  assert_ok(hetra_group_create_subgroup(children[0], 2, (int32_t[]){1, 0}, NULL, &children[1]));
  assert_ok(hetra_group_split(self->group, 0, 0, &own, &children[2]));
  assert_ok(hetra_group_set_timeout(self->group, 99));
  for (int i = 0; i < 3; i++) {
    assert_true(hetra_group_timeout(children[i]) == (i < 2 ? 77 : 88));
    assert_int_equal(children[i]->channel.options.spin, HETRA_SECOND / 1024);
    assert_int_equal(children[i]->channel.options.numa_node, 0);
  }
  plain_barrier(self);
  if (self->rank == 0) {
    *(bool *)self->job.options.interrupt_context = true;
    FOR_EACH (child, children)
      assert_int_equal(hetra_barrier(*child, NULL), HETRA_ERROR_INTERRUPTED);
  }
  plain_barrier(self);
  FOR_EACH (child, children) hetra_group_release(*child);
}

TEST(a_split_and_a_subgroup_inherit_each_option_that_they_are_not_given) {
  run_ranks((job){inherit_options, 2,
                  .options = {.spin_seconds = 1.0 / 1024,
                              .interrupt = is_set,
                              .interrupt_context = &(bool){false},
                              .bind_numa_node = true}});
}
