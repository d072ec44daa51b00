// What the library reads under /proc and /sys, which sandboxes and lxcfs make up. No file is
// opened.
#include <errno.h>

#include "base/os/cgroup.h"
#include "base/os/numa.h"
#include "fuzz/target.h"

static const char *served;  // "name=contents;name=contents", by the last part of the path

FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode) {
  if (!served) return __real_fopen(path, mode);
  const char *slash = strrchr(path, '/'), *key = FORMATTED(";%s=", slash ? slash + 1 : path);
  const char *contents = strstr(served, key);
  errno = ENOENT;
  if (!contents) return NULL;
  contents += strlen(key);
  return fmemopen((char *)contents, strcspn(contents, ";"), "r");
}

// These cannot fail. The outcome reports what was read, so that a case can say what is right.
static hetra_status run(char *text) {
  hetra_numa_node nodes[4];
  char name[32];
  served = text;
  int64_t cpus = hetra_cgroup_cpus("/proc/self"), limit = hetra_cgroup_memory_limit("/proc/self");
  int64_t left = hetra_cgroup_memory_left("/proc/self"), free_bytes = hetra_free_memory();
  int32_t node_count = hetra_numa_nodes(nodes, COUNT_OF(nodes));
  hetra_processor_name(name, sizeof name);
  served = NULL;
  assert_true(cpus >= 0 && free_bytes >= 0 && free_bytes <= left && left <= limit);
  assert_true(node_count >= 0 && node_count <= (int32_t)COUNT_OF(nodes));
  return hetra_fail(HETRA_ERROR_ABORTED,
                    "cpus %" PRId64 ", limit %" PRId64 ", left %" PRId64
                    ", nodes %d, name %s, free %" PRId64,
                    cpus, limit, left, node_count, name, free_bytes);
}

const fuzz_target system_files_target = {"system_files", run};
