// Liveness pipes, by which a process sees another one end, reaped or not, or call exec.
//
// Peers hold the read end, and only the owning process has the write end: exec closes that, and
// so does a forked child. A process keeps one descriptor for each pipe, however many groups
// share it, and hetra_poll finds it ready once the other process has gone.
#ifndef HETRA_BASE_OS_LIVENESS_H
#define HETRA_BASE_OS_LIVENESS_H

#include "base/common.h"

// Gives a reference to this process's pipe, which breaks when the last one is released; and a
// `copy` to hand to peers, which the caller closes.
HETRA_MUST_CHECK hetra_status hetra_liveness_pipe_open(int *read_end, int *copy);

// Turns a descriptor that a peer sent into a reference. On success it sets `received` to -1.
HETRA_MUST_CHECK hetra_status hetra_liveness_pipe_adopt(int *received, int *read_end);

// Accepts -1.
void hetra_liveness_pipe_release(int read_end);

#endif
