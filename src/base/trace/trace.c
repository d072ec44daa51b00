// Tracks, slices and ranges as events of Chrome's trace format.
#include "base/trace/trace.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/os/config.h"
#include "base/os/fork.h"
#include "base/os/process.h"
#include "base/trace/log.h"
#include "base/util/json.h"
#include "hetra/trace.h"

// Linux gives no thread an id this high.
#define FIRST_STREAM_TRACK (1 << 22)

#define MESSAGE_BYTES 1024

// Guarded by the log's lock.
static struct {
  uint32_t era;  // see this_era
  int32_t id;
  bool has_rank;
  int64_t time;  // of the last event
  int64_t arrows;
} process;

// Where the thread's ranges go, and how many it has opened there that it may end.
typedef struct place {
  hetra_track track;  // 0: the thread's own
  int32_t ranges;
} place;

static HETRA_THREAD_LOCAL struct {
  uint32_t era;
  hetra_track own;  // 0 until it is needed
  place place;
  hetra_thread_exit on_exit;
} thread;

// State from another era is that of a parent process, or is still all zeros.
static uint32_t this_era(void) { return hetra_fork_generation() + 1; }

// ---- Text. Each function writes at `out` and returns the end.

HETRA_INLINE char *put(char *out, const char *text) { return mempcpy(out, text, strlen(text)); }

static char *put_name(char *out, const char *name) {
  return out + hetra_json_quote(out, HETRA_TRACE_NAME_BYTES, name ? name : "unnamed");
}

static char *put_integer(char *out, int64_t value) {
  if (value < 0) *out++ = '-';
  char digits[20];
  size_t first = sizeof digits;
  uint64_t left = value < 0 ? -(uint64_t)value : (uint64_t)value;
  do {
    digits[--first] = (char)('0' + left % 10);
  } while (left /= 10);
  return mempcpy(out, digits + first, sizeof digits - first);
}

// In microseconds, to three places.
static char *put_time(char *out, int64_t time) {
  char *point = put_integer(put(out, ",\"ts\":"), time / 1000);
  out = put_integer(point, 1000 + time % 1000);
  *point = '.';
  return out;
}

static char *put_numbers(char *out, const hetra_trace_number *numbers) {
  if (!numbers[0].key) return out;
  for (int i = 0; i < HETRA_TRACE_NUMBERS && numbers[i].key; i++) {
    out = put(put(out, i ? ",\"" : ",\"args\":{\""), numbers[i].key);
    out = put_integer(put(out, "\":"), numbers[i].value);
  }
  return put(out, "}");
}

// ---- Events, written with the log's lock held

static char *put_head(char *out, char phase, hetra_track track) {
  out = put(out, ",{\"ph\":\"");
  *out++ = phase;
  out = put_integer(put(out, "\",\"pid\":"), process.id);
  return put_integer(put(out, ",\"tid\":"), track);
}

static char *put_label(char *out, const char *kind, hetra_track track, const char *name) {
  out = put(put(put_head(out, 'M', track), ",\"name\":\""), kind);
  return put(put_name(put(out, "\",\"args\":{\"name\":"), name), "}}\n");
}

// Readers sort by time, so no two events share one, and an arrow fits between any two.
static int64_t next_time(void) { return process.time = hetra_max(hetra_now(), process.time + 2); }

static char *put_begin(char *out, hetra_track track, const hetra_slice *slice) {
  out = put(put(put_head(out, 'B', track), ",\"cat\":\""), slice->category);
  out = put_numbers(put_name(put(out, "\",\"name\":"), slice->name), slice->numbers);
  return put(put_time(out, next_time()), "}\n");
}

static char *put_end(char *out, hetra_track track, hetra_status outcome) {
  out = put_time(put_head(out, 'E', track), next_time());
  if (outcome == HETRA_OK) return put(out, "}\n");
  out = put(out, ",\"args\":{\"error\":");
  return put(out + hetra_json_quote(out, MESSAGE_BYTES, hetra_error_message()), "}}\n");
}

static char *put_arrow_end(char *out, char phase, hetra_track track, int64_t time) {
  out = put(put_time(put_head(out, phase, track), time), ",\"cat\":\"event\",\"name\":\"event\"");
  // Unique in the file, and exact as a double.
  int64_t id = (int64_t)process.id << 30 | (process.arrows & ((1 << 30) - 1));
  return put(put_integer(put(out, ",\"id\":"), id), phase == 'f' ? ",\"bp\":\"e\"}\n" : "}\n");
}

static char *reserve(void) {
  char *out = hetra_trace_log_reserve();
  if (process.era == this_era()) return out;
  process.era = this_era();
  process.id = hetra_process_id();
  // A forked child has the variable too, but is not that rank.
  const char *rank = hetra_fork_generation() == 0 ? hetra_config_text("HETRA_RANK") : NULL;
  process.has_rank = rank;
  char name[32];
  snprintf(name, sizeof name, "%s%s", rank ? "rank " : "",
           rank ? rank : program_invocation_short_name);
  return put_label(out, "process_name", process.id, name);
}

// ---- Tracks

hetra_track hetra_track_create(void) {
  static _Atomic uint32_t made;
  return FIRST_STREAM_TRACK + (hetra_track)(atomic_fetch_add(&made, 1) % (1U << 30));
}

void hetra_track_name(hetra_track track, const char *name) {
  hetra_trace_log_commit(put_label(reserve(), "thread_name", track, name));
}

void hetra_trace_name_rank(int32_t rank, bool shares_process) {
  char name[32];
  snprintf(name, sizeof name, "rank %d", rank);
  if (shares_process) {
    hetra_track_name(hetra_track_current(), name);
    return;
  }
  char *out = reserve();
  if (!process.has_rank) out = put_label(out, "process_name", process.id, name);
  process.has_rank = true;
  hetra_trace_log_commit(out);
}

static place *current_place(void) {
  if (thread.era != this_era()) {
    thread.era = this_era();
    thread.own = 0;
    thread.place = (place){0};
  }
  return &thread.place;
}

hetra_track hetra_track_current(void) {
  if (current_place()->track) return thread.place.track;
  if (!thread.own) {
    thread.own = gettid();
    char name[16] = "thread";
    pthread_getname_np(pthread_self(), name, sizeof name);
    hetra_track_name(thread.own, thread.own == hetra_process_id() ? "main thread" : name);
  }
  return thread.own;
}

// ---- Slices

void hetra_slice_begin(hetra_track track, const hetra_slice *slice) {
  hetra_trace_log_commit(put_begin(reserve(), track, slice));
}

void hetra_slice_end(hetra_track track, hetra_status outcome) {
  hetra_trace_log_commit(put_end(reserve(), track, outcome));
}

static void end_open_ranges(void) {
  for (place *here = current_place(); here->ranges > 0; here->ranges--) {
    hetra_slice_end(hetra_track_current(), HETRA_OK);
  }
}

hetra_status hetra_trace_call_on(hetra_track track, hetra_status (*function)(void *),
                                 void *argument) {
  place outer = *current_place();
  uint32_t era = this_era();
  thread.place = (place){track, 0};
  hetra_status status = function(argument);
  if (era != this_era()) return status;
  end_open_ranges();
  thread.place = outer;
  return status;
}

hetra_status hetra_trace_call(const hetra_slice *slice, hetra_status (*function)(void *),
                              void *argument) {
  hetra_track track = hetra_track_current();
  uint32_t era = this_era();
  hetra_slice_begin(track, slice);
  hetra_status status = hetra_trace_call_on(track, function, argument);
  if (era == this_era()) hetra_slice_end(track, status);
  return status;
}

void hetra_trace_begin(const char *name) {
  if (!hetra_tracing()) return;
  hetra_slice_begin(hetra_track_current(), &(hetra_slice){.category = "range", .name = name});
  thread.place.ranges++;
  hetra_ignore(hetra_thread_on_exit(&thread.on_exit, end_open_ranges));  // it may stay open
}

void hetra_trace_end(void) {
  if (!hetra_tracing() || current_place()->ranges == 0) return;
  thread.place.ranges--;
  hetra_slice_end(hetra_track_current(), HETRA_OK);
}

// ---- Arrows and counters

int64_t hetra_trace_departure(hetra_track track, const hetra_slice *slice) {
  char *out = put_begin(reserve(), track, slice);
  int64_t inside = process.time + 1;
  hetra_trace_log_commit(put_end(out, track, HETRA_OK));
  return inside;
}

// The arrow's two ends are written now, since the format gives an arrow one head and a record may
// have many.
void hetra_trace_arrival(hetra_track to, const hetra_slice *slice, hetra_track from,
                         int64_t departure) {
  char *out = put_begin(reserve(), to, slice);
  process.arrows++;
  out = put_arrow_end(out, 's', from, departure);
  out = put_arrow_end(out, 'f', to, process.time + 1);
  hetra_trace_log_commit(put_end(out, to, HETRA_OK));
}

void hetra_trace_count(const char *name, const hetra_trace_number numbers[HETRA_TRACE_NUMBERS]) {
  char *out = reserve();
  out = put_name(put(put_head(out, 'C', process.id), ",\"name\":"), name);
  hetra_trace_log_commit(put(put_time(put_numbers(out, numbers), next_time()), "}\n"));
}
