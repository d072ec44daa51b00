// Text for the caller: sizes that people can read, and reports of any length.
#ifndef HETRA_MEMORY_REPORT_H
#define HETRA_MEMORY_REPORT_H

#include "base/common.h"

typedef struct hetra_amount {
  char text[32];
} hetra_amount;

// "512 B" or "1.50 MiB", in any locale.
hetra_amount hetra_bytes(int64_t bytes);

// Like hetra_bytes, or "none" if there is no limit.
hetra_amount hetra_limit_text(int64_t limit);

// All zeros is empty. Running out of memory sticks until hetra_report_finish.
typedef struct hetra_report {
  char *text;
  int64_t length, capacity;
  hetra_status status;
} hetra_report;

void hetra_report_add(hetra_report *report, const char *format, ...) HETRA_PRINTF(2);

// Moves `tail` to the end of `report`.
void hetra_report_join(hetra_report *report, hetra_report *tail);

// Hands over the text, or frees it and fails.
HETRA_MUST_CHECK hetra_status hetra_report_finish(hetra_report *report, char **text);

#endif
