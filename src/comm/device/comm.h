// A fabric: how the devices of a group's ranks get each other's bytes.
#ifndef HETRA_COMM_DEVICE_COMM_H
#define HETRA_COMM_DEVICE_COMM_H

#include "comm/group/call.h"

// A kernel takes no more terms than this.
#define HETRA_MAX_DEVICE_RANKS 64

// Staging needs no fabric, so a NULL one means that.
typedef struct hetra_device_comm {
  // Each holder holds the group too, and releases the fabric first.
  hetra_references references;
  hetra_group *group;
  hetra_device device;
  uint64_t serial;  // the same on every rank, and for no other fabric of the group
  hetra_method method;
  const char *name;    // static
  char fallback[256];  // why a faster way is not in use, if there could have been one
  struct hetra_window *window;
  struct hetra_transport_comm
      *transport_comm;  // beside a window, it is opened for the first capture
} hetra_device_comm;

typedef struct hetra_device_comm_options {
  const char *name;  // of the only way that will do, or NULL
  int64_t capacity;  // the bytes of the largest call that is expected, or 0
  bool capturing;    // so that the device can be neither waited for nor read by peers
} hetra_device_comm_options;

// Whether the back end has any way but staging.
bool hetra_device_comm_has_choice(hetra_device device);

// Collective, and blocks, unless there is no choice or staging is asked for: the fabric is then
// NULL.
HETRA_MUST_CHECK hetra_status hetra_device_comm_open(hetra_group *group, hetra_device device,
                                                     const hetra_device_comm_options *options,
                                                     hetra_device_comm **comm);

// Both accept NULL, and neither waits.
hetra_device_comm *hetra_device_comm_retain(hetra_device_comm *comm);
void hetra_device_comm_release(hetra_device_comm *comm);

// Gives a reference to the fabric in `slot`, which the first call opens.
HETRA_MUST_CHECK hetra_status hetra_device_comm_acquire(hetra_device_comm_slot *slot,
                                                        hetra_group *group, hetra_device device,
                                                        const hetra_device_comm_options *options,
                                                        hetra_device_comm **comm);

// A reference to it, or NULL if it has not been opened.
hetra_device_comm *hetra_device_comm_peek(hetra_device_comm_slot *slot);

// Lets go of it, and of one that is being opened. May be repeated.
void hetra_device_comm_slot_close(hetra_device_comm_slot *slot);

#define HETRA_GATHER_STATUS_BYTES 128

// For setting up: blocks until every rank has given a status and `size` bytes, which go to `all`.
// If any status is a failure then so is the result, on every rank, though the group lives on.
HETRA_MUST_CHECK hetra_status hetra_device_comm_gather_status(const hetra_device_comm *comm,
                                                              hetra_status status, const void *mine,
                                                              size_t size, void *all);

#endif
