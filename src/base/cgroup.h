// The limits of this process's control groups, version 1 or 2. Each is the tightest on the way up
// to the root, or INT64_MAX if there is none.
//
// `proc` is the process's folder under /proc: "/proc/self" everywhere but in tests.
#ifndef HETRA_BASE_CGROUP_H
#define HETRA_BASE_CGROUP_H

#include "base/common.h"

// Whole CPUs that the quota pays for: 0 if it is less than one.
int64_t hetra_cgroup_cpus(const char *proc);

#endif
