#include "memory/fence.h"

#include "base/os/error.h"
#include "base/os/heap.h"

static bool is_spent(const hetra_fence *fence) {
  return fence->capture ? hetra_fence_is_passed(fence) : hetra_stream_is_spent(fence->stream);
}

static hetra_status add_locked(hetra_uses *uses, hetra_stream *stream, uint64_t capture,
                               hetra_fence **spent) {
  for (hetra_fence *fence = uses->first; fence; fence = fence->next) {
    if (fence->stream == stream && fence->capture == capture) return HETRA_OK;
  }
  for (hetra_fence **link = &uses->first, *fence; (fence = *link);) {
    if (is_spent(fence)) {
      *link = fence->next;
      fence->next = *spent;
      *spent = fence;
    } else {
      link = &fence->next;
    }
  }
  hetra_fence *added = HETRA_NEW(hetra_fence);
  if (!added) return HETRA_ERROR_OUT_OF_MEMORY;
  added->stream = hetra_stream_hold(stream);
  added->capture = capture;
  added->next = uses->first;
  uses->first = added;
  return HETRA_OK;
}

hetra_status hetra_uses_add(hetra_uses *uses, hetra_stream *stream, uint64_t capture) {
  hetra_fence *spent = NULL;
  // Even if a fork caught it held, the list is whole: each change to it is one store.
  hetra_object_lock_acquire(&uses->lock);
  hetra_status status = add_locked(uses, stream, capture, &spent);
  hetra_object_lock_release(&uses->lock);
  hetra_fences_destroy(spent);
  return status;
}

// Memory is freed on the way out of failed calls, whose message a failed stream must not replace.
bool hetra_fence_is_passed(const hetra_fence *fence) {
  if (fence->capture) return !fence->stream->table->capture_is_alive(fence->capture);
  if (!fence->event) return hetra_stream_is_idle(fence->stream);
  bool passed = true;  // a failure is only reported once it has been reached
  hetra_messages_mute();
  hetra_ignore(fence->stream->table->event_query(fence->event, &passed));
  hetra_messages_unmute();
  return passed;
}

static void *record_event(const hetra_stream *stream) {
  const hetra_backend *table = stream->table;
  void *event;
  if (!table->event_create || table->event_create(stream->device.index, 0, &event)) return NULL;
  if (table->event_record(event, stream->native) == HETRA_OK) return event;
  table->event_destroy(event);
  return NULL;
}

bool hetra_fence_place(hetra_fence *fence) {
  if (hetra_fence_is_passed(fence)) return false;
  if (fence->capture || hetra_stream_capture(fence->stream)) {
    fence->number = HETRA_NOT_AWAITED;
    return true;
  }
  fence->event = record_event(fence->stream);
  return true;
}

void hetra_fences_destroy(hetra_fence *first) {
  for (hetra_fence *next; first; first = next) {
    next = first->next;
    if (first->event) first->stream->table->event_destroy(first->event);
    hetra_stream_unhold(first->stream);
    hetra_heap_free(first);
  }
}

void hetra_pending_add(hetra_pending *pending, hetra_fence *fence) {
  if (fence->number != HETRA_NOT_AWAITED) fence->number = pending->frees;
  fence->next = NULL;
  hetra_fence *oldest = pending->streams;
  while (oldest && (oldest->stream != fence->stream || oldest->capture != fence->capture)) {
    oldest = oldest->next_stream;
  }
  if (oldest) {
    oldest->newest->next = fence;
  } else {
    fence->next_stream = pending->streams;
    pending->streams = oldest = fence;
  }
  oldest->newest = fence;
}

hetra_fence *hetra_pending_take_passed(hetra_pending *pending) {
  hetra_fence *passed = NULL, **end = &passed;
  for (hetra_fence **link = &pending->streams, *oldest; (oldest = *link);) {
    if (!hetra_fence_is_passed(oldest)) {
      link = &oldest->next_stream;
      continue;
    }
    hetra_fence *successor = oldest->next;
    if (successor) {
      successor->next_stream = oldest->next_stream;
      successor->newest = oldest->newest;
    }
    *link = successor ? successor : oldest->next_stream;
    oldest->next = NULL;
    *end = oldest;
    end = &oldest->next;
  }
  return passed;
}

bool hetra_pending_reaches(const hetra_pending *pending, uint64_t last) {
  const hetra_fence *oldest = pending->streams;
  while (oldest && oldest->number > last) oldest = oldest->next_stream;
  return oldest;
}
