// Workspaces inside the core.
#ifndef HETRA_COMM_WORKSPACE_H
#define HETRA_COMM_WORKSPACE_H

#include "comm/device/comm.h"
#include "comm/group/fused_call.h"
#include "hetra/workspace.h"

// Gives a reference to the group, for a call whose input is on `device`.
HETRA_MUST_CHECK hetra_status hetra_workspace_acquire(hetra_workspace *workspace,
                                                      hetra_device device, hetra_group **group);

// Gives a reference to the device communicator of a workspace whose device is known and is not a
// CPU. The first call opens it, which may be collective.
HETRA_MUST_CHECK hetra_status hetra_workspace_device_comm(hetra_workspace *workspace,
                                                          hetra_group *group, bool capturing,
                                                          hetra_device_comm **comm);

#endif
