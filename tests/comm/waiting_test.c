// Waiting costs little CPU, and ranks do not poll when they outnumber their CPUs.
#include <sched.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os/cgroup.h"
#include "comm/group/group.h"
#include "support/ranks.h"
#include "support/streams.h"

static bool polls(const member *self) { return hetra_channel_spin(&self->group->channel) > 0; }

static void need_two_cpus(void) {
  if (confine_to_cpus(2) < 2 || hetra_cgroup_cpus("/proc/self") < 2) {
    skip_because("this process has fewer than two CPUs");
  }
}

static void wait_for_a_late_peer(member *self) {
  hetra_stream *stream = self->rank == 1 ? new_stream() : NULL;
  double cpu_before = cpu_seconds();
  if (self->rank == 2) sleep_for(5);
  assert_ok(hetra_barrier(self->group, stream));
  assert_ok(hetra_stream_synchronize(stream));
  double used = cpu_seconds() - cpu_before;
  assert_that(used < 0.02 * 5, "waiting for 5 s used %g s of CPU", used);
  hetra_stream_release(stream);
}

TEST_ALONE(a_long_wait_for_a_late_peer_takes_under_two_percent_of_a_cpu) {
  run_ranks((job){wait_for_a_late_peer, 3, .processes = true, .options.spin_seconds = 1e-3});
}

// A sleeper looks up every 50 ms anyway, and would so hide a wake-up that never came. A stall can
// spoil any round, so it is enough that each rank is once the last in a run of prompt ones.
static void time_wake_ups(member *self) {
  for (int32_t round = 0, streak = 0; streak < 2 * self->size; round++) {
    assert_that(round < 400, "wake-ups were never prompt for long");
    double began = wall_seconds();
    if (self->rank == round % self->size) sleep_for(2e-3);
    assert_ok(hetra_barrier(self->group, NULL));
    int32_t prompt = wall_seconds() - began < 0.04;
    hetra_view verdict = hetra_view_1d(&prompt, HETRA_I32, 1);
    assert_ok(hetra_all_reduce(self->group, &verdict, &verdict, HETRA_MINIMUM, NULL));
    streak = prompt ? streak + 1 : 0;
  }
}

TEST(a_sleeping_rank_is_woken_as_soon_as_the_last_peer_arrives) {
  run_ranks((job){time_wake_ups, 3, .processes = true, .options.spin_seconds = HETRA_NO_SPIN});
}

static double cpu_for_calls(hetra_workspace *workspace) {
  double before = cpu_seconds();
  for (int round = 0; round < 100; round++) assert_ok(sum_and_check(workspace, 64, round));
  return cpu_seconds() - before;
}

static void compare_with_sleeping(member *self) {
  assert_false(polls(self));
  member sleeper = *self;
  sleeper.job.options.spin_seconds = HETRA_NO_SPIN;
  join_group(&sleeper);
  double ours = 0, sleeping = 0;
  for (int round = 0; round < 5; round++) {
    ours += cpu_for_calls(self->workspace);
    sleeping += cpu_for_calls(sleeper.workspace);
  }
  assert_that(ours < 3 * sleeping + 0.02, "%g s of CPU, against %g s asleep", ours, sleeping);
  leave_group(&sleeper);
}

TEST_ALONE(eight_ranks_on_two_cpus_or_one_cost_no_more_than_sleeping) {
  confine_to_cpus(2);
  run_processes(8, compare_with_sleeping);
  confine_to_cpus(1);
  run_processes(8, compare_with_sleeping);
  run_processes(2, compare_with_sleeping);
}

static char cgroup[256];

// Of version 1 or 2, below the top, where a container with a writable hierarchy has its own.
static bool create_cgroup_of_half_a_cpu(void) {
  const char *const kinds[][3] = {{"/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "50000"},
                                  {"/sys/fs/cgroup", "cpu.max", "50000 100000"}};
  FOR_EACH (kind, kinds) {
    if (access(FORMATTED("%s/cgroup.procs", (*kind)[0]), W_OK) != 0) continue;
    snprintf(cgroup, sizeof cgroup, "%s/hetra-test-%d", (*kind)[0], getpid());
    if (mkdir(cgroup, 0755) != 0) continue;
    if (write_file(FORMATTED("%s/%s", cgroup, (*kind)[1]), (*kind)[2])) return true;
    rmdir(cgroup);
  }
  return false;
}

static void compare_under_the_quota(member *self) {
  assert_true(write_file(FORMATTED("%s/cgroup.procs", cgroup), "0"));
  join_group(self);
  compare_with_sleeping(self);
}

TEST_ALONE(two_ranks_with_a_quota_of_half_a_cpu_cost_no_more_than_sleeping) {
  need_two_cpus();
  if (!create_cgroup_of_half_a_cpu()) skip_because("no cgroup with a CPU quota can be made here");
  // The ranks are reaped and the cgroup removed before any verdict, so that a failure leaves none.
  member *ranks =
      start_ranks((job){compare_under_the_quota, 2, .processes = true, .ungrouped = true});
  int statuses[2] = {-1, -1};
  for (int rank = 0; rank < 2; rank++) waitpid(ranks[rank].process, &statuses[rank], 0);
  assert_int_equal(rmdir(cgroup), 0);
  assert_true(statuses[0] == 0 && statuses[1] == 0);
}

static void bind_then_join(member *self) {
  cpu_set_t cpus;
  assert_int_equal(sched_getaffinity(0, sizeof cpus, &cpus), 0);
  for (size_t cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++) {
    if (CPU_ISSET(cpu, &cpus) && seen++ != (size_t)self->rank) CPU_CLR(cpu, &cpus);
  }
  assert_int_equal(sched_setaffinity(0, sizeof cpus, &cpus), 0);
  join_group(self);
  assert_true(polls(self));
  cpu_set_t after;
  assert_int_equal(sched_getaffinity(0, sizeof after, &after), 0);
  assert_true(CPU_EQUAL(&cpus, &after));
}

TEST(ranks_bound_to_a_cpu_each_poll_and_stay_bound) {
  need_two_cpus();
  run_ranks((job){bind_then_join, 2, .processes = true, .ungrouped = true});
}

static void share_with_a_busy_stream(member *self) {
  assert_true(polls(self));
  hetra_stream *stream = new_stream();
  gate held = 0;
  atomic_int started = 0;
  assert_ok(hetra_stream_launch(stream, increment, &started));
  block_until_open(stream, &held);
  await_count(&started, 1);
  while (polls(self)) sleep_for(1e-3);
  open_gate(&held);
  while (!polls(self)) sleep_for(1e-3);
  hetra_stream_release(stream);
}

TEST(a_busy_stream_counts_against_the_cpus_and_an_idle_one_does_not) {
  need_two_cpus();
  run_processes(2, share_with_a_busy_stream);
}

static void report_polling(member *self) {
  assert_int_equal(polls(self), self->job.options.spin_seconds > 0);
}

TEST(the_spin_option_overrides_the_count_of_cpus) {
  run_ranks((job){report_polling, 1, .options.spin_seconds = HETRA_NO_SPIN});
  confine_to_cpus(1);
  run_ranks((job){report_polling, 2, .options.spin_seconds = 1e-4});
}
