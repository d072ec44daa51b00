// Holds back a thread whose queued work keeps too much memory alive.
//
// The work may be waiting for that very thread, and nothing tells that from a slow task. So the
// thread waits only while the backlog falls. Each time that it stands still, for a second longer
// than the last time, the allowance doubles. Only half of the machine's free memory is a hard
// limit.
#ifndef HETRA_BASE_UTIL_THROTTLE_H
#define HETRA_BASE_UTIL_THROTTLE_H

#include "base/common.h"

// Initially all zeros.
typedef struct hetra_throttle {
  _Atomic int32_t doublings;  // only a hint between threads, so relaxed
} hetra_throttle;

typedef struct hetra_backlog {
  int64_t (*measure)(void *context);  // in bytes
  void *context;
  int64_t harmless;   // it never waits at or below this, which also undoes the doublings
  int64_t allowance;  // at least `harmless`
} hetra_backlog;

// Returns at once in a host function, which may be ahead of the work in question, and when the
// interrupt hook says so. Fails if the backlog stands still at the hard limit for HETRA_TIMEOUT.
HETRA_MUST_CHECK hetra_status hetra_throttle_wait(hetra_throttle *throttle, hetra_backlog backlog);

#endif
