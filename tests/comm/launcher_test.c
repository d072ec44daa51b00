// Groups that form from a launcher's variables.
#include <sys/socket.h>
#include <unistd.h>

#include "support/ranks.h"

typedef struct launcher {
  const char *rank, *size, *job;  // names of variables; `job` may be NULL
} launcher;

static const launcher launchers[] = {
    {"HETRA_RANK", "HETRA_WORLD_SIZE", "HETRA_JOB"},
    {"RANK", "WORLD_SIZE", "MASTER_PORT"},
    {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"},
    {"PMI_RANK", "PMI_SIZE", "PMI_JOBID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"},
};

typedef struct launch {
  launcher kind;
  int job;
} launch;

static void set_number(const char *name, int value) { setenv(name, FORMATTED("%d", value), 1); }

static void join_from_variables(member *self) {
  const launch *plan = self->context;
  set_number(plan->kind.rank, self->rank);
  set_number(plan->kind.size, self->size);
  if (plan->kind.job) set_number(plan->kind.job, plan->job);
  // Late, so that both jobs are bootstrapping at once.
  if (self->rank == self->size - 1) sleep_for(0.03);
  assert_ok(hetra_group_create(NULL, &self->group));
  assert_int_equal(hetra_group_rank(self->group), self->rank);
  assert_int_equal(hetra_group_size(self->group), self->size);
  assert_ok(hetra_workspace_create(self->group, NULL, &self->workspace));
  assert_ok(sum_and_check(self->workspace, 50, plan->job));
}

static member *start_job(launch *plan) {
  return start_ranks(
      (job){join_from_variables, 3, .processes = true, .ungrouped = true, .context = plan});
}

TEST(with_no_launcher_the_group_has_one_rank) {
  hetra_group *group = NULL;
  setenv("WORLD_SIZE", "", 1);
  setenv("SLURM_PROCID", "0", 1);  // as in a batch script, outside any step
  assert_ok(hetra_group_create(NULL, &group));
  assert_true(hetra_group_rank(group) == 0 && hetra_group_size(group) == 1);
  assert_group_works(group);
  hetra_group_release(group);
}

TEST(each_launchers_variables_form_a_group_and_keep_two_jobs_apart) {
  FOR_EACH (kind, launchers) {
    member *first = start_job(&(launch){*kind, 2 * getpid()});
    member *second = start_job(&(launch){*kind, 2 * getpid() + 1});
    finish_ranks(first);
    finish_ranks(second);
  }
}

static void join_as_a_grandchild(void *self) {
  join_from_variables(self);
  leave_group(self);
}

static void wrap_the_rank(member *self) {
  assert_process_succeeds(start_process(join_as_a_grandchild, self));
}

TEST(mpich_ranks_under_wrapper_scripts_find_each_other_through_their_launchers_socket) {
  int ends[2];
  assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
  set_number("PMI_FD", ends[1]);
  run_ranks((job){wrap_the_rank, 3, .processes = true, .ungrouped = true,
                  .context = &(launch){{"PMI_RANK", "PMI_SIZE"}}});
}

TEST(the_innermost_launcher_wins) {
  set_number("SLURM_PROCID", 5);
  set_number("SLURM_STEP_NUM_TASKS", 8);
  finish_ranks(start_job(&(launch){launchers[1], getpid()}));
}

static hetra_status create_from_launcher(void) {
  hetra_group *group = NULL;
  hetra_status status = hetra_group_create(NULL, &group);
  assert_int_equal(group != NULL, status == HETRA_OK);
  hetra_group_release(group);
  return status;
}

TEST(a_job_that_no_variable_names_is_refused_since_it_could_meet_another) {
  FOR_EACH (kind, launchers) {
    set_number(kind->rank, 0);
    set_number(kind->size, 2);
    assert_invalid(create_from_launcher(), "HETRA_JOB");
    set_number(kind->size, 1);
    assert_ok(create_from_launcher());
    unsetenv(kind->rank);
    unsetenv(kind->size);
  }
}

TEST(a_bad_rank_or_size_is_quoted_with_its_variable) {
  const char *sizes[] = {"0",   "-1",  "two",        "2x",
                         "2 2", "2.0", "4294967298", "99999999999999999999"};
  const char *ranks[] = {"2", "-1", "0x1"};
  FOR_EACH (kind, launchers) {
    setenv(kind->size, "2", 1);
    assert_invalid(create_from_launcher(), kind->rank);
    FOR_EACH (rank, ranks) {
      setenv(kind->rank, *rank, 1);
      assert_invalid(create_from_launcher(), kind->rank, *rank);
    }
    setenv(kind->rank, "0", 1);
    FOR_EACH (size, sizes) {
      setenv(kind->size, *size, 1);
      assert_invalid(create_from_launcher(), kind->size, *size);
    }
    setenv("HETRA_JOB", "large", 1);
    setenv(kind->size, "65", 1);
    assert_invalid(create_from_launcher(), "65", "64");
    unsetenv(kind->rank);
    unsetenv(kind->size);
  }
}

TEST(a_job_on_several_hosts_is_told_that_its_ranks_share_no_memory) {
  const launcher spread[] = {
      {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"}};
  FOR_EACH (kind, spread) {
    set_number(kind->rank, 3);
    set_number(kind->size, 4);
    set_number(kind->job, 2);
    assert_fails(create_from_launcher(), HETRA_ERROR_NO_TRANSPORT, kind->job, "share no memory");
    unsetenv(kind->size);
    unsetenv(kind->rank);
  }
}

TEST(sizes_that_came_together_and_differ_are_both_quoted) {
  FOR_EACH (first, launchers) {
    for (const launcher *second = first + 1; second < launchers + COUNT_OF(launchers); second++) {
      if (strcmp(first->size, second->size) == 0) continue;
      set_number(first->rank, 0);
      set_number(second->rank, 1);
      set_number(second->size, 4);
      // A job of several ranks may be inside a step of Slurm's.
      for (int size = 1; size <= (strstr(second->size, "SLURM") ? 1 : 2); size++) {
        set_number(first->size, size);
        assert_invalid(create_from_launcher(),
                       FORMATTED("%s is %d but %s is 4", first->size, size, second->size));
      }
      const char *names[] = {first->rank, first->size, second->rank, second->size};
      FOR_EACH (name, names) unsetenv(*name);
    }
  }
}

TEST(a_rank_of_a_job_whose_size_is_unknown_does_not_form_a_group_alone) {
  const char *ranks[] = {"HETRA_RANK", "PMI_RANK", "SLURM_PROCID", "PMIX_RANK", "PALS_RANKID"};
  FOR_EACH (rank, ranks) {
    set_number(*rank, 1);
    assert_invalid(create_from_launcher(), FORMATTED("%s is 1", *rank), "HETRA_WORLD_SIZE");
    set_number("RANK", 0);
    assert_invalid(create_from_launcher(), "RANK is");
    set_number("WORLD_SIZE", 1);
    assert_invalid(create_from_launcher(), FORMATTED("WORLD_SIZE is 1 but %s is 1", *rank));
    unsetenv(*rank);
    assert_ok(create_from_launcher());
    unsetenv("RANK");
    unsetenv("WORLD_SIZE");
  }
}

TEST(a_bad_timeout_is_quoted_and_a_good_one_is_used) {
  const char *bad[] = {"soon", "0", "-5", "5s", "1,5", "nan"}, *good[] = {"none", "inf", "1e300"};
  FOR_EACH (timeout, bad) {
    setenv("HETRA_TIMEOUT", *timeout, 1);
    assert_invalid(create_from_launcher(), "HETRA_TIMEOUT", *timeout);
  }
  FOR_EACH (timeout, good) {
    setenv("HETRA_TIMEOUT", *timeout, 1);
    finish_ranks(start_job(&(launch){launchers[0], getpid()}));
  }
  setenv("HETRA_TIMEOUT", "0.1", 1);
  set_number("RANK", 0);
  set_number("WORLD_SIZE", 2);
  set_number("HETRA_JOB", getpid());
  assert_fails(create_from_launcher(), HETRA_ERROR_TIMEOUT, "rank 1");
}
