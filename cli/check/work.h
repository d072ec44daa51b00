// Streams, events and work whose pace a check controls. These fail or skip the check themselves.
#ifndef HETRA_CLI_CHECK_WORK_H
#define HETRA_CLI_CHECK_WORK_H

#include "check/check.h"

// Long enough that work which is wrongly free to run has done so. No right answer depends on it.
#define PAUSE_MILLISECONDS 30

hetra_backend_info backend_of(hetra_device device);
hetra_device_properties properties_of(hetra_device device);
// Another of the back end's devices; with none, the check is skipped.
hetra_device sibling_of(hetra_device device);

hetra_stream *default_stream(hetra_device device);
hetra_stream *current_stream(hetra_device device);
hetra_stream *new_stream(hetra_device device);
hetra_event *new_event(uint32_t flags);
hetra_event *recorded_event(uint32_t flags, hetra_stream *stream);
bool is_idle(hetra_stream *stream);
bool is_done(hetra_event *event);

void pause_briefly(void);
void queue_pause(hetra_stream *stream);

// The stream gets no further until the gate is opened.
typedef struct gate gate;
gate *queue_gate(hetra_stream *stream);
void open_gate(gate *shut);

// Reads false until the stream has got that far.
const atomic_bool *queue_flag(hetra_stream *stream);

// Work that fails with FAILURE. Queue it behind a gate, or later submissions may be refused.
#define FAILURE HETRA_ERROR_ABORTED
#define FAILURE_WORDS "a failure made on purpose"
hetra_status fail_on_purpose(void *unused);
void queue_failure(hetra_stream *stream);

// Zeroed, and never freed.
void *allocate(size_t size);

#endif
