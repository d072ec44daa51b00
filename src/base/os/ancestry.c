#include "base/os/ancestry.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/file.h"
#include "base/os/process.h"

enum { PARENT_FIELD = 4, START_TIME_FIELD = 22 };  // of /proc/PID/stat, counted from 1

// 0 if it cannot be read.
static int64_t stat_field(int32_t process, int field) {
  char text[1024];
  errno = 0;
  if (!hetra_file_read(text, sizeof text, "/proc/%d/stat", process)) hetra_shortage_note();
  const char *at = strrchr(text, ')');  // the second field is a name, which may hold anything
  for (int i = 2; at && i < field; i++) at = strchr(at + 1, ' ');
  int64_t value;
  return at && hetra_scan_integer(&(const char *){at + 1}, &value) ? value : 0;
}

int32_t hetra_parent_of(int32_t process) { return (int32_t)stat_field(process, PARENT_FIELD); }

uint64_t hetra_process_identity(int32_t process) {
  struct stat space = {0};  // the one in which `process` is an id
  if (stat("/proc/self/ns/pid", &space) != 0) hetra_shortage_note();
  int64_t facts[] = {process, (int64_t)space.st_ino, stat_field(process, START_TIME_FIELD)};
  return hetra_hash(HETRA_HASH_START, facts, sizeof facts);
}

// An environment has no limit that would fit a buffer, so each "NAME=value\0" is matched in
// passing.
bool hetra_process_shares_variable(int32_t process, const char *name) {
  char wanted[512], text[4096];
  snprintf(wanted, sizeof wanted, "%s=%s", name, getenv(name));
  snprintf(text, sizeof text, "/proc/%d/environ", process);
  int file = hetra_open(text, O_RDONLY);
  if (file < 0) hetra_shortage_note();
  bool is_found = false;
  const char *next = wanted;  // NULL in a variable that is known to differ
  for (int64_t offset = 0, got = sizeof text; file >= 0 && got == sizeof text; offset += got) {
    got = hetra_read_at(file, text, sizeof text, offset);
    for (int64_t i = 0; i < got; i++) {
      next = next && *next == text[i] ? next + 1 : NULL;
      if (text[i]) continue;
      is_found |= next != NULL;
      next = wanted;
    }
  }
  hetra_close(&file);
  return is_found;
}
