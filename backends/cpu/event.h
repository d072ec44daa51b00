// The back-end table's slots for events.
#ifndef HETRA_CPU_EVENT_H
#define HETRA_CPU_EVENT_H

#include "hetra/event.h"

hetra_status hetra_cpu_event_create(int32_t device, uint32_t flags, void **event);
void hetra_cpu_event_destroy(void *handle);
hetra_status hetra_cpu_event_record(void *handle, void *stream);
hetra_status hetra_cpu_event_query(void *handle, bool *done);
hetra_status hetra_cpu_event_synchronize(void *handle);
hetra_status hetra_cpu_event_elapsed(void *start, void *end, double *milliseconds);
hetra_status hetra_cpu_event_export(void *handle, void *bytes);
hetra_status hetra_cpu_event_import(int32_t device, const void *bytes, void **event);
hetra_status hetra_cpu_stream_wait_event(void *stream, void *handle);

#endif
