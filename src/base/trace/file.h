// The timeline's file: one JSON array, with an event on each line, that several processes add to.
//
// Each addition replaces the closing bracket and ends with a new one. A kill can cut a write short,
// but only between pages, and no line crosses a page. So the worst that it leaves is a file without
// the bracket, which the format allows and the next addition mends.
//
// One thread at a time may call these. They return NULL, or why they failed.
#ifndef HETRA_BASE_TRACE_FILE_H
#define HETRA_BASE_TRACE_FILE_H

#include "base/common.h"

#define HETRA_TRACE_LINE_BYTES 2048
#define HETRA_TRACE_BATCH_BYTES 65536

// Joins the processes that have the file open or, if there are none, starts it afresh.
const char *hetra_trace_file_open(const char *path);

// For a forked child, which would otherwise share its parent's locks. If this fails, so does
// adding.
void hetra_trace_file_reopen(void);

// Adds a batch of lines, each of which is a comma, an event and a newline.
const char *hetra_trace_file_append(const char *lines, size_t size);

void hetra_trace_file_close(void);

#endif
