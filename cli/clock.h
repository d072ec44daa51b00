#ifndef HETRA_CLI_CLOCK_H
#define HETRA_CLI_CLOCK_H

#include <math.h>
#include <time.h>

#define NEVER HUGE_VAL

static inline double now_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// The timeout that makes poll() return at `deadline`.
static inline int milliseconds_until(double deadline) {
  return isinf(deadline) ? -1 : (int)ceil(1e3 * fmax(deadline - now_seconds(), 0));
}

#endif
