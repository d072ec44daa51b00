// How the allocator and the process's exit wait for streams: by polling. Whichever stream passes
// first may be the one that helps, and a host function must be able to give up, since what it waits
// for may be queued behind it.
#ifndef HETRA_BASE_PATIENCE_H
#define HETRA_BASE_PATIENCE_H

#include "base/clock.h"

typedef struct hetra_patience {
  int64_t deadline, pause;
  bool interrupted;  // by the hook of hetra_memory_set_interrupt
} hetra_patience;

hetra_patience hetra_patience_for(int64_t duration);

// A second in a host function, and otherwise for ever.
hetra_patience hetra_patience_for_streams(void);

// Sleeps a little longer each time. False once it has run out, or the interrupt hook has ended it.
bool hetra_patience_pause(hetra_patience *left);

#endif
