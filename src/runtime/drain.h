// Finishing queued work before the process exits.
#ifndef HETRA_RUNTIME_DRAIN_H
#define HETRA_RUNTIME_DRAIN_H

#include "base/common.h"

// Makes exit drain the streams. Exit handlers run newest first, so call it after starting anything
// that queued work needs and that has a handler of its own, with a flag for each such thing.
HETRA_MUST_CHECK hetra_status hetra_drain_at_exit(atomic_bool *is_arranged);

// The epoch in which some work began. It is never 0, so that can stand for no work.
typedef uint8_t hetra_drain_epoch;

// Bracket a group's work, which may go on apart from any stream. A drain waits for it, and by
// default for at least `timeout`. A failure comes with this thread's message.
hetra_drain_epoch hetra_drain_begin_work(int64_t timeout);
void hetra_drain_end_work(hetra_drain_epoch epoch, hetra_status outcome);

// Makes unfinished work take one more hetra_drain_end_work.
void hetra_drain_extend_work(hetra_drain_epoch epoch);

// Says that a stream is being given work. That matters only once a drain has begun.
extern __attribute__((visibility("hidden"))) atomic_bool hetra_has_drained;
HETRA_COLD void hetra_drain_note_work_slowly(void);

static inline void hetra_drain_note_work(void) {
  if (HETRA_UNLIKELY(atomic_load(&hetra_has_drained))) hetra_drain_note_work_slowly();
}

#endif
