// Reports of the ranks' last calls, a line for each run of ranks whose records are the same.
#include "comm/sync/health.h"
#include "memory/report.h"

// As many as leave room in a message for a late rank's line and those on both sides of it.
#define CALLS_IN_A_MESSAGE 4

// A rank that is at work may be overwriting the oldest entries.
#define CALLS_IN_A_REPORT (HETRA_HISTORY_ENTRIES / 2)

typedef struct record {
  uint64_t first, begun, made;
  hetra_description calls[CALLS_IN_A_REPORT];  // from `first`; zeros where one has been overwritten
} record;

typedef struct line {
  char text[CALLS_IN_A_REPORT * (sizeof(hetra_description_text) + 32)];
} line;

static record read_record(const hetra_channel *channel, int32_t rank, uint64_t depth) {
  const hetra_history *history = &channel->segments[rank]->history;
  record r = {.begun = hetra_channel_last_call(channel, rank), .made = atomic_load(&history->made)};
  if (r.made < r.begun) {
    // Another host's history is out of reach, but the calls that it began were checked against
    // ours.
    history = &channel->segments[channel->rank]->history;
    r.made = r.begun;
  }
  // Of a long queue, the calls at the front say more than those at the back.
  uint64_t last = r.made < r.begun + depth / 2 ? r.made : r.begun + depth / 2;
  r.first = last < depth ? 1 : last - depth + 1;
  for (uint64_t n = r.first; n <= last; n++) {
    const hetra_entry *entry = &history->entries[n % HETRA_HISTORY_ENTRIES];
    hetra_description call = hetra_entry_description(entry);
    if (atomic_load(&entry->sequence) == n) r.calls[n - r.first] = call;
  }
  return r;
}

// Describes the run that starts at `*rank`, and moves that past it.
static void describe_run(const hetra_channel *channel, int32_t *rank, uint64_t depth, line *out) {
#define APPEND(...) hetra_append(out->text, sizeof out->text, __VA_ARGS__)
  int32_t first = *rank;
  record r = read_record(channel, first, depth);
  while (++*rank < channel->size) {
    record next = read_record(channel, *rank, depth);
    if (memcmp(&next, &r, sizeof r) != 0) break;
  }
  out->text[0] = 0;
  if (*rank - first == 1) APPEND("rank %d", first);
  if (*rank - first > 1) APPEND("ranks %d to %d", first, *rank - 1);
  APPEND(" made %" PRIu64 " and began %" PRIu64, r.made, r.begun);
  for (uint64_t i = 0; i < depth; i++) {
    if (r.calls[i].collective)
      APPEND("; #%" PRIu64 " %s", r.first + i, hetra_describe(&r.calls[i]).text);
  }
#undef APPEND
}

void hetra_channel_append_history(const hetra_channel *channel) {
  char text[HETRA_MESSAGE_SIZE] = "";
  line run;
  for (int32_t rank = 0; rank < channel->size;) {
    describe_run(channel, &rank, CALLS_IN_A_MESSAGE, &run);
    hetra_append(text, sizeof text, "\n  %s", run.text);
  }
  hetra_set_message("%s\nThe ranks' last calls:%s", hetra_error_message(), text);
}

hetra_status hetra_channel_last_calls(const hetra_channel *channel, char **text) {
  hetra_report report = {0};
  line run;
  for (int32_t rank = 0; rank < channel->size;) {
    describe_run(channel, &rank, CALLS_IN_A_REPORT, &run);
    hetra_report_add(&report, "%s\n", run.text);
  }
  return hetra_report_finish(&report, text);
}
