// Streams and events on the timeline, for any back end. An asynchronous stream's slices are drawn
// by small host tasks queued around its work; an inline stream's by the calling thread.
//
// Each function stands in for a call to the table once hetra_tracing has returned true.
#ifndef HETRA_RUNTIME_TRACE_H
#define HETRA_RUNTIME_TRACE_H

#include "base/trace/trace.h"
#include "runtime/stream.h"

// The stream_submit slot. The task is a slice called `name`, which is static; or, if that is NULL,
// draws its own.
HETRA_MUST_CHECK hetra_status hetra_traced_submit(hetra_stream *stream, const char *name,
                                                  hetra_task task, void *argument, size_t size);

typedef hetra_status (*hetra_queuer)(hetra_stream *stream, const void *argument);

// Calls `queue`, and draws the work that it queues on the stream as one slice.
HETRA_MUST_CHECK hetra_status hetra_traced_work(hetra_stream *stream, const hetra_slice *slice,
                                                hetra_queuer queue, const void *argument);

HETRA_MUST_CHECK hetra_status hetra_traced_synchronize(hetra_stream *stream);

// Where and when one version of an event is recorded. Reference-counted. NULL, which all of these
// accept, draws no arrow: that is all that a lack of memory costs.
typedef struct hetra_trace_point hetra_trace_point;

// Call it just before the event_record slot, so that whoever has waited finds the point reached.
hetra_trace_point *hetra_trace_point_record(hetra_stream *stream);
hetra_trace_point *hetra_trace_point_retain(hetra_trace_point *point);
void hetra_trace_point_release(hetra_trace_point *point);

// The stream_wait_event and event_synchronize slots. Each takes over a reference to `point`.
HETRA_MUST_CHECK hetra_status hetra_traced_wait_event(hetra_stream *stream, void *event,
                                                      hetra_trace_point *point);
HETRA_MUST_CHECK hetra_status hetra_traced_event_synchronize(const hetra_backend *table,
                                                             void *event, hetra_trace_point *point);

#endif
