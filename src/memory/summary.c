// The statistics as a table for people.
#include "base/os/error.h"
#include "memory/allocator.h"
#include "memory/report.h"

#define ROW "%-22s %12s %12s %12s %12s\n"

static hetra_amount count_text(int64_t count) {
  hetra_amount amount = {""};
  hetra_append(amount.text, sizeof amount.text, "%" PRId64, count);
  return amount;
}

typedef hetra_amount (*formatter)(int64_t);

static void add_row(hetra_report *report, const char *title, const hetra_memory_counter *counter,
                    formatter show) {
  hetra_report_add(report, ROW, title, show(counter->current).text, show(counter->peak).text,
                   show(counter->allocated).text, show(counter->freed).text);
}

static void add_family(hetra_report *report, const char *title, const hetra_memory_family *family,
                       formatter show) {
  add_row(report, title, &family->all, show);
  add_row(report, "  large pool", &family->large_pool, show);
  add_row(report, "  small pool", &family->small_pool, show);
}

// The share of the reserved bytes that is free but cannot be given back.
static void add_fragmentation(hetra_report *report, const hetra_memory_statistics *now) {
  int64_t trapped = now->inactive_split_bytes.all.current;
  int64_t reserved = now->reserved_bytes.all.current;
  int64_t tenths = reserved ? ((int64_t)(2000 * (double)trapped / (double)reserved) + 1) / 2 : 0;
  hetra_report_add(report,
                   "Fragmentation: %" PRId64 ".%" PRId64
                   "%% (%s of %s reserved is free inside segments in use)\n",
                   tenths / 10, tenths % 10, hetra_bytes(trapped).text, hetra_bytes(reserved).text);
}

hetra_status hetra_memory_summary(hetra_allocator *allocator, char **text) {
  HETRA_REQUIRE(allocator);
  HETRA_REQUIRE(text);
  hetra_memory_statistics now = {.struct_size = sizeof now};
  HETRA_TRY(hetra_memory_get_statistics(allocator, &now));
  hetra_report report = {0};
  hetra_report_add(&report, "Allocator: %s\n", hetra_allocator_name(allocator).text);
  add_fragmentation(&report, &now);
  hetra_report_add(&report, "Largest free block: %s\nLimit: %s\n",
                   hetra_bytes(now.largest_free_block).text, hetra_limit_text(now.limit).text);
  hetra_report_add(&report, "Out of memory: %" PRId64 " failures, %" PRId64 " retries\n\n",
                   now.num_ooms, now.num_alloc_retries);
  hetra_report_add(&report, ROW, "", "current", "peak", "allocated", "freed");
  add_family(&report, "Allocated memory", &now.allocated_bytes, hetra_bytes);
  add_family(&report, "Active memory", &now.active_bytes, hetra_bytes);
  add_family(&report, "Requested memory", &now.requested_bytes, hetra_bytes);
  add_family(&report, "Reserved memory", &now.reserved_bytes, hetra_bytes);
  add_family(&report, "Inactive split memory", &now.inactive_split_bytes, hetra_bytes);
  add_family(&report, "Allocations", &now.allocation, count_text);
  add_family(&report, "Active blocks", &now.active, count_text);
  add_family(&report, "Segments", &now.segment, count_text);
  add_family(&report, "Inactive split blocks", &now.inactive_split, count_text);
  add_row(&report, "Oversize allocations", &now.oversize_allocations, count_text);
  add_row(&report, "Oversize segments", &now.oversize_segments, count_text);
  return hetra_report_finish(&report, text);
}
