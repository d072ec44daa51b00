// A marker is one version of an event: it finishes once, at some time, well or with a failure.
// In a forked child, one that had not finished by the fork has failed.
#ifndef HETRA_CPU_MARKER_H
#define HETRA_CPU_MARKER_H

#include "cpu/shared_event.h"

typedef struct hetra_marker hetra_marker;

// A marker that someone will finish, or NULL when out of memory. It is `spare`, which may be NULL,
// if the caller's reference to that is the only one. That reference stays the caller's.
hetra_marker *hetra_marker_create(hetra_marker *spare);

// A marker that stands for the newest version of an interprocess event, or NULL when out of memory.
hetra_marker *hetra_marker_of_shared(hetra_shared_event *event);

// A marker that a fork cut off. Never NULL.
hetra_marker *hetra_marker_lost(void);

// Both accept NULL.
hetra_marker *hetra_marker_retain(hetra_marker *marker);
void hetra_marker_release(hetra_marker *marker);

// A failure takes this thread's message with it.
void hetra_marker_finish(hetra_marker *marker, hetra_status outcome);

// Both report the marker's failure once it has finished.
HETRA_MUST_CHECK hetra_status hetra_marker_query(hetra_marker *marker, bool *done);
HETRA_MUST_CHECK hetra_status hetra_marker_wait(hetra_marker *marker, int64_t spin);

// When it finished, which it must have.
int64_t hetra_marker_time(const hetra_marker *marker);

#endif
