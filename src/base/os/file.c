#include "base/os/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/os/config.h"
#include "base/os/fork.h"

bool hetra_file_read(char *text, size_t capacity, const char *path, ...) {
  char name[PATH_MAX];
  va_list arguments;
  va_start(arguments, path);
  vsnprintf(name, sizeof name, path, arguments);
  va_end(arguments);
  FILE *file = fopen(name, "re");
  size_t length = file ? fread(text, 1, capacity - 1, file) : 0;
  if (file) fclose(file);
  text[length] = '\0';
  return length > 0;
}

bool hetra_file_find(const char *path, bool (*visit)(char *line, void *context), void *context) {
  FILE *file = fopen(path, "re");
  if (!file) return false;
  char *line = NULL;
  size_t capacity = 0;
  bool found = false;
  while (!found && getline(&line, &capacity, file) > 0) {
    line[strcspn(line, "\n")] = '\0';
    found = visit(line, context);
  }
  free(line);
  fclose(file);
  return found;
}

int64_t hetra_text_field(const char *text, const char *key) {
  size_t length = strlen(key);
  for (const char *line = text; *line; line += strcspn(line, "\n"), line += *line == '\n') {
    if (strncmp(line, key, length) != 0) continue;
    const char *digits = line + length + strspn(line + length, " \t");
    int64_t value;
    if (hetra_scan_integer(&digits, &value)) return value;
  }
  return -1;
}

int hetra_open(const char *path, int flags) {
  return (int)TEMP_FAILURE_RETRY(open(path, flags | O_CLOEXEC, 0666));
}

int64_t hetra_read_at(int descriptor, void *to, size_t size, int64_t offset) {
  int64_t done = 0;
  for (ssize_t got = 1; got > 0 && (size_t)done < size; done += got) {
    got = TEMP_FAILURE_RETRY(
        pread(descriptor, (char *)to + done, size - (size_t)done, offset + done));
    if (got < 0) return -1;
  }
  return done;
}

// The kernel's usual ceiling. Only the pages of the set that are touched take memory.
#define MAX_DESCRIPTORS (1 << 20)

static hetra_lock private_lock;
static uint8_t private_set[MAX_DESCRIPTORS / 8];
static int private_limit;  // above all of its members

static bool remove_private(int descriptor) {
  if (descriptor >= private_limit || !(private_set[descriptor / 8] >> descriptor % 8 & 1)) {
    return false;
  }
  private_set[descriptor / 8] ^= (uint8_t)(1 << descriptor % 8);
  return true;
}

static void close_private(void) {
  for (int descriptor = 0; descriptor < private_limit; descriptor++) {
    if (remove_private(descriptor)) close(descriptor);
  }
}

void hetra_private_descriptor_begin(void) {
  static hetra_fork_hook hook = {HETRA_FORK_BASE, &private_lock, .in_child = close_private};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&private_lock);
}

int hetra_private_descriptor_end(int descriptor) {
  int error = errno;
  if (descriptor >= 0 && descriptor < MAX_DESCRIPTORS) {
    private_set[descriptor / 8] |= (uint8_t)(1 << descriptor % 8);
    if (descriptor >= private_limit) private_limit = descriptor + 1;
  }
  hetra_lock_release(&private_lock);
  errno = error;
  return descriptor;
}

void hetra_close(int *descriptor) {
  if (*descriptor < 0) return;
  hetra_private_descriptor_begin();
  remove_private(*descriptor);
  close(*descriptor);
  *descriptor = hetra_private_descriptor_end(-1);
}
