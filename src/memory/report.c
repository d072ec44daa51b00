#include "memory/report.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/os/error.h"
#include "base/os/heap.h"
#include "hetra/memory.h"

hetra_amount hetra_bytes(int64_t bytes) {
  hetra_amount amount = {""};
  if (bytes < 1024) {
    hetra_append(amount.text, sizeof amount.text, "%" PRId64 " B", bytes);
    return amount;
  }
  const char *prefix = "KMGTPE";
  for (; bytes >= 1024 * 1024; bytes /= 1024) prefix++;
  int64_t hundredths = (bytes * 100 + 512) / 1024;
  hetra_append(amount.text, sizeof amount.text, "%" PRId64 ".%02" PRId64 " %ciB", hundredths / 100,
               hundredths % 100, *prefix);
  return amount;
}

hetra_amount hetra_limit_text(int64_t limit) {
  return limit == HETRA_NO_MEMORY_LIMIT ? (hetra_amount){"none"} : hetra_bytes(limit);
}

// More than any one piece needs.
#define PIECE_LIMIT 1024

void hetra_report_add(hetra_report *report, const char *format, ...) {
  if (report->status != HETRA_OK) return;
  report->status =
      hetra_heap_reserve(&report->text, &report->capacity, report->length + PIECE_LIMIT, 1);
  if (report->status != HETRA_OK) return;
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(report->text + report->length, PIECE_LIMIT, format, arguments);
  va_end(arguments);
  assert(length >= 0 && length < PIECE_LIMIT);
  report->length += length;
}

void hetra_report_join(hetra_report *report, hetra_report *tail) {
  int64_t length = report->length + tail->length;
  if (report->status == HETRA_OK) report->status = tail->status;
  if (report->status == HETRA_OK) {
    report->status = hetra_heap_reserve(&report->text, &report->capacity, length + 1, 1);
  }
  if (report->status == HETRA_OK && tail->text) {
    memcpy(report->text + report->length, tail->text, (size_t)tail->length + 1);
    report->length = length;
  }
  hetra_heap_free(tail->text);
}

hetra_status hetra_report_finish(hetra_report *report, char **text) {
  if (report->status == HETRA_OK) {
    *text = report->text;
  } else {
    hetra_heap_free(report->text);
  }
  return report->status;
}

void hetra_report_free(char *report) { hetra_heap_free(report); }
