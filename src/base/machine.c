#include "base/machine.h"

#include <sched.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/file.h"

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

int64_t hetra_total_memory(void) {
  return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}
