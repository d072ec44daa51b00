// Workspace buffers: tensors that lie in a rank's shared heap, where its peers can read them.
#ifndef HETRA_COMM_GROUP_BUFFERS_H
#define HETRA_COMM_GROUP_BUFFERS_H

#include "comm/group/group.h"
#include "hetra/tensor.h"

#define HETRA_NOT_A_BUFFER INT64_C(-1)

// `view` is dense, on a CPU and has no data yet; `bytes` is its size, which is not zero.
HETRA_MUST_CHECK hetra_status hetra_buffer_allocate(hetra_group *group, hetra_view view,
                                                    int64_t bytes, hetra_tensor **tensor);

// Where an address lies in this rank's shared heap, or HETRA_NOT_A_BUFFER.
int64_t hetra_buffer_offset(hetra_group *group, const void *address);

// The address of `bytes` at `offset` in the shared heap of a rank of this host. They are mapped on
// first use, for as long as the group lives.
HETRA_MUST_CHECK hetra_status hetra_buffer_address(hetra_group *group, int32_t rank, int64_t offset,
                                                   int64_t bytes, char **address);

#endif
