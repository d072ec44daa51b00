// One rank is really out of descriptors, or has bad options, on one host and on several. The
// timeout is so long that a rank left waiting fails the test. AddressSanitizer finds any leak as
// each rank exits.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/ranks.h"

typedef struct trial {
  int32_t victim;
  int64_t step;
  atomic_bool failed, is_set_up;  // of the victim
} trial;

static hetra_status set_up(member *self) {
  HETRA_TRY(create_group(self));
  hetra_group *reversed = NULL;
  HETRA_TRY(hetra_workspace_create(self->group, NULL, &self->workspace));
  HETRA_TRY(hetra_group_create_subgroup(self->group, 3, (int32_t[]){2, 1, 0}, NULL, &reversed));
  trial *t = self->context;
  if (self->rank == t->victim) t->is_set_up = true;
  hetra_status status = hetra_barrier(reversed, NULL);
  hetra_group_release(reversed);
  return status;
}

static struct rlimit usual;
static int hoard[256], hoarded;

// Leaves at least one descriptor, or two for the rank that listens: with fewer it could tell no
// neighbour anything.
static void hoard_descriptors(member *self, int64_t step) {
  assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){COUNT_OF(hoard), usual.rlim_max}), 0);
  while ((hoard[hoarded] = open("/dev/null", O_RDONLY)) >= 0) hoarded++;
  for (int64_t i = 0; i <= step + (self->rank == 0); i++) close(hoard[--hoarded]);
}

static void return_descriptors(void) {
  while (hoarded) close(hoard[--hoarded]);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
}

static void attempt(member *self) {
  trial *t = self->context;
  trying("step %" PRId64 " of rank %d, as rank %d on %s", t->step, t->victim, self->rank,
         self->network ? self->job.hosts : "one host");
  // What a process sets up once is not part of a group.
  hetra_group *alone = NULL;
  assert_ok(hetra_group_create(NULL, &alone));
  assert_group_works(alone);
  hetra_group_release(alone);
  int wired = self->network ? HETRA_TRANSPORT_TAGS * (self->size - 1) : 0;
  int descriptors = count_entries("/proc/self/fd") - wired;

  plain_barrier(self);
  if (self->rank == t->victim) hoard_descriptors(self, t->step);
  hetra_status status = set_up(self);
  if (self->rank == t->victim) {
    t->failed = status != HETRA_OK;
    return_descriptors();
  }
  char message[2000];
  snprintf(message, sizeof message, "%s", hetra_error_message());
  // A rank that keeps its transport but does not poll it would hold up the others.
  if (self->network) leave_group(self);
  plain_barrier(self);
  leave_group(self);

  // A failure in the barrier or after it may come too late for some ranks to notice.
  assert_that(status == HETRA_OK ? t->is_set_up : t->failed, "it gave %s: %s",
              hetra_status_name(status), message);
  if (status != HETRA_OK && self->rank != t->victim) assert_contains(message, "rank ");
  if (status != HETRA_OK && self->rank == t->victim) assert_int_equal(status, HETRA_ERROR_SYSTEM);
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
  assert_int_equal(mapped_memfd_bytes(), 0);
}

static void fail_each_step(const char *hosts) {
  await_latecomers();
  trial *t = shared_zeroed(sizeof *t);
  for (int32_t victim = SLOWED && hosts; victim < 2; victim++) {
    *t = (trial){victim};
    do {
      t->is_set_up = false;
      run_ranks(
          (job){attempt, 3, .processes = true, .ungrouped = true, .context = t, .hosts = hosts});
      t->step++;
    } while (t->failed);
    assert_true(t->step > 3);
  }
}

TEST(descriptors_may_run_out_at_any_point_on_one_rank) { fail_each_step(NULL); }

TEST(descriptors_may_run_out_at_any_point_on_one_rank_of_several_hosts) { fail_each_step("aab"); }

// Going over the limit would end the process with SIGXFSZ.
TEST(a_limit_on_file_sizes_too_low_for_a_channel_is_an_error) {
  assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
  assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, usual.rlim_max}), 0);
  hetra_group *group = NULL;
  hetra_status status = hetra_group_create(NULL, &group);
  assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
  assert_fails(status, HETRA_ERROR_OUT_OF_MEMORY, "ulimit -f");
}

// ---- Refusals

static void refuse_options(member *self) {
  int32_t victim = *(int32_t *)self->context;
  if (self->rank == victim) self->job.options.spin_seconds = -5;
  plain_barrier(self);
  assert_invalid(create_group(self), FORMATTED("rank %d could not join", victim), "spin_seconds");
}

static void refuse_later(member *self) {
  int32_t victim = *(int32_t *)self->context, all[] = {0, 1, 2};
  const char *culprit = FORMATTED("rank %d", victim);
  hetra_group_options options = {sizeof options, "inner", self->rank == victim ? -5 : 0};
  hetra_group *inner = NULL;
  assert_invalid(hetra_group_create_subgroup(self->group, 3, all, &options, &inner), culprit,
                 "timeout_seconds is -5");
  plain_barrier(self);
  options.timeout_seconds = 0;
  assert_ok(hetra_group_create_subgroup(self->group, 3, all, &options, &inner));
  assert_group_works(inner);

  hetra_workspace *workspace = NULL;
  hetra_workspace_options shape = {sizeof shape, self->rank == victim ? -1 : 8, 8, HETRA_F32};
  hetra_status status = hetra_workspace_create(inner, &shape, &workspace);
  if (self->rank == victim) assert_invalid(status, "negative");
  if (self->rank != victim) assert_fails(status, HETRA_ERROR_MISMATCH, culprit, "refused");
  assert_null(workspace);
  plain_barrier(self);
  hetra_group_release(inner);
  assert_group_works(self->group);
}

TEST(options_that_one_rank_refuses_fail_every_rank) {
  await_latecomers();
  const char *layouts[] = {NULL, "aab"};
  for (int32_t victim = 0; victim < 3; victim++) {
    FOR_EACH (hosts, layouts) {
      run_ranks((job){refuse_options, 3, .ungrouped = true, .context = &victim, .hosts = *hosts});
      run_ranks((job){refuse_later, 3, .context = &victim, .hosts = *hosts});
    }
  }
}
