#include "launch/processes.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { KERNEL_EXITING_FLAG = 0x4 };  // PF_EXITING

// A /proc mounted for another pid namespace has numbers that mean other processes to kill().
static bool proc_is_ours(void) {
  char self[16] = "";
  return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

static bool read_process(pid_t id, process *found) {
  char path[32], text[512] = "";
  snprintf(path, sizeof path, "/proc/%d/stat", id);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  ssize_t length = read(file, text, sizeof text - 1);
  close(file);

  // "id (name) state fields...", where the name may hold anything.
  char *at = length > 0 ? strrchr(text, ')') : NULL;
  if (!at || strlen(at) < sizeof ") S") return false;
  at += strlen(") S");
  enum { PARENT, GROUP, SESSION, TERMINAL, FOREGROUND, FLAGS, FIELD_COUNT };
  long fields[FIELD_COUNT];
  for (int i = 0; i < FIELD_COUNT; i++) fields[i] = strtol(at, &at, 10);
  *found = (process){id, (pid_t)fields[PARENT], (pid_t)fields[GROUP], (pid_t)fields[SESSION],
                     (fields[FLAGS] & KERNEL_EXITING_FLAG) != 0};
  return true;
}

bool process_next(process_scan *scan, process *found) {
  if (!scan->folder && proc_is_ours()) scan->folder = opendir("/proc");
  if (!scan->folder) return false;
  for (const struct dirent *entry; (entry = readdir(scan->folder));) {
    pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
    if (id > 0 && read_process(id, found)) return true;
  }
  closedir(scan->folder);
  scan->folder = NULL;
  return false;
}

bool process_is_exiting(pid_t id) {
  process found;
  return proc_is_ours() && read_process(id, &found) && found.exiting;
}

void kill_session(pid_t session) {
  for (bool again = true; again;) {
    again = false;
    process_scan scan = {0};
    for (process found; process_next(&scan, &found);) {
      if (found.session == session && kill(found.id, SIGKILL) == 0) again |= !found.exiting;
    }
  }
}
