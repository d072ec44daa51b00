#include "base/os/cgroup.h"

#include <limits.h>
#include <stdio.h>

#include "base/os/config.h"
#include "base/os/file.h"

typedef struct location {
  const char *controller;  // "" for the unified hierarchy of version 2
  char group[PATH_MAX];    // within the hierarchy
  char folder[PATH_MAX];   // in the file system
  size_t mount_length;     // of the part of `folder` that is the mount point
} location;

static bool lists(char *list, const char *controller) {
  for (char *item; (item = strsep(&list, ","));) {
    if (strcmp(item, controller) == 0) return true;
  }
  return false;
}

// A line of /proc/self/cgroup is "id:controllers:group".
static bool find_group(char *line, void *context) {
  location *place = context;
  strsep(&line, ":");
  char *controllers = strsep(&line, ":");
  if (!line || !lists(controllers, place->controller)) return false;
  snprintf(place->group, sizeof place->group, "%s", line);
  return true;
}

// A line of mountinfo is "id parent device root mount-point ... - type source options".
static bool find_mount(char *line, void *context) {
  location *place = context;
  char *tail = strstr(line, " - ");
  if (!tail) return false;
  tail += 3;
  if (strcmp(strsep(&tail, " "), *place->controller ? "cgroup" : "cgroup2") != 0) return false;
  strsep(&tail, " ");
  if (*place->controller && !lists(tail, place->controller)) return false;

  for (int field = 0; field < 3; field++) strsep(&line, " ");
  const char *root = strsep(&line, " "), *mount = strsep(&line, " ");
  if (!root || !mount) return false;
  // A container mounts its own group as the top.
  size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
  const char *below = strncmp(place->group, root, hidden) == 0 ? place->group + hidden : "";
  place->mount_length = strlen(mount);
  return snprintf(place->folder, sizeof place->folder, "%s%s", mount, below) < PATH_MAX;
}

static bool locate(const char *proc, const char *controller, location *place) {
  char groups[PATH_MAX], mounts[PATH_MAX];
  snprintf(groups, sizeof groups, "%s/cgroup", proc);
  snprintf(mounts, sizeof mounts, "%s/mountinfo", proc);
  place->controller = controller;
  return hetra_file_find(groups, find_group, place) && hetra_file_find(mounts, find_mount, place);
}

// The least that `measure` gives from this process's group upwards.
static int64_t tightest(const char *proc, const char *controller,
                        int64_t (*measure)(const char *folder)) {
  location place;
  if (!locate(proc, controller, &place) && !locate(proc, "", &place)) return INT64_MAX;
  int64_t least = measure(place.folder);
  for (char *slash; (slash = strrchr(place.folder + place.mount_length, '/'));) {
    *slash = '\0';
    least = hetra_min(least, measure(place.folder));
  }
  return least;
}

// -1 if the file is missing or holds "max" or "-1".
static int64_t number_in(const char *folder, const char *name) {
  char text[64];
  return hetra_file_read(text, sizeof text, "%s/%s", folder, name) ? hetra_text_field(text, "")
                                                                   : -1;
}

static int64_t cpus_of(const char *folder) {
  int64_t quota = number_in(folder, "cpu.cfs_quota_us");
  int64_t period = number_in(folder, "cpu.cfs_period_us");
  char text[64];
  const char *rest = text;
  if (hetra_file_read(text, sizeof text, "%s/cpu.max", folder) &&
      hetra_scan_integer(&rest, &quota)) {
    period = hetra_text_field(rest, "");
  }
  return quota >= 0 && period > 0 ? quota / period : INT64_MAX;
}

int64_t hetra_cgroup_cpus(const char *proc) { return tightest(proc, "cpu", cpus_of); }

static int64_t memory_limit_of(const char *folder) {
  int64_t limit =
      hetra_max(number_in(folder, "memory.max"), number_in(folder, "memory.limit_in_bytes"));
  // Version 1 writes "no limit" as the largest number of whole pages.
  return limit >= 0 && limit < INT64_MAX / 2 ? limit : INT64_MAX;
}

static int64_t memory_left_in(const char *folder) {
  int64_t limit = memory_limit_of(folder);
  if (limit == INT64_MAX) return limit;
  int64_t used =
      hetra_max(number_in(folder, "memory.current"), number_in(folder, "memory.usage_in_bytes"));
  // In version 1 only the totals include the groups below; in version 2 everything does.
  static const char *const caches[][2] = {{"total_inactive_file ", "inactive_file "},
                                          {"total_active_file ", "active_file "}};
  char text[4096];
  hetra_file_read(text, sizeof text, "%s/memory.stat", folder);
  for (size_t i = 0; i < HETRA_COUNT_OF(caches) && used > 0; i++) {
    int64_t total = hetra_text_field(text, caches[i][0]);
    used -= hetra_max(0, total >= 0 ? total : hetra_text_field(text, caches[i][1]));
  }
  return hetra_max(0, limit - hetra_max(0, used));
}

int64_t hetra_cgroup_memory_limit(const char *proc) {
  return tightest(proc, "memory", memory_limit_of);
}

int64_t hetra_cgroup_memory_left(const char *proc) {
  return tightest(proc, "memory", memory_left_in);
}
