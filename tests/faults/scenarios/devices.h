// The back end of support/remote_backend.h, for the paths that the core takes for a GPU.
#ifndef HETRA_TESTS_FAULTS_SCENARIOS_DEVICES_H
#define HETRA_TESTS_FAULTS_SCENARIOS_DEVICES_H

#include "faults/sweep.h"
#include "support/mock_backend.h"
#include "support/remote_backend.h"

static inline void attach_plain_device(void) { mock_register(remote_table(), 0); }

static inline void attach_device_with_peers(void) {
  hetra_backend table = remote_table();
  remote_add_peer_memory(&table);
  mock_register(table, 0);
}

static inline hetra_device attached(int32_t index) { return (hetra_device){1, index}; }

#endif
