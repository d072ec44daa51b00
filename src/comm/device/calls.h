// Collectives on a device other than the CPU. docs/gpus.md describes them.
//
// Each queues work and returns. The views have been checked, and the stream is their device's.
#ifndef HETRA_COMM_DEVICE_CALLS_H
#define HETRA_COMM_DEVICE_CALLS_H

#include "comm/cpu/routing.h"
#include "comm/device/comm.h"
#include "comm/group/fused_call.h"

#define HETRA_STAGED "staged"

static inline bool hetra_is_on_device(const hetra_operands *operands) {
  return operands->list[0].view->device.type != HETRA_DEVICE_CPU;
}

HETRA_MUST_CHECK hetra_status hetra_check_device_ranks(const hetra_group *group);

// Any of hetra/collectives.h, on the group's own device communicator. The stream is as the caller
// gave it.
HETRA_MUST_CHECK hetra_status hetra_device_collective(hetra_group *group,
                                                      const hetra_routing *routing,
                                                      const hetra_operands *operands,
                                                      hetra_stream *stream);

HETRA_MUST_CHECK hetra_status hetra_device_route(hetra_group *group, hetra_device_comm *comm,
                                                 const hetra_routing *routing,
                                                 hetra_stream *stream);

// Reads all of `call` but its operands.
HETRA_MUST_CHECK hetra_status hetra_device_reduce(hetra_group *group, hetra_device_comm *comm,
                                                  const hetra_fused *call, hetra_stream *stream);

#endif
