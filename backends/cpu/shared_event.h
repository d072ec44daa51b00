// The versions of an interprocess event, in memory that every process with a handle maps. Any of
// them may record and wait. Versions count from 1 and may finish in any order.
#ifndef HETRA_CPU_SHARED_EVENT_H
#define HETRA_CPU_SHARED_EVENT_H

#include "base/os/shared_memory.h"

typedef struct hetra_shared_event hetra_shared_event;

// What names the event to another process, for as long as this one holds it.
typedef struct hetra_shared_event_name {
  hetra_shared_memory_address address;
  uint64_t identity;
} hetra_shared_event_name;

// The caller owns one reference.
HETRA_MUST_CHECK hetra_status hetra_shared_event_create(hetra_shared_event **event);
HETRA_MUST_CHECK hetra_status hetra_shared_event_open(const hetra_shared_event_name *name,
                                                      hetra_shared_event **event);
HETRA_MUST_CHECK hetra_status hetra_shared_event_get_name(const hetra_shared_event *event,
                                                          hetra_shared_event_name *name);

// Retaining or releasing NULL does nothing.
hetra_shared_event *hetra_shared_event_retain(hetra_shared_event *event);
void hetra_shared_event_release(hetra_shared_event *event);

// Whoever begins a version keeps a reference until it has finished it. If its process ends first,
// the version fails. A failure takes this thread's message with it.
HETRA_MUST_CHECK hetra_status hetra_shared_event_begin(hetra_shared_event *event,
                                                       uint64_t *version);
void hetra_shared_event_finish(hetra_shared_event *event, uint64_t version, hetra_status outcome);

// The newest version; or 0, which counts as finished, if there is none.
uint64_t hetra_shared_event_newest(const hetra_shared_event *event);

bool hetra_shared_event_is_finished(hetra_shared_event *event, uint64_t version);
void hetra_shared_event_wait(hetra_shared_event *event, uint64_t version, int64_t spin);

// The outcome and the time of a version that has finished.
HETRA_MUST_CHECK hetra_status hetra_shared_event_outcome(const hetra_shared_event *event,
                                                         uint64_t version);
int64_t hetra_shared_event_time(const hetra_shared_event *event, uint64_t version);

#endif
