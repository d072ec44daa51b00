#include "runtime/backlog.h"

#include "base/os/error.h"
#include "runtime/drain.h"
#include "runtime/stream.h"

#define ALLOWANCE (INT64_C(256) << 20)
#define CHECKPOINT_INTERVAL (INT64_C(1) << 20)

// A guess at what any task holds: its record, and the caller's objects behind its pointers.
#define TASK_BYTES 1024

// So that a few large buffers can be in flight, whatever their size.
#define LARGEST_BUFFERS 4

#define LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

// Returns the new position.
static int64_t charge(hetra_stream_backlog *backlog, int64_t bytes) {
  return atomic_fetch_add_explicit(&backlog->charged, bytes, memory_order_relaxed) + bytes;
}

void hetra_stream_charge(hetra_stream *stream, const void *buffer, int64_t size) {
  if (size <= 0 || hetra_stream_resolve(&stream) != HETRA_OK || stream->is_inline) return;
  hetra_stream_backlog *backlog = &stream->backlog;
  uint64_t hash = (uintptr_t)buffer * UINT64_C(0x9e3779b97f4a7c15) >> 32;
  __auto_type recent = &backlog->buffers[hash % HETRA_BACKLOG_BUFFERS];
  if (LOAD(recent->address) == (uintptr_t)buffer && LOAD(recent->position) > LOAD(backlog->passed))
    return;
  size = hetra_min(size, INT64_C(1) << 40);  // so that positions cannot overflow
  STORE(recent->address, (uintptr_t)buffer);
  STORE(recent->position, charge(backlog, size));
  if (size > LOAD(backlog->largest)) STORE(backlog->largest, size);
}

typedef struct checkpoint {
  hetra_stream *stream;  // held
  int64_t position;
} checkpoint;

static void pass(void *argument, hetra_status outcome) {
  (void)outcome;
  const checkpoint *reached = argument;
  hetra_stream_backlog *backlog = &reached->stream->backlog;
  if (reached->position > LOAD(backlog->passed)) STORE(backlog->passed, reached->position);
  hetra_stream_unhold(reached->stream);
}

static int64_t measure(void *context) {
  hetra_stream_backlog *backlog = context;
  return LOAD(backlog->marked) - LOAD(backlog->passed);
}

static HETRA_NOINLINE hetra_status mark_and_wait(hetra_stream *stream) {
  hetra_stream_backlog *backlog = &stream->backlog;
  if (hetra_stream_capture(stream)) return HETRA_OK;
  checkpoint next = {hetra_stream_hold(stream), LOAD(backlog->charged)};
  STORE(backlog->marked, next.position);
  HETRA_TRY(stream->table->stream_submit(stream->native, (hetra_task){hetra_do_nothing, pass},
                                         &next, sizeof next));
  int64_t largest = LOAD(backlog->largest), harmless = ALLOWANCE + largest;
  return hetra_throttle_wait(
      &backlog->throttle,
      (hetra_backlog){measure, backlog, harmless, hetra_max(harmless, LARGEST_BUFFERS * largest)});
}

hetra_status hetra_backlog_admit(hetra_stream *stream, size_t size) {
  hetra_stream_backlog *backlog = &stream->backlog;
  hetra_drain_note_work();
  int64_t position = charge(backlog, TASK_BYTES + (int64_t)size);
  if (HETRA_LIKELY(position - LOAD(backlog->marked) < CHECKPOINT_INTERVAL)) return HETRA_OK;
  return mark_and_wait(stream);
}
