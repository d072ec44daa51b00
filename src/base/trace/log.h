// This process's events on their way to the timeline's file, through one buffer of a fixed size.
#ifndef HETRA_BASE_TRACE_LOG_H
#define HETRA_BASE_TRACE_LOG_H

#include "base/trace/trace.h"

// Takes the process's lock, and gives room for HETRA_TRACE_LINE_BYTES of whole lines.
char *hetra_trace_log_reserve(void);

// Keeps what was written up to `end`, and releases the lock.
void hetra_trace_log_commit(const char *end);

#endif
