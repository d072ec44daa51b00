// Events: points in a stream that the host and other streams can wait for.
//
// An event is versioned. Each record begins a new version, and a wait binds to the version that is
// newest when it is made, so an event can be recorded again or released while waits are pending.
// Any thread may use any event.
#ifndef HETRA_EVENT_H
#define HETRA_EVENT_H

#include "hetra/stream.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_event hetra_event;

enum {
  HETRA_EVENT_TIMING = 1 << 0,    // keep the time at which each version finishes
  HETRA_EVENT_BLOCKING = 1 << 1,  // the host sleeps for it without spinning first
};

// The caller owns one reference. The event takes the device of its first record.
HETRA_CALL hetra_status hetra_event_create(uint32_t flags, hetra_event **event);

// Both accept NULL.
HETRA_API hetra_event *hetra_event_retain(hetra_event *event);
HETRA_API void hetra_event_release(hetra_event *event);

// The new version finishes with the work queued so far on `stream`. Does not block.
HETRA_CALL hetra_status hetra_event_record(hetra_event *event, hetra_stream *stream);

// How often the event has been recorded.
HETRA_API uint64_t hetra_event_version(const hetra_event *event);

// Whether the newest version has finished; true if there is none. Does not block.
HETRA_CALL hetra_status hetra_event_query(hetra_event *event, bool *done);

// Blocks until the newest version has finished.
HETRA_CALL hetra_status hetra_event_synchronize(hetra_event *event);

// Needs two finished timing events of one device.
HETRA_CALL hetra_status hetra_event_elapsed(hetra_event *start, hetra_event *end,
                                            double *milliseconds);

// Later work on `stream` waits for the event's newest version, if it has one, and inherits its
// failure. Does not block: the inline stream remembers the wait until its next operation.
HETRA_CALL hetra_status hetra_stream_wait_event(hetra_stream *stream, hetra_event *event);

HETRA_END_DECLARATIONS

#endif
