// Events inside the core.
#ifndef HETRA_RUNTIME_EVENT_H
#define HETRA_RUNTIME_EVENT_H

#include "base/os/fork.h"
#include "runtime/stream.h"

struct hetra_event {
  hetra_references references;
  uint32_t flags;
  hetra_object_lock lock;  // orders records; a fork can find nothing half changed under it
  _Atomic uint64_t version;
  // Whoever sees a table also sees the two fields below it, which are then fixed.
  _Atomic(const hetra_backend *) table;
  hetra_device device;
  void *native;
  struct hetra_trace_point *point;  // of the newest version, on the timeline; under the lock
};

// Makes the native event on a started device, unless it is there already. Call with the lock held.
HETRA_MUST_CHECK hetra_status hetra_event_bind(hetra_event *event, hetra_device device);

#endif
