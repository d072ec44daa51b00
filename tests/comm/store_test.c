// Bootstrapping a group through a key-value store.
#include "support/store.h"

#include <unistd.h>

#include "support/ranks.h"

static hetra_store store;

static hetra_status form(member *self) {
  return hetra_group_create_with_store(&store, self->rank, self->size, &self->job.options,
                                       &self->group);
}

static void form_and_sum(member *self) {
  assert_ok(form(self));
  assert_group_works(self->group);
  leave_group(self);
}

static void run(int32_t size, void (*body)(member *)) {
  run_ranks((job){body, size, .ungrouped = true, .options.timeout_seconds = 60});
}

static void form_often(member *self) {
  for (int i = 0; i < 10; i++) form_and_sum(self);
}

TEST(groups_of_any_size_form_back_to_back_on_the_same_keys) {
  store = store_create();
  const int32_t sizes[] = {3, 1, 5, 2};
  FOR_EACH (size, sizes) run(*size, form_often);
}

TEST(values_that_are_not_hetras_are_ignored) {
  store = store_create();
  run(3, form_and_sum);
  const size_t sizes[] = {1, 8, 12, 100, 1064, 5144, 8192};
  FOR_EACH (size, sizes) {
    store_overwrite(&store, 0xff, *size);
    run(3, form_and_sum);
  }
}

// Ends the process where it stands, once it has had time to write to the store.
static bool die_soon(void *polls) {
  if (++*(int *)polls == 12) _exit(0);
  return false;
}

static void crash_during_bootstrap(member *self) {
  if (!(*(unsigned *)self->context >> self->rank & 1)) return;
  self->job.options.interrupt = die_soon;
  self->job.options.interrupt_context = &(int){0};
  fail_at(__FILE__, __LINE__, "the bootstrap returned %d", form(self));
}

TEST(a_group_is_created_after_any_of_its_ranks_died_creating_one_of_another_size) {
  store = store_create();
  for (unsigned present = 1; present < 7; present++) {
    run_ranks((job){crash_during_bootstrap, 3, true, true, .context = &present});
    run(2 + (int32_t)present % 3, form_and_sum);
  }
}

static void form_without_rank_2(member *self) {
  if (self->rank == 2) return;
  if (self->rank == *(int32_t *)self->context) self->job.options.timeout_seconds = 0.3;
  assert_fails(form(self), HETRA_ERROR_TIMEOUT, "rank 2 did not join");
}

TEST_ALONE(the_first_rank_to_time_out_tells_the_others_who_is_missing) {
  store = store_create();
  run(3, form_and_sum);
  for (int32_t impatient = 0; impatient < 2; impatient++) {
    run_ranks((job){form_without_rank_2, 3, .ungrouped = true, .context = &impatient});
  }
  hetra_group_options brief = {sizeof brief, .timeout_seconds = 0.01};
  assert_fails(hetra_group_create_with_store(&store, 1, 3, &brief, &(hetra_group *){0}),
               HETRA_ERROR_TIMEOUT, "rank 0 did not join");
}

static bool always(void *unused) { return !unused; }

TEST(the_interrupt_hook_and_the_stores_failure_end_the_wait) {
  store = store_create();
  hetra_group_options options = {sizeof options, .interrupt = always};
  hetra_group *group;
  for (int32_t rank = 0; rank < 2; rank++) {
    store_set_closed(&store, false);
    assert_fails(hetra_group_create_with_store(&store, rank, 2, &options, &group),
                 HETRA_ERROR_INTERRUPTED, FORMATTED("rank %d", rank));
    store_set_closed(&store, true);
    assert_fails(hetra_group_create_with_store(&store, rank, 2, NULL, &group), HETRA_ERROR_SYSTEM,
                 "the store is closed");
  }
  assert_invalid(hetra_group_create_with_store(&store, 2, 2, NULL, &group), "rank is 2");
  store.get = NULL;
  assert_invalid(hetra_group_create_with_store(&store, 0, 2, NULL, &group), "get is NULL");
}

// Rank 0 hosts the store, which goes as soon as its call returns.
static hetra_status form_in_rank_0s_store(member *self) {
  if (self->rank == 0) store_set_closed(&store, false);
  plain_barrier(self);
  hetra_status status = form(self);
  if (self->rank == 0) store_set_closed(&store, true);
  plain_barrier(self);
  return status;
}

static void disagree(member *self) {
  for (int32_t odd = 0; odd < self->size; odd++) {
    self->job.options.spin_seconds = self->rank == odd ? -2 : 0;
    assert_invalid(form_in_rank_0s_store(self), FORMATTED("rank %d could not", odd), "spin");
  }
  self->job.options.spin_seconds = 0;
  self->job.options.host = self->rank == 2 ? "far" : NULL;
  assert_fails(form_in_rank_0s_store(self), HETRA_ERROR_NO_TRANSPORT, "ranks 0 and 2");
  self->job.options.host = NULL;
  assert_ok(form_in_rank_0s_store(self));
}

static void expect_different_sizes(member *self) {
  assert_fails(
      hetra_group_create_with_store(&store, self->rank, 2 + self->rank, NULL, &self->group),
      HETRA_ERROR_MISMATCH, "rank 1 expects a group of 3");
}

TEST(all_ranks_learn_the_outcome_before_rank_0_returns) {
  await_latecomers();
  store = store_create();
  run(2, expect_different_sizes);
  run(3, disagree);
}

static void form_two_at_once(member *self) {
  self->job.options.name = self->rank < 2 ? "first" : "second";
  assert_ok(
      hetra_group_create_with_store(&store, self->rank % 2, 2, &self->job.options, &self->group));
  int32_t sum = self->rank;
  hetra_view view = hetra_view_1d(&sum, HETRA_I32, 1);
  assert_ok(hetra_all_reduce(self->group, &view, &view, HETRA_SUM, NULL));
  assert_int_equal(sum, self->rank < 2 ? 1 : 5);
}

TEST(names_keep_apart_groups_that_form_in_one_store_at_once) {
  store = store_create();
  run(4, form_two_at_once);
}

static mock_network *network;
static char sessions[3][64];

static hetra_status connect_network(void *context, const char *session,
                                    hetra_transport *transport) {
  assert_ptr_equal(context, store.context);
  snprintf(sessions[transport->rank], sizeof *sessions, "%s", session);
  *transport = mock_transport(network, transport->rank);
  return HETRA_OK;
}

static void form_on_two_hosts(member *self) {
  self->job.options.host = self->rank == 1 ? "b" : "a";
  form_and_sum(self);
}

TEST(only_ranks_that_span_hosts_connect_and_each_attempt_has_its_own_session) {
  store = store_create();
  store.connect = connect_network;
  run(3, form_and_sum);
  char earlier[64] = "";
  FOR_EACH (session, sessions) assert_string_equal(*session, "");
  for (int attempt = 0; attempt < 2; attempt++) {
    network = mock_network_create(3, PROMPT);
    run(3, form_on_two_hosts);
    FOR_EACH (session, sessions) assert_string_equal(*session, sessions[0]);
    assert_string_not_equal(sessions[0], earlier);
    memcpy(earlier, sessions[0], sizeof earlier);
  }
}
