// Sleeping on a word, which may be in memory shared between processes.
#ifndef HETRA_BASE_OS_FUTEX_H
#define HETRA_BASE_OS_FUTEX_H

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/os/clock.h"

// Returns at once if the word differs from `expected`, and may return early for no reason.
static inline void hetra_futex_wait(_Atomic uint32_t *word, uint32_t expected, int64_t limit) {
  struct timespec timeout = {limit / HETRA_SECOND, limit % HETRA_SECOND};
  syscall(SYS_futex, word, FUTEX_WAIT, expected, limit >= HETRA_FOREVER ? NULL : &timeout);
}

static inline void hetra_futex_wake(_Atomic uint32_t *word, int sleepers) {
  syscall(SYS_futex, word, FUTEX_WAKE, sleepers);
}

// Tells the core that this is a polling loop.
static inline void hetra_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

#endif
