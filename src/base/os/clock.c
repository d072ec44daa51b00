#include "base/os/clock.h"

#include <time.h>

int64_t hetra_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * HETRA_SECOND + now.tv_nsec;
}

void hetra_sleep(int64_t duration) {
  nanosleep(&(struct timespec){duration / HETRA_SECOND, duration % HETRA_SECOND}, NULL);
}
