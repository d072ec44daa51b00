// The limits of this process's control groups, version 1 or 2. Each is the tightest on the way up
// to the root, or INT64_MAX if there is none.
//
// `proc` is the process's folder under /proc: "/proc/self" everywhere but in tests.
#ifndef HETRA_BASE_OS_CGROUP_H
#define HETRA_BASE_OS_CGROUP_H

#include "base/common.h"

// Whole CPUs that the quota pays for: 0 if it is less than one.
int64_t hetra_cgroup_cpus(const char *proc);

// The bytes that the group may use, and how many of them it could still get: those that are unused
// or only cache files.
int64_t hetra_cgroup_memory_limit(const char *proc);
int64_t hetra_cgroup_memory_left(const char *proc);

#endif
