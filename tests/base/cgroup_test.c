// CPU quotas and memory limits, read from made-up /proc and cgroup trees.
#include "base/os/cgroup.h"

#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/system.h"
#include "support/test.h"

#define OTHER_MOUNTS "21 1 0:5 / /proc rw - proc proc rw\nmalformed\n"

static char root[] = "/tmp/hetra-cgroup-XXXXXX";

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status, (void)kind, (void)place;
  return remove(path);
}

static void remove_tree(void) { nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

// Makes the folders on the way. Mount points are relative, to the tree as the working folder.
static void put(const char *path, const char *text) {
  for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
    mkdir(FORMATTED("%.*s", (int)(slash - path), path), 0700);
  }
  assert_true(write_file(path, text));
}

static void make_tree(const char *cgroup, const char *mountinfo) {
  assert_non_null(mkdtemp(root));
  assert_int_equal(atexit(remove_tree), 0);
  assert_int_equal(chdir(root), 0);
  put("proc/cgroup", cgroup);
  put("proc/mountinfo", mountinfo);
}

TEST(version_2_gives_the_tightest_quota_on_the_way_up) {
  make_tree("0::/pods/mine\n", OTHER_MOUNTS "30 1 0:26 / v2 rw shared:4 - cgroup2 cgroup2 rw\n");
  put("v2/pods/mine/cpu.max", "max 100000\n");
  put("v2/pods/other/cpu.max", "100000 100000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), INT64_MAX);
  put("v2/pods/cpu.max", "450000 100000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), 4);
  put("v2/pods/mine/cpu.max", "800000 100000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), 4);
  put("v2/pods/mine/cpu.max", "50000 100000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), 0);
}

TEST(version_1_is_found_among_controllers_with_similar_names) {
  make_tree("5:cpuset:/wrong\n4:cpu,cpuacct:/job\n0::/\n", OTHER_MOUNTS
            "30 1 0:26 / unified rw - cgroup2 cgroup2 rw\n"
            "31 1 0:27 / set rw - cgroup cgroup rw,cpuset\n"
            "32 1 0:28 / v1 rw - cgroup cgroup rw,cpu,cpuacct\n");
  put("v1/job/cpu.cfs_period_us", "50000\n");
  put("v1/job/cpu.cfs_quota_us", "-1\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), INT64_MAX);
  put("v1/job/cpu.cfs_quota_us", "150000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), 3);
}

TEST(a_container_that_mounts_its_own_group_as_the_top_sees_its_quota) {
  make_tree("4:cpu:/docker/abc/inner\n", "32 1 0:28 /docker/abc v1 ro - cgroup cgroup rw,cpu\n");
  put("v1/cpu.cfs_period_us", "100000\n");
  put("v1/cpu.cfs_quota_us", "600000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), 6);
  put("v1/inner/cpu.cfs_period_us", "100000\n");
  put("v1/inner/cpu.cfs_quota_us", "200000\n");
  assert_int_equal(hetra_cgroup_cpus("proc"), 2);
}

TEST(missing_or_malformed_files_mean_no_quota) {
  make_tree("0::/\n", "30 1 0:26 / v2 rw - cgroup2 cgroup2 rw\n");
  assert_int_equal(hetra_cgroup_cpus("nowhere"), INT64_MAX);
  const char *limits[] = {"", "100000", "100000 0\n", "lots\n", "99999999999999999999 1\n"};
  FOR_EACH (limit, limits) {
    put("v2/cpu.max", *limit);
    assert_int_equal(hetra_cgroup_cpus("proc"), INT64_MAX);
  }
  put("v2/cpu.max", "100000 100000\n");
  const char *mounts[] = {"", " - ", " - cgroup2", "30 1 - cgroup2 cgroup2 rw\n"};
  FOR_EACH (mount, mounts) {
    put("proc/mountinfo", *mount);
    assert_int_equal(hetra_cgroup_cpus("proc"), INT64_MAX);
  }
}

TEST(version_2_memory_is_the_least_left_at_any_level_and_cached_files_are_free) {
  make_tree("0::/pods/mine\n", "30 1 0:26 / v2 rw - cgroup2 cgroup2 rw\n");
  put("v2/pods/mine/memory.max", "max\n");
  put("v2/pods/mine/memory.current", "700\n");
  assert_int_equal(hetra_cgroup_memory_limit("proc"), INT64_MAX);
  assert_int_equal(hetra_cgroup_memory_left("proc"), INT64_MAX);
  put("v2/pods/mine/memory.max", "1000\n");
  put("v2/pods/mine/memory.stat", "anon 500\nfile 200\ninactive_file 120\nactive_file 30\n");
  assert_int_equal(hetra_cgroup_memory_left("proc"), 450);
  put("v2/pods/memory.max", "5000\n");
  put("v2/pods/memory.current", "4900\n");
  assert_int_equal(hetra_cgroup_memory_limit("proc"), 1000);
  assert_int_equal(hetra_cgroup_memory_left("proc"), 100);
  put("v2/pods/memory.current", "5200\n");
  assert_int_equal(hetra_cgroup_memory_left("proc"), 0);
}

TEST(version_1_memory_counts_the_groups_below_and_a_huge_limit_is_none) {
  make_tree("4:memory:/job\n", "32 1 0:28 / v1 rw - cgroup cgroup rw,memory\n");
  put("v1/job/memory.limit_in_bytes", "9223372036854771712\n");
  put("v1/job/memory.usage_in_bytes", "700\n");
  assert_int_equal(hetra_cgroup_memory_limit("proc"), INT64_MAX);
  put("v1/job/memory.limit_in_bytes", "1000\n");
  put("v1/job/memory.stat", "inactive_file 1\ntotal_inactive_file 100\ntotal_active_file 50\n");
  assert_int_equal(hetra_cgroup_memory_limit("proc"), 1000);
  assert_int_equal(hetra_cgroup_memory_left("proc"), 450);
}
