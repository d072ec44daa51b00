#include "file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_JSON_BYTES 100000000  // safetensors' own limit on a header

bool file_exists(const char *folder, const char *name) {
  char path[PATH_MAX];
  struct stat about;
  // A dangling link counts, so that opening it names the cause.
  return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && lstat(path, &about) == 0;
}

hetra_status file_open(const char *folder, const char *name, file *opened) {
  file self = {0};
  if (asprintf(&self.path, "%s/%s", folder, name) < 0) {
    return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to open %s", name);
  }
  // O_NONBLOCK, or opening a named pipe would wait for its writer.
  self.descriptor = open(self.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat about;
  hetra_status status;
  if (self.descriptor < 0 || fstat(self.descriptor, &about) != 0) {
    status = hetra_fail(HETRA_ERROR_SYSTEM, "cannot open %s: %s", self.path, strerror(errno));
  } else if (!S_ISREG(about.st_mode)) {
    status = REFUSE("%s is not a regular file", self.path);
  } else {
    self.size = about.st_size;
    *opened = self;
    return HETRA_OK;
  }
  file_close(&self);
  return status;
}

void file_close(file *self) {
  if (self->path && self->descriptor >= 0) close(self->descriptor);
  free(self->path);
  self->path = NULL;
}

hetra_status file_read(const file *self, int64_t offset, int64_t size, void *to) {
  for (int64_t done = 0; done < size;) {
    ssize_t got = pread(self->descriptor, (char *)to + done, (size_t)(size - done), offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      return REFUSE("%s is truncated: it ends before byte %" PRId64, self->path, offset + size);
    } else if (errno != EINTR) {
      return hetra_fail(HETRA_ERROR_SYSTEM, "cannot read %s: %s", self->path, strerror(errno));
    }
  }
  return HETRA_OK;
}

// Python writes numbers that jansson cannot parse, mostly under keys that nothing here reads. Each
// becomes something as long that it can: Infinity and NaN a string, and a huge integer a real.
static void respell_numbers(char *text) {
  for (char *at = text; *at;) {
    size_t length = strspn(at, "+-.0123456789EeINafinty"), sign = *at == '-';
    if (*at == '"') {
      for (length = 1; at[length] && at[length] != '"'; length++) {
        length += at[length] == '\\' && at[length + 1];
      }
      length += at[length] == '"';
    } else if (length == sign + 8 && memcmp(at + sign, "Infinity", 8) == 0) {
      memcpy(at, sign ? "\"-inf\"   " : "\"inf\"   ", length);
    } else if (length == 3 && memcmp(at, "NaN", 3) == 0) {
      memcpy(at, "\"?\"", length);
    } else if (length > sign + 18 && strspn(at + sign, "0123456789") == length - sign) {
      memcpy(at + length - 2, "e2", 2);
    }
    at += length ? length : 1;
  }
}

static hetra_status parse(const char *path, const char *text, size_t size, json_t **object) {
  if (memchr(text, 0, size < 4 ? size : 4)) {
    return REFUSE("%s is not JSON in UTF-8; if it is in UTF-16, save it again", path);
  }
  size_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;  // Windows editors' BOM
  json_error_t error;
  json_t *parsed = json_loadb(text + mark, size - mark, JSON_REJECT_DUPLICATES, &error);
  if (!parsed) return REFUSE("%s has invalid JSON at line %d: %s", path, error.line, error.text);
  if (!json_is_object(parsed)) {
    json_decref(parsed);
    return REFUSE("%s has a JSON list where an object belongs", path);
  }
  *object = parsed;
  return HETRA_OK;
}

static hetra_status read_json(const file *self, int64_t offset, int64_t size, bool is_pythons,
                              json_t **object) {
  if (size > MAX_JSON_BYTES) {
    return REFUSE("%s has %" PRId64 " bytes of JSON; the limit is %d", self->path, size,
                  MAX_JSON_BYTES);
  }
  char *text = calloc((size_t)size + 1, 1);
  if (!text) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to read %s", self->path);
  hetra_status status = file_read(self, offset, size, text);
  if (is_pythons) respell_numbers(text);
  if (status == HETRA_OK) status = parse(self->path, text, (size_t)size, object);
  free(text);
  return status;
}

hetra_status file_read_json(const file *self, int64_t offset, int64_t size, json_t **object) {
  return read_json(self, offset, size, false, object);
}

hetra_status file_load_json(const char *folder, const char *name, json_t **object) {
  file self = {0};
  HETRA_TRY(file_open(folder, name, &self));
  hetra_status status = read_json(&self, 0, self.size, true, object);
  file_close(&self);
  return status;
}
