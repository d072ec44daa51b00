// Time, in nanoseconds on a monotonic clock that all processes of a host share.
#ifndef HETRA_BASE_OS_CLOCK_H
#define HETRA_BASE_OS_CLOCK_H

#include "base/common.h"

#define HETRA_MICROSECOND INT64_C(1000)
#define HETRA_MILLISECOND INT64_C(1000000)
#define HETRA_SECOND INT64_C(1000000000)

// Over a century, yet small enough to add to the time.
#define HETRA_FOREVER (INT64_MAX / 2)

int64_t hetra_now(void);

// May return early when a signal arrives.
void hetra_sleep(int64_t duration);

// Saturates at HETRA_FOREVER. Only zero gives zero, which often stands for a default.
static inline int64_t hetra_duration(double seconds) {
  if (seconds > 0 && seconds * 1e9 < 1) return 1;
  return seconds * 1e9 < (double)HETRA_FOREVER ? (int64_t)(seconds * 1e9) : HETRA_FOREVER;
}

static inline double hetra_seconds(int64_t duration) { return (double)duration / 1e9; }

#endif
