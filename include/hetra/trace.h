// Named ranges on the timeline that HETRA_TRACE=file records.
//
// Any thread may call these. With no timeline they do nothing, at the cost of one branch. A name is
// copied, may hold any bytes, and is cut after about 500 of them; NULL stands for "unnamed".
#ifndef HETRA_TRACE_H
#define HETRA_TRACE_H

#include "hetra/stream.h"

HETRA_BEGIN_DECLARATIONS

// Whether a timeline is being recorded. The variable is read once, when first needed.
HETRA_API bool hetra_trace_enabled(void);

// A range from now until the matching end: on the stream's track within a stream's host function,
// and otherwise on the thread's. Ranges nest. One that is left open ends with the host function or
// thread that began it, and an end that matches nothing is ignored.
HETRA_API void hetra_trace_begin(const char *name);
HETRA_API void hetra_trace_end(void);

// A range in stream order. It covers the work queued between the two calls, whenever that
// runs, even if the stream fails. Neither blocks.
HETRA_CALL hetra_status hetra_trace_stream_begin(hetra_stream *stream, const char *name);
HETRA_CALL hetra_status hetra_trace_stream_end(hetra_stream *stream);

// Names the stream's track. That of an inline stream is the calling thread's.
HETRA_CALL hetra_status hetra_trace_name_stream(hetra_stream *stream, const char *name);

// Writes out what this process has recorded. That also happens by itself within 50 ms, when a rank
// leaves a group, and at exit; so call it before _exit or exec, or before reading the file.
HETRA_API void hetra_trace_flush(void);

HETRA_END_DECLARATIONS

#endif
