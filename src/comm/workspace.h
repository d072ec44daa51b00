// Workspaces inside the core.
#ifndef HETRA_COMM_WORKSPACE_H
#define HETRA_COMM_WORKSPACE_H

#include "base/common.h"
#include "hetra/workspace.h"

// Gives a reference to the group, for a call whose input is on `device`.
HETRA_MUST_CHECK hetra_status hetra_workspace_acquire(hetra_workspace *workspace,
                                                      hetra_device device, hetra_group **group);

#endif
