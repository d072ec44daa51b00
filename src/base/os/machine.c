#include "base/os/machine.h"

#include <sched.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/os/cgroup.h"
#include "base/os/file.h"

void hetra_cpu_share_get(hetra_cpu_share *share) {
  memset(share->mask, 0, sizeof share->mask);
  if (sched_getaffinity(0, sizeof share->mask, (cpu_set_t *)share->mask) != 0) {
    int64_t online = hetra_min(sysconf(_SC_NPROCESSORS_ONLN), HETRA_MAX_CPUS);
    for (int64_t cpu = 0; cpu < online; cpu++) share->mask[cpu / 64] |= UINT64_C(1) << (cpu % 64);
  }
  share->quota = hetra_cgroup_cpus("/proc/self");
}

void hetra_cpu_share_merge(hetra_cpu_share *share, const hetra_cpu_share *other) {
  for (size_t i = 0; i < HETRA_COUNT_OF(share->mask); i++) share->mask[i] |= other->mask[i];
  share->quota = hetra_min(share->quota, other->quota);
}

int32_t hetra_cpu_share_count(const hetra_cpu_share *share) {
  int64_t count = CPU_COUNT_S(sizeof share->mask, (const cpu_set_t *)share->mask);
  return (int32_t)hetra_max(1, hetra_min(count, share->quota));
}

int32_t hetra_usable_cpus(void) {
  static HETRA_THREAD_LOCAL int32_t count;
  if (HETRA_UNLIKELY(!count)) {
    hetra_cpu_share share;
    hetra_cpu_share_get(&share);
    count = hetra_cpu_share_count(&share);
  }
  return count;
}

void hetra_processor_name(char *name, size_t capacity) {
  char text[1024];
  hetra_file_read(text, sizeof text, "/proc/cpuinfo");
  const char *model = strstr(text, "model name");
  if (model && (model = strstr(model, ": "))) {
    snprintf(name, capacity, "%.*s", (int)strcspn(model + 2, "\n"), model + 2);
  } else {
    struct utsname system;
    snprintf(name, capacity, "%s processor", uname(&system) == 0 ? system.machine : "unknown");
  }
}

void hetra_processor_level(int32_t *major, int32_t *minor) {
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  __builtin_cpu_init();
  bool second = HAS("ssse3") && HAS("sse4.2") && HAS("popcnt");
  bool third = second && HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2");
  bool fourth = third && HAS("avx512f") && HAS("avx512bw") && HAS("avx512cd") && HAS("avx512dq") &&
                HAS("avx512vl");
#undef HAS
  *major = 1 + second + third + fourth;
  *minor = 0;
#else
  // The kernel reports features, not versions: here is one that each of 8.1 to 8.4 made mandatory.
  static const unsigned long marks[] = {HWCAP_ATOMICS, HWCAP_DCPOP, HWCAP_LRCPC, HWCAP_ILRCPC};
  size_t reached = 0;
  while (reached < HETRA_COUNT_OF(marks) && (getauxval(AT_HWCAP) & marks[reached])) reached++;
  *major = 8;
  *minor = (int32_t)reached;
#endif
}

int64_t hetra_total_memory(void) {
  int64_t installed = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return hetra_min(installed, hetra_cgroup_memory_limit("/proc/self"));
}

int64_t hetra_free_memory(void) {
  char text[512];
  hetra_file_read(text, sizeof text, "/proc/meminfo");
  int64_t available;
  if (!hetra_multiply(hetra_text_field(text, "MemAvailable:"), 1024, &available) || available < 0) {
    available = (int64_t)sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  }
  return hetra_min(available, hetra_cgroup_memory_left("/proc/self"));
}
