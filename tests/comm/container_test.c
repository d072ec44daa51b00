// Crashes, restarts, and the limits that containers impose.
#include <errno.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/ranks.h"

static void enter_namespaces(int kinds) {
  if (!try_namespaces(kinds)) skip_because("namespaces cannot be made here: %s", strerror(errno));
}

static void cover_with_tmpfs(const char *folder, const char *options) {
  if (try_private_tmpfs(folder, options)) return;
  skip_because("a private %s cannot be mounted here: %s", folder, strerror(errno));
}

static void reduce_a_lot(member *self) { assert_ok(sum_and_check(self->workspace, 300000, 0)); }

TEST(a_full_dev_shm_does_not_matter) {
  cover_with_tmpfs("/dev/shm", "size=4k");
  assert_true(write_file("/dev/shm/ballast", "all of the one page"));
  assert_false(write_file("/dev/shm/ballast2", "more"));
  run_processes(2, reduce_a_lot);
}

TEST(an_absent_dev_shm_does_not_matter) {
  cover_with_tmpfs("/dev", NULL);
  assert_int_not_equal(access("/dev/shm", F_OK), 0);
  run_processes(2, reduce_a_lot);
}

TEST(an_absent_sys_does_not_matter) {
  cover_with_tmpfs("/sys", NULL);
  run_processes(2, reduce_a_lot);
}

typedef struct crash {
  int32_t victim;
  bool mid_call;
  atomic_int ready;
} crash;

// Nothing can tell a rank that died before it connected from one that is late.
static bool give_up_soon(void *deadline) { return wall_seconds() > *(double *)deadline; }

static void run_until_the_crash(member *self) {
  crash *plan = self->context;
  double deadline = wall_seconds() + (plan->mid_call ? 60 : 0.1);
  self->job.options.interrupt = give_up_soon;
  self->job.options.interrupt_context = &deadline;
  plan->ready += !plan->mid_call;
  hetra_status status = hetra_group_create_with_id(&self->id, self->rank, self->size,
                                                   &self->job.options, &self->group);
  if (status == HETRA_OK) status = hetra_workspace_create(self->group, NULL, &self->workspace);
  plan->ready += plan->mid_call;
  for (int round = 0; status == HETRA_OK; round++) {
    status = sum_and_check(self->workspace, 50000, round);
  }
  bool someone_gave_up = status == HETRA_ERROR_INTERRUPTED || status == HETRA_ERROR_PEER_LEFT;
  if (plan->mid_call || !someone_gave_up) {
    assert_fails(status, HETRA_ERROR_PEER_DIED, FORMATTED("rank %d died", plan->victim));
  }
}

static void crash_a_job(const char *name, int round, generator *random) {
  crash *plan = shared_zeroed(sizeof *plan);
  *plan = (crash){.victim = round % 3, .mid_call = round % 2};
  member *ranks = start_ranks((job){run_until_the_crash, 3, .processes = true, .ungrouped = true,
                                    .context = plan, .id_name = name});
  await_count(&plan->ready, plan->mid_call ? 3 : 1);
  sleep_for(1e-5 * (double)random_between(random, 0, 300));
  kill_rank(&ranks[plan->victim]);
  finish_ranks(ranks);
}

static int count_lines(const char *path) {
  FILE *file = fopen(path, "re");
  assert_that(file, "cannot read %s", path);
  int lines = 0;
  for (int letter; (letter = fgetc(file)) != EOF;) lines += letter == '\n';
  fclose(file);
  return lines;
}

static void crash_and_restart(int rounds) {
  generator random = seeded(0);
  const char *name = FORMATTED("restarted by %d", getpid());
  for (int round = 0; round < rounds; round++) {
    crash_a_job(name, round, &random);
    run_ranks((job){reduce_a_lot, 3, .processes = true, .id_name = name});
  }
}

TEST(a_job_killed_during_set_up_or_a_call_restarts_under_its_name) { crash_and_restart(20); }

TEST(a_killed_job_leaves_no_file_socket_or_segment_behind) {
  cover_with_tmpfs("/dev/shm", NULL);
  assert_int_equal(mount("tmpfs", "/tmp", "tmpfs", 0, NULL), 0);
  enter_namespaces(CLONE_NEWNET | CLONE_NEWIPC);
  int sockets = count_lines("/proc/self/net/unix"), segments = count_lines("/proc/sysvipc/shm");
  crash_and_restart(4);
  assert_int_equal(count_entries("/dev/shm") + count_entries("/tmp"), 0);
  assert_int_equal(count_lines("/proc/self/net/unix"), sockets);
  assert_int_equal(count_lines("/proc/sysvipc/shm"), segments);
}

TEST(an_id_from_another_network_namespace_says_that_no_memory_is_shared) {
  hetra_group_id id;
  hetra_group *group = NULL;
  assert_ok(hetra_group_id_create(&id));
  enter_namespaces(CLONE_NEWNET);
  assert_fails(hetra_group_create_with_id(&id, 1, 2, NULL, &group), HETRA_ERROR_NO_TRANSPORT,
               "share no memory");
}

static const char *warnings_of_binding_twice(int32_t node) {
  job plan = {reduce_a_lot, 2, .options = {.bind_numa_node = true, .numa_node = node}};
  capture_standard_error();
  run_ranks(plan);
  run_ranks(plan);
  return captured_standard_error();
}

static void assert_one_line(const char *text) {
  assert_that(*text && strchr(text, '\n') == text + strlen(text) - 1, "not one line: %s", text);
}

TEST(a_refused_memory_policy_leaves_memory_unbound_and_says_so_once) {
  refuse_system_call(SYS_mbind, EPERM);
  refuse_system_call(SYS_set_mempolicy, EPERM);
  const char *warnings = warnings_of_binding_twice(0);
  assert_contains(warnings, "NUMA node 0", "unbound", strerror(EPERM));
  assert_one_line(warnings);
}

TEST(a_numa_node_that_does_not_exist_leaves_memory_unbound_and_says_so_once) {
  const char *warnings = warnings_of_binding_twice(INT32_MAX);
  assert_contains(warnings, "2147483647", "unbound");
  assert_one_line(warnings);
}

TEST(a_refused_affinity_query_does_not_matter) {
  refuse_system_call(SYS_sched_getaffinity, EPERM);
  run_processes(2, reduce_a_lot);
}

static void lack_shared_memory(member *self) {
  int32_t unlucky = *(int32_t *)self->context;
  if (self->rank == unlucky) refuse_system_call(SYS_memfd_create, EPERM);
  plain_barrier(self);
  assert_fails(hetra_group_create_with_id(&self->id, self->rank, self->size, NULL, &self->group),
               HETRA_ERROR_SYSTEM, FORMATTED("rank %d", unlucky), "shared memory", strerror(EPERM));
}

TEST(one_ranks_failure_to_get_shared_memory_is_told_to_all) {
  await_latecomers();
  refuse_system_call(SYS_mbind, EPERM);  // skips here if the ranks could not install a filter
  for (int32_t unlucky = 0; unlucky < 2; unlucky++) {
    run_ranks(
        (job){lack_shared_memory, 3, .processes = true, .ungrouped = true, .context = &unlucky});
  }
}

// Limits rank 1.
static hetra_status join_with_spare_descriptors(member *self, int spare) {
  int lowest_free = dup(STDERR_FILENO);
  close(lowest_free);
  struct rlimit usual;
  assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
  struct rlimit tight = {(rlim_t)(lowest_free + spare), usual.rlim_max};
  assert_int_equal(setrlimit(RLIMIT_NOFILE, self->rank == 1 ? &tight : &usual), 0);
  hetra_status status =
      hetra_group_create_with_id(&self->id, self->rank, self->size, NULL, &self->group);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
  return status;
}

// Three are needed to reach rank 0 at all.
static void run_short_of_descriptors(member *self) {
  int descriptors = count_entries("/proc/self/fd"), spare = 3;
  for (hetra_status status; (status = join_with_spare_descriptors(self, spare)); spare++) {
    assert_fails(status, HETRA_ERROR_SYSTEM, "rank 1", "open files");
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
    plain_barrier(self);
  }
  assert_true(spare > 3);
  assert_group_works(self->group);
}

TEST(one_ranks_lack_of_descriptors_is_told_to_all) {
  await_latecomers();
  run_ranks((job){run_short_of_descriptors, 2, .processes = true, .ungrouped = true});
}
