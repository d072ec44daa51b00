// How the allocator and the process's exit wait for streams: by polling. Whichever stream passes
// first may be the one that helps, and a host function must be able to give up, since what it waits
// for may be queued behind it.
#ifndef HETRA_BASE_UTIL_BACKOFF_H
#define HETRA_BASE_UTIL_BACKOFF_H

#include "base/os/clock.h"

typedef struct hetra_backoff {
  int64_t deadline, pause;
  bool interrupted;            // by the hook of hetra_memory_set_interrupt
  int64_t deadlock_allowance;  // how much longer it may seem deadlocked; 0 if it does not look
} hetra_backoff;

hetra_backoff hetra_backoff_for(int64_t duration);

// A back-off that lasts a second in a host function. Elsewhere it lasts for ever, unless the
// process seems deadlocked for two seconds: a rank of this process waits for the calling thread,
// and no stream's worker has anything to do.
hetra_backoff hetra_backoff_for_streams(void);

// A number for the calling thread, which others rarely share. Never HETRA_UNKNOWN_THREAD.
#define HETRA_UNKNOWN_THREAD 0
uint32_t hetra_thread_number(void);

// Says that a rank is waiting for that thread to make a call. It holds for a few slices.
void hetra_note_awaited_thread(uint32_t number);

// Sleeps a little longer each time. False once it has run out, or the interrupt hook has ended it.
bool hetra_backoff_pause(hetra_backoff *left);

#endif
