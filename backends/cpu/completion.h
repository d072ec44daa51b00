// A completion is one version of an event: it finishes once, at some time, well or with a failure.
// In a forked child, one that had not finished by the fork has failed.
#ifndef HETRA_CPU_COMPLETION_H
#define HETRA_CPU_COMPLETION_H

#include "cpu/shared_event.h"

typedef struct hetra_completion hetra_completion;

// A completion that someone will finish, or NULL when out of memory. It is `spare`, which may be
// NULL, if the caller's reference to that is the only one. That reference stays the caller's.
hetra_completion *hetra_completion_create(hetra_completion *spare);

// A completion that stands for the newest version of an interprocess event, or NULL when out of
// memory.
hetra_completion *hetra_completion_of_shared(hetra_shared_event *event);

// A completion that has failed as one left unfinished by a fork does. Never NULL.
hetra_completion *hetra_completion_lost(void);

// Retaining or releasing NULL does nothing.
hetra_completion *hetra_completion_retain(hetra_completion *completion);
void hetra_completion_release(hetra_completion *completion);

// A failure takes this thread's message with it.
void hetra_completion_finish(hetra_completion *completion, hetra_status outcome);

// A query or a wait reports the failure, if any, once the completion has finished.
HETRA_MUST_CHECK hetra_status hetra_completion_query(hetra_completion *completion, bool *done);
HETRA_MUST_CHECK hetra_status hetra_completion_wait(hetra_completion *completion, int64_t spin);

// The time at which the completion finished, which it must have.
int64_t hetra_completion_time(const hetra_completion *completion);

#endif
