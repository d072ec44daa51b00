// A back end with three devices, only the required slots, and memory that the host may not touch.
#ifndef HETRA_TESTS_MOCK_BACKEND_H
#define HETRA_TESTS_MOCK_BACKEND_H

#include <stdatomic.h>

#include "hetra/backend.h"

#define MOCK_DEVICES 3

// What the core has asked of all mocks, and how they answer.
extern struct mock_state {
  atomic_int countings, starts[MOCK_DEVICES], live_buffers, live_events;
  int32_t priority;  // of the newest stream
  int32_t device_count;
  bool start_fails;
} mock;

hetra_backend mock_table(const char *name);

// Fills the slots for streams and events. Their work is done at once.
void mock_add_streams_and_events(hetra_backend *table);

// Returns device `index` of the new back end.
hetra_device mock_register(hetra_backend table, int32_t index);

#endif
