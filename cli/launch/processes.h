// The host's processes, as /proc shows them. Without a /proc of our own there seem to be none.
#ifndef HETRA_CLI_LAUNCH_PROCESSES_H
#define HETRA_CLI_LAUNCH_PROCESSES_H

#include <dirent.h>
#include <stdbool.h>
#include <sys/types.h>

typedef struct process {
  pid_t id, parent, group, session;
  bool exiting;  // or a zombie already
} process;

// Starts zeroed, and must be run until process_next returns false.
typedef struct process_scan {
  DIR *folder;
} process_scan;

bool process_next(process_scan *scan, process *found);
bool process_is_exiting(pid_t id);

// Sends SIGKILL until no member that can be signalled is left running.
void kill_session(pid_t session);

#endif
