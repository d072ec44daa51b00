// The timeline, for the library's own hooks. Each has this shape, and is one branch when it is off:
//
//   if (hetra_tracing()) return hetra_trace_call(&slice, work, argument);
//   return work(argument);
//
// Except for hetra_trace_wait, the other functions may only be called once hetra_tracing has
// returned true.
#ifndef HETRA_BASE_TRACE_TRACE_H
#define HETRA_BASE_TRACE_TRACE_H

#include "base/common.h"

typedef enum hetra_trace_mode {
  HETRA_TRACE_OFF,
  HETRA_TRACE_ON,
  HETRA_TRACE_UNDECIDED,
} hetra_trace_mode;

extern __attribute__((visibility("hidden"))) _Atomic hetra_trace_mode hetra_trace_current_mode;

// The first call reads HETRA_TRACE and opens the file.
HETRA_COLD bool hetra_trace_is_on(void);

// Relaxed: off needs nothing else, and any other value is read again.
static inline bool hetra_tracing(void) {
  return HETRA_UNLIKELY(atomic_load_explicit(&hetra_trace_current_mode, memory_order_relaxed)) &&
         hetra_trace_is_on();
}

// ---- Tracks

typedef int32_t hetra_track;

// A track that belongs to no thread, such as a stream's.
hetra_track hetra_track_create(void);
void hetra_track_name(hetra_track track, const char *name);

// The track of the stream whose work this thread is running, or else the thread's own.
hetra_track hetra_track_current(void);

// Names the process after its rank, unless it has one already; or, if other ranks share the
// process, the calling thread.
void hetra_trace_name_rank(int32_t rank, bool shares_process);

// ---- Slices

// A name is cut to fit this once it is quoted.
#define HETRA_TRACE_NAME_BYTES 512

typedef struct hetra_trace_number {
  const char *key;  // a short word; NULL ends the list
  int64_t value;
} hetra_trace_number;

#define HETRA_TRACE_NUMBERS 4

typedef struct hetra_slice {
  const char *category;  // a short word
  const char *name;
  hetra_trace_number numbers[HETRA_TRACE_NUMBERS];
} hetra_slice;

// Runs `function` as a slice of the current track, which shows the message if it fails.
hetra_status hetra_trace_call(const hetra_slice *slice, hetra_status (*function)(void *),
                              void *argument);

// The whole hook for time spent waiting.
HETRA_INLINE hetra_status hetra_trace_wait(const char *name, hetra_status (*wait)(void *),
                                           void *argument) {
  if (!hetra_tracing()) return wait(argument);
  return hetra_trace_call(&(hetra_slice){.category = "wait", .name = name}, wait, argument);
}

// Runs `function` with `track` as the current one.
hetra_status hetra_trace_call_on(hetra_track track, hetra_status (*function)(void *),
                                 void *argument);

// For a slice that is not one call. The caller sees to it that they pair up. A failure shows this
// thread's message.
void hetra_slice_begin(hetra_track track, const hetra_slice *slice);
void hetra_slice_end(hetra_track track, hetra_status outcome);

// ---- Arrows and counters

// Draws a slice of no length, and returns the time from which arrows leave it.
int64_t hetra_trace_departure(hetra_track track, const hetra_slice *slice);

// Draws a slice of no length on `to`, with an arrow from a departure.
void hetra_trace_arrival(hetra_track to, const hetra_slice *slice, hetra_track from,
                         int64_t departure);

// The values that the process's counters called "<name> <key>" have from now on.
void hetra_trace_count(const char *name, const hetra_trace_number numbers[HETRA_TRACE_NUMBERS]);

#endif
