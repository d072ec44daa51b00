// A buffer's handle is the address of pages that nobody may touch, so a host that takes it for the
// memory faults as it would with a GPU's. The page before them says where the bytes really are.
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "toy.h"

static _Atomic int64_t used[TOY_DEVICES];

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

char *toy_bytes(void *buffer) { return ((char **)buffer)[-1]; }

// NULL if the host cannot spare the memory.
static void *make_buffer(size_t size) {
  char *pages = mmap(NULL, page_size() + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return NULL;
  char *bytes = mprotect(pages, page_size(), PROT_READ | PROT_WRITE) == 0 ? malloc(size) : NULL;
  if (!bytes) {
    munmap(pages, page_size() + size);
    return NULL;
  }
  char **buffer = (char **)(pages + page_size());
  buffer[-1] = bytes;
  return buffer;
}

hetra_status toy_allocate(int32_t device, int64_t size, void **buffer) {
  if (size <= TOY_CAPACITY) {
    bool fits = atomic_fetch_add(&used[device], size) <= TOY_CAPACITY - size;
    *buffer = fits ? make_buffer((size_t)size) : NULL;
    if (*buffer) return HETRA_OK;
    atomic_fetch_sub(&used[device], size);
  }
  // This status is what makes Hetra's allocator give back its cache and ask again.
  return hetra_fail(HETRA_ERROR_OUT_OF_MEMORY, "toy:%d has no room for %" PRId64 " bytes", device,
                    size);
}

void toy_free(int32_t device, void *buffer, int64_t size) {
  free(toy_bytes(buffer));
  munmap((char *)buffer - page_size(), page_size() + (size_t)size);
  atomic_fetch_sub(&used[device], size);
}

hetra_status toy_device_free_memory(int32_t device, int64_t *bytes) {
  int64_t left = TOY_CAPACITY - atomic_load(&used[device]);
  *bytes = left > 0 ? left : 0;
  return HETRA_OK;
}

typedef struct transfer {
  char *to;
  const char *from;
  size_t size;
} transfer;

static hetra_status run_transfer(void *argument) {
  const transfer *job = argument;
  memcpy(job->to, job->from, job->size);
  return HETRA_OK;
}

hetra_status toy_copy(void *stream, hetra_copy_kind kind, void *to, int64_t to_offset, void *from,
                      int64_t from_offset, int64_t size) {
  transfer job = {
      (kind == HETRA_COPY_DEVICE_TO_HOST ? (char *)to : toy_bytes(to)) + to_offset,
      (kind == HETRA_COPY_HOST_TO_DEVICE ? (char *)from : toy_bytes(from)) + from_offset,
      (size_t)size};
  return hetra_host_streams()->stream_submit(stream, (hetra_task){.run = run_transfer}, &job,
                                             sizeof job);
}
