// History, and snapshots in the form of PyTorch's.
#include "base/os/clock.h"
#include "base/os/heap.h"
#include "memory/allocator.h"
#include "memory/report.h"

// Rises when a key is added. None is removed or changes its meaning.
#define SNAPSHOT_VERSION 1

// As in PyTorch, the default stream is 0.
static uint64_t stream_number(const hetra_stream *stream) {
  return stream->is_default ? 0 : (uintptr_t)stream;
}

void hetra_memory_history_add(hetra_memory_history *history, hetra_action action, uint64_t address,
                              int64_t size, const hetra_stream *stream) {
  if (!history->entries) return;
  history->entries[history->count++ % history->capacity] =
      (hetra_memory_history_entry){action, address, stream_number(stream), size, hetra_now()};
}

hetra_status hetra_memory_record_history(hetra_allocator *allocator, int64_t capacity) {
  HETRA_REQUIRE(allocator);
  if (capacity < 0) return HETRA_INVALID("a history of %" PRId64 " actions is negative", capacity);
  hetra_memory_history history = {.capacity = capacity};
  int64_t reserved = 0;
  HETRA_TRY(hetra_heap_reserve(&history.entries, &reserved, capacity, sizeof *history.entries));
  hetra_fence *passed = hetra_allocator_lock(allocator);
  hetra_memory_history_entry *forgotten = allocator->history.entries;
  allocator->history = history;
  hetra_allocator_unlock(allocator, passed);
  hetra_heap_free(forgotten);
  return HETRA_OK;
}

// Starts a line for an item of a list, after a comma unless it is the first.
static void begin_item(hetra_report *report) {
  bool first = !report->length || report->text[report->length - 1] == '[';
  hetra_report_add(report, first ? "\n" : ",\n");
}

static bool is_active(const hetra_block *block) {
  return block->state == HETRA_BLOCK_ALLOCATED || block->state == HETRA_BLOCK_PENDING;
}

static void add_block(hetra_report *report, const hetra_block *block) {
  static const char *const states[] = {[HETRA_BLOCK_INACTIVE] = "inactive",
                                       [HETRA_BLOCK_ALLOCATED] = "active_allocated",
                                       [HETRA_BLOCK_PENDING] = "active_pending_free",
                                       [HETRA_BLOCK_LEAVING] = "inactive"};
  begin_item(report);
  hetra_report_add(report,
                   "  {\"address\": %" PRIu64 ", \"size\": %" PRId64
                   ", \"requested_size\": %" PRId64 ", \"state\": \"%s\", \"frames\": []}",
                   block->segment->address + (uint64_t)block->offset, block->size,
                   is_active(block) ? block->requested : 0, states[block->state]);
}

static void add_segment(hetra_report *report, int32_t device, const hetra_memory_segment *segment) {
  uint64_t stream = stream_number(segment->first->lane->stream);
  const char *type = segment->first->kind == HETRA_SMALL_POOL ? "small" : "large";
  int64_t allocated = 0, active = 0, requested = 0;
  for (const hetra_block *block = segment->first; block; block = block->above) {
    if (!is_active(block)) continue;
    if (block->state == HETRA_BLOCK_ALLOCATED) allocated += block->size;
    active += block->size;
    requested += block->requested;
  }
  begin_item(report);
  hetra_report_add(report,
                   " {\"device\": %d, \"address\": %" PRIu64 ", \"total_size\": %" PRId64
                   ", \"allocated_size\": %" PRId64 ", \"active_size\": %" PRId64
                   ", \"requested_size\": %" PRId64 ", \"stream\": %" PRIu64
                   ", \"segment_type\": \"%s\", \"segment_pool_id\": [0, 0]"
                   ", \"is_expandable\": false, \"frames\": [], \"blocks\": [",
                   device, segment->address, segment->size, allocated, active, requested, stream,
                   type);
  for (const hetra_block *block = segment->first; block; block = block->above) {
    add_block(report, block);
  }
  hetra_report_add(report, "]}");
}

static void add_entry(hetra_report *report, const hetra_memory_history_entry *entry) {
  static const char *const actions[] = {[HETRA_ACTION_ALLOC] = "alloc",
                                        [HETRA_ACTION_FREE_REQUESTED] = "free_requested",
                                        [HETRA_ACTION_FREE_COMPLETED] = "free_completed",
                                        [HETRA_ACTION_SEGMENT_ALLOC] = "segment_alloc",
                                        [HETRA_ACTION_SEGMENT_FREE] = "segment_free",
                                        [HETRA_ACTION_OOM] = "oom"};
  begin_item(report);
  hetra_report_add(report,
                   "  {\"action\": \"%s\", \"%s\": %" PRIu64 ", \"size\": %" PRId64
                   ", \"stream\": %" PRIu64 ", \"time_us\": %" PRId64 ", \"frames\": []}",
                   actions[entry->action],
                   entry->action == HETRA_ACTION_OOM ? "device_free" : "addr", entry->address,
                   entry->size, entry->stream, entry->time / HETRA_MICROSECOND);
}

// Under one lock, so that the history leads up to exactly these segments.
static void add_device(hetra_report *segments, hetra_report *traces, int32_t device,
                       hetra_allocator *allocator) {
  hetra_fence *passed = hetra_allocator_lock(allocator);
  const hetra_memory_segment *segment = allocator->newest;
  while (segment && segment->older) segment = segment->older;
  for (; segment; segment = segment->newer) add_segment(segments, device, segment);
  const hetra_memory_history *history = &allocator->history;
  for (int64_t i = hetra_max(0, history->count - history->capacity); i < history->count; i++) {
    add_entry(traces, &history->entries[i % history->capacity]);
  }
  hetra_allocator_unlock(allocator, passed);
}

static hetra_status snapshot(hetra_device_type type, int32_t first, int32_t count, char **json) {
  hetra_backend_info known = {.struct_size = sizeof known};
  HETRA_TRY(hetra_backend_get_info(type, &known));
  hetra_report segments = {0}, traces = {0};
  hetra_report_add(&segments, "{\"version\": %d, \"segments\": [", SNAPSHOT_VERSION);
  hetra_report_add(&traces, "],\n\"device_traces\": [");
  for (int32_t device = 0; device < count; device++) {
    begin_item(&traces);
    hetra_report_add(&traces, " [");
    hetra_allocator *allocator = hetra_allocator_find(type, first + device);
    if (allocator) add_device(&segments, &traces, device, allocator);
    hetra_report_add(&traces, "]");
  }
  hetra_report_add(&traces, "]}\n");
  hetra_report_join(&segments, &traces);
  return hetra_report_finish(&segments, json);
}

hetra_status hetra_memory_snapshot(hetra_device_type type, char **json) {
  HETRA_REQUIRE(json);
  return snapshot(type, 0, hetra_device_count(type), json);
}

hetra_status hetra_pinned_snapshot(hetra_device_type type, char **json) {
  HETRA_REQUIRE(json);
  return snapshot(type, HETRA_PINNED_INDEX, 1, json);
}
