#include "checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors are little-endian");

#define SINGLE "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define PREFIX_BYTES 8
#define BASE "model."
#define NAME_SIZE 128

typedef struct part {
  struct part *next;
  const char *name;
  file file;
  json_t *header;
  int64_t data_offset;
} part;

struct checkpoint {
  const char *folder;
  json_t *index;  // NULL for a single file
  part *parts;
};

typedef struct span {
  const char *name;
  int64_t begin, end;
} span;

static hetra_status read_span(const part *self, const char *name, json_t *entry, span *found) {
  json_int_t begin = 0, end = 0;
  if (json_unpack(entry, "{s:[II!]}", "data_offsets", &begin, &end) || begin < 0 || end < begin) {
    return REFUSE("%s: %s has invalid data_offsets", self->file.path, name);
  }
  *found = (span){name, begin, end};
  return HETRA_OK;
}

static int compare_spans(const void *left, const void *right) {
  const span *a = left, *b = right;
  if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
  return (a->end > b->end) - (a->end < b->end);
}

// The format demands that the tensors tile the rest of the file, which exposes a damaged offset.
static hetra_status check_tiling(const part *self, span *spans) {
  size_t count = 0;
  const char *name;
  json_t *entry;
  json_object_foreach (self->header, name, entry) {
    HETRA_TRY(read_span(self, name, entry, &spans[count++]));
  }
  qsort(spans, count, sizeof *spans, compare_spans);
  int64_t end = 0, size = self->file.size - self->data_offset;
  for (size_t i = 0; i < count; i++) {
    if (spans[i].begin != end) {
      return REFUSE("%s: the data_offsets of %s %s", self->file.path, spans[i].name,
                    spans[i].begin < end ? "overlap another tensor's" : "leave a gap");
    }
    end = spans[i].end;
  }
  if (end == size) return HETRA_OK;
  return REFUSE("%s is %s: it has %" PRId64 " bytes of tensors, and its header lists %" PRId64,
                self->file.path, end > size ? "truncated" : "too long", size, end);
}

static hetra_status read_header(part *self) {
  const char *path = self->file.path;
  uint64_t length = 0;
  HETRA_TRY(file_read(&self->file, 0, PREFIX_BYTES, &length));
  if (memcmp(&length, "version ", PREFIX_BYTES) == 0) {
    return REFUSE("%s is a Git LFS pointer; fetch the weights with `git lfs pull`", path);
  }
  if (length > (uint64_t)(self->file.size - PREFIX_BYTES)) {
    return REFUSE("%s is truncated or is not safetensors: it has %" PRId64
                  " bytes, and claims a header of %" PRIu64,
                  path, self->file.size, length);
  }
  self->data_offset = PREFIX_BYTES + (int64_t)length;
  HETRA_TRY(file_read_json(&self->file, PREFIX_BYTES, (int64_t)length, &self->header));
  json_object_del(self->header, "__metadata__");

  span *spans = calloc(json_object_size(self->header) + 1, sizeof *spans);
  if (!spans) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to check %s", path);
  hetra_status status = check_tiling(self, spans);
  free(spans);
  return status;
}

static hetra_status add_part(checkpoint *self, const char *name) {
  for (const part *known = self->parts; known; known = known->next) {
    if (strcmp(known->name, name) == 0) return HETRA_OK;
  }
  part *added = malloc(sizeof *added);
  if (!added) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to open %s", name);
  *added = (part){.next = self->parts, .name = name};
  self->parts = added;
  HETRA_TRY(file_open(self->folder, name, &added->file));
  return read_header(added);
}

static hetra_status add_parts(checkpoint *self) {
  const char *folder = self->folder;
  if (file_exists(folder, SINGLE)) return add_part(self, SINGLE);
  if (!file_exists(folder, INDEX)) return REFUSE("%s has neither " SINGLE " nor " INDEX, folder);
  HETRA_TRY(file_load_json(folder, INDEX, &self->index));
  json_t *map = json_object_get(self->index, "weight_map"), *value;
  if (!json_is_object(map)) return REFUSE("%s/" INDEX " has no weight_map", folder);
  const char *tensor;
  json_object_foreach (map, tensor, value) {
    const char *name = json_string_value(value);
    if (!name || strchr(name, '/')) {
      return REFUSE("%s/" INDEX " does not put %s in a file of that folder", folder, tensor);
    }
    HETRA_TRY(add_part(self, name));
  }
  return HETRA_OK;
}

hetra_status checkpoint_open(const char *folder, checkpoint **opened) {
  checkpoint *self = malloc(sizeof *self);
  if (!self) return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "no memory to open %s", folder);
  *self = (checkpoint){.folder = folder};
  hetra_status status = add_parts(self);
  if (status == HETRA_OK) {
    *opened = self;
  } else {
    checkpoint_close(self);
  }
  return status;
}

void checkpoint_close(checkpoint *self) {
  if (!self) return;
  while (self->parts) {
    part *closed = self->parts;
    self->parts = closed->next;
    json_decref(closed->header);
    file_close(&closed->file);
    free(closed);
  }
  json_decref(self->index);
  free(self);
}

static const part *part_listing(const checkpoint *self, const char *name) {
  const json_t *map = json_object_get(self->index, "weight_map");
  const char *listed = self->index ? json_string_value(json_object_get(map, name)) : SINGLE;
  for (const part *known = self->parts; listed && known; known = known->next) {
    if (strcmp(known->name, listed) == 0 && json_object_get(known->header, name)) return known;
  }
  return NULL;
}

// As transformers does, this finds a tensor with or without the prefix of a base model's, and
// leaves in `stored` the name that it has.
static const part *part_with(const checkpoint *self, const char *name, char stored[NAME_SIZE]) {
  const char *bare = strncmp(name, BASE, strlen(BASE)) == 0 ? name + strlen(BASE) : name;
  const part *holder = NULL;
  for (int is_bare = 0; !holder && is_bare < 2; is_bare++) {
    (void)snprintf(stored, NAME_SIZE, "%s%s", is_bare ? "" : BASE, bare);
    holder = part_listing(self, stored);
  }
  return holder;
}

bool checkpoint_has(const checkpoint *self, const char *name) {
  return part_with(self, name, (char[NAME_SIZE]){0}) != NULL;
}

static hetra_status read_dtype(const json_t *entry, hetra_dtype *dtype) {
  const char *name = json_string_value(json_object_get(entry, "dtype"));
  if (!name) return REFUSE("has no dtype");
  if (strcmp(name, "F32") == 0) {
    *dtype = HETRA_F32;
  } else if (strcmp(name, "F16") == 0) {
    *dtype = HETRA_F16;
  } else if (strcmp(name, "BF16") == 0) {
    *dtype = HETRA_BF16;
  } else {
    return REFUSE("has dtype %s; it must be F32, F16 or BF16", name);
  }
  return HETRA_OK;
}

static hetra_status check_shape(const json_t *entry, int32_t rank, const int64_t *shape) {
  const json_t *stored = json_object_get(entry, "shape");
  if (!json_is_array(stored) || json_array_size(stored) != (size_t)rank) {
    return REFUSE("is not %d-dimensional", rank);
  }
  for (int32_t i = 0; i < rank; i++) {
    int64_t size = json_integer_value(json_array_get(stored, (size_t)i));
    if (size == shape[i]) continue;
    return REFUSE("has %" PRId64
                  " in dimension %d of its shape, where config.json implies %" PRId64,
                  size, i, shape[i]);
  }
  return HETRA_OK;
}

static hetra_status check_entry(const json_t *entry, int32_t rank, const int64_t *shape,
                                int64_t stored_bytes, hetra_dtype *dtype) {
  HETRA_TRY(read_dtype(entry, dtype));
  HETRA_TRY(check_shape(entry, rank, shape));
  int64_t bytes = hetra_dtype_size(*dtype);
  bool overflow = false;
  for (int32_t i = 0; i < rank; i++) overflow |= __builtin_mul_overflow(bytes, shape[i], &bytes);
  if (!overflow && bytes == stored_bytes) return HETRA_OK;
  return REFUSE("has %" PRId64 " bytes, which do not match its shape and dtype", stored_bytes);
}

hetra_status checkpoint_find(const checkpoint *self, const char *name, int32_t rank,
                             const int64_t *shape, stored_tensor *found) {
  char stored[NAME_SIZE];
  const part *holder = part_with(self, name, stored);
  if (!holder) return REFUSE("the weights in %s lack the tensor %s", self->folder, name);
  json_t *entry = json_object_get(holder->header, stored);
  span bytes = {0};
  HETRA_TRY(read_span(holder, stored, entry, &bytes));
  hetra_dtype dtype = HETRA_F32;
  if (check_entry(entry, rank, shape, bytes.end - bytes.begin, &dtype) != HETRA_OK) {
    return REFUSE("%s: %s %s", holder->file.path, stored, hetra_error_message());
  }
  *found = (stored_tensor){&holder->file, holder->data_offset + bytes.begin, dtype};
  return HETRA_OK;
}
