#include "base/file.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/config.h"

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

void hetra_close(int *descriptor) {
  if (*descriptor >= 0) close(*descriptor);
  *descriptor = -1;
}
