// What a rank is given between fork and exec: variables, streams and a place to run.
#ifndef HETRA_CLI_LAUNCH_RANK_H
#define HETRA_CLI_LAUNCH_RANK_H

#include <sys/types.h>

#include "launch/launch.h"
#include "launch/placement.h"

// Each is an errno, or 0.
typedef struct rank_report {
  int cpu_error;
  int memory_error;
  int exec_error;
} rank_report;

// Puts what all ranks share into this process's environment. Sets errno on failure.
bool rank_set_job_variables(const launch_options *options);

// Returns the child once it has begun the command or failed to, or -1 with errno set.
pid_t rank_start(const launch_options *options, int rank, const placement *place, int output,
                 int errors, rank_report *report);

#endif
