// The files of a model's folder. They are read, not mapped: a file that shrinks gives an error
// rather than a SIGBUS, and a rank holds no more than it asked for.
#ifndef LLAMA_FILE_H
#define LLAMA_FILE_H

#include <hetra/hetra.h>
#include <inttypes.h>
#include <jansson.h>

#define REFUSE(...) hetra_fail(HETRA_ERROR_INVALID_ARGUMENT, __VA_ARGS__)

typedef struct file {
  char *path;  // NULL unless the file is open
  int descriptor;
  int64_t size;
} file;

bool file_exists(const char *folder, const char *name);
HETRA_MUST_CHECK hetra_status file_open(const char *folder, const char *name, file *opened);
void file_close(file *self);

// Reads exactly `size` bytes.
HETRA_MUST_CHECK hetra_status file_read(const file *self, int64_t offset, int64_t size, void *to);

// The JSON object in part of a file, or in the whole of one that Python wrote. The caller owns it.
HETRA_MUST_CHECK hetra_status file_read_json(const file *self, int64_t offset, int64_t size,
                                             json_t **object);
HETRA_MUST_CHECK hetra_status file_load_json(const char *folder, const char *name, json_t **object);

#endif
