// The ranks' parent. It writes to nothing that can stall, so a job ends on time whatever becomes of
// its output.
#ifndef HETRA_CLI_LAUNCH_SUPERVISOR_H
#define HETRA_CLI_LAUNCH_SUPERVISOR_H

#include <hetra/group.h>

#include "launch/launch.h"

typedef struct supervisor_channels {
  int control;  // a byte for each signal to forward; closes if the launcher dies
  int notes;    // lines for the user
  int output[HETRA_MAX_HOST_RANKS];
  int errors[HETRA_MAX_HOST_RANKS];
} supervisor_channels;

// Runs in a new child that has SIGCHLD and the forwarded signals blocked. Returns the job's status.
int supervisor_main(const launch_options *options, const supervisor_channels *channels);

void supervisor_close_rank_channels(const launch_options *options,
                                    const supervisor_channels *channels);

// Whether the job is expected to end once this signal has been forwarded.
bool is_stop_signal(int number);

// Writes a line in the program's name.
void note(int notes, const char *format, ...) HETRA_PRINTF(2);

#endif
