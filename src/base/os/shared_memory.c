#include "base/os/shared_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/error.h"
#include "base/os/file.h"
#include "base/os/fork.h"
#include "base/os/heap.h"

#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

typedef struct mapping {
  hetra_shared_heap heap;  // first, so that it leads to the rest
  struct mapping *next;
  dev_t device;
  ino_t inode;
  void *memory;
  int64_t size;
  int64_t users;
  int64_t file_size;  // larger if there is a shared heap
} mapping;

static hetra_lock lock;
static mapping *mappings;

// A child inherits the mappings along with this list of them.
static void lock_mappings(void) {
  static hetra_fork_hook hook = {HETRA_FORK_BASE, &lock};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&lock);
}

// Going over the limit would raise SIGXFSZ.
static bool exceeds_file_limit(int64_t size) {
  struct rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < (rlim_t)size;
}

static hetra_status blame_file_limit(int64_t size) {
  return HETRA_FAIL(HETRA_ERROR_OUT_OF_MEMORY,
                    "the limit on a file's size (ulimit -f) is too low for %" PRId64
                    " bytes of shared memory",
                    size);
}

hetra_status hetra_shared_memory_create(const char *name, int64_t size, int *descriptor) {
  if (exceeds_file_limit(size)) return blame_file_limit(size);
  int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0 || TEMP_FAILURE_RETRY(ftruncate(file, size)) != 0 ||
      fcntl(file, F_ADD_SEALS, SEALS) != 0) {
    hetra_status status =
        HETRA_FAIL_ERRNO("cannot create %" PRId64 " bytes of shared memory", size);
    if (file >= 0) close(file);
    return status;
  }
  *descriptor = file;
  return HETRA_OK;
}

static int64_t with_heap(int64_t size) {
  return hetra_round_up(size, HETRA_SHARED_HEAP_GRAIN) + HETRA_SHARED_HEAP_BYTES;
}

hetra_status hetra_shared_memory_create_with_heap(const char *name, int64_t size, int *descriptor) {
  bool fits = !exceeds_file_limit(with_heap(size));
  return hetra_shared_memory_create(name, fits ? with_heap(size) : size, descriptor);
}

static hetra_status find_or_map(int descriptor, const struct stat *file, int64_t size,
                                void **memory) {
  mapping *entry = mappings;
  while (entry && (entry->device != file->st_dev || entry->inode != file->st_ino)) {
    entry = entry->next;
  }
  if (!entry) {
    entry = HETRA_NEW(mapping);
    if (!entry) return HETRA_ERROR_OUT_OF_MEMORY;
    void *pages = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (pages == MAP_FAILED) {
      hetra_status status = HETRA_FAIL_ERRNO("cannot map shared memory");
      hetra_heap_free(entry);
      return status;
    }
    *entry = (mapping){
        .next = mappings, file->st_dev, file->st_ino, pages, size, .file_size = file->st_size};
    mappings = entry;
  }
  entry->users++;
  *memory = entry->memory;
  return HETRA_OK;
}

static hetra_status cannot_inspect(void) {
  return HETRA_FAIL_ERRNO("cannot inspect shared memory");
}

hetra_status hetra_shared_memory_map(int descriptor, int64_t size, void **memory) {
  struct stat file;
  int seals = fcntl(descriptor, F_GET_SEALS);  // EINVAL says that it can have none
  if ((seals < 0 && errno != EINVAL) || fstat(descriptor, &file) != 0) return cannot_inspect();
  bool sized = file.st_size == size || file.st_size == with_heap(size);
  if (!sized || seals < 0 || (seals & SEALS) != SEALS) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                      "a peer's shared memory is not sealed at %" PRId64 " bytes", size);
  }
  lock_mappings();
  hetra_status status = find_or_map(descriptor, &file, size, memory);
  hetra_lock_release(&lock);
  return status;
}

static mapping **link_to(const void *memory) {
  mapping **link = &mappings;
  while ((*link)->memory != memory) link = &(*link)->next;
  return link;
}

void hetra_shared_memory_retain(void *memory) {
  lock_mappings();
  (*link_to(memory))->users++;
  hetra_lock_release(&lock);
}

void hetra_shared_memory_unmap(void *memory) {
  if (!memory) return;
  lock_mappings();
  mapping **link = link_to(memory);
  mapping *entry = *link;
  if (--entry->users == 0) {
    *link = entry->next;
    munmap(entry->memory, (size_t)entry->size);
    for (int32_t i = 0; i < atomic_load(&entry->heap.mapping_count); i++) {
      munmap(entry->heap.mappings[i].start - HETRA_SHARED_HEAP_GRAIN,
             (size_t)(HETRA_SHARED_HEAP_GRAIN + entry->heap.mappings[i].size));
    }
    hetra_heap_free(entry);
  }
  hetra_lock_release(&lock);
}

hetra_shared_heap *hetra_shared_memory_heap(void *memory) {
  lock_mappings();
  mapping *entry = *link_to(memory);
  hetra_lock_release(&lock);
  return &entry->heap;
}

// The oldest mapping that reaches `end`, so that an address stays the same. NULL if there is none.
static char *find_mapping(const hetra_shared_heap *heap, int64_t end) {
  for (int32_t i = 0, count = atomic_load(&heap->mapping_count); i < count; i++) {
    if (heap->mappings[i].size >= end) return heap->mappings[i].start;
  }
  return NULL;
}

// Locked. Storing the count publishes the new mapping to readers that take no lock.
static hetra_status map_further(hetra_shared_heap *heap, int64_t end) {
  const mapping *entry = (const mapping *)heap;
  if (entry->file_size == entry->size) return blame_file_limit(with_heap(entry->size));
  int32_t count = atomic_load(&heap->mapping_count);
  int64_t doubled =
      count ? hetra_min(2 * heap->mappings[count - 1].size, HETRA_SHARED_HEAP_BYTES) : 0;
  int64_t size = hetra_max(hetra_round_up(end, HETRA_SHARED_HEAP_GRAIN), doubled);
  // An old size of zero asks for another mapping of the same file, which needs no descriptor. It
  // has to begin at a page that is mapped: the memory's last grain.
  char *last_grain =
      (char *)entry->memory + (entry->size - 1) / HETRA_SHARED_HEAP_GRAIN * HETRA_SHARED_HEAP_GRAIN;
  size_t length = (size_t)(HETRA_SHARED_HEAP_GRAIN + size);
  char *pages = mremap(last_grain, 0, length, MREMAP_MAYMOVE);
  if (pages == MAP_FAILED) {
    return HETRA_FAIL_ERRNO("cannot map %" PRId64 " bytes of sparse shared memory", size);
  }
  madvise(pages, length, MADV_DONTDUMP);  // a core dump would fill every hole
  heap->mappings[count].start = pages + HETRA_SHARED_HEAP_GRAIN;
  heap->mappings[count].size = size;
  atomic_store(&heap->mapping_count, count + 1);
  return HETRA_OK;
}

hetra_status hetra_shared_heap_address(hetra_shared_heap *heap, int64_t offset, int64_t size,
                                       char **address) {
  int64_t end = offset + size;
  assert(offset >= 0 && size > 0 && end <= HETRA_SHARED_HEAP_BYTES);
  if (HETRA_UNLIKELY(!find_mapping(heap, end))) {
    lock_mappings();
    hetra_status status = find_mapping(heap, end) ? HETRA_OK : map_further(heap, end);
    hetra_lock_release(&lock);
    HETRA_TRY(status);
  }
  *address = find_mapping(heap, end) + offset;
  return HETRA_OK;
}

int64_t hetra_shared_heap_offset(const hetra_shared_heap *heap, const void *address) {
  for (int32_t i = 0, count = atomic_load(&heap->mapping_count); i < count; i++) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)heap->mappings[i].start;
    if (offset < (uintptr_t)heap->mappings[i].size) return (int64_t)offset;
  }
  return -1;
}

void hetra_shared_memory_discard(char *grains, int64_t size) {
  madvise(grains, (size_t)size, MADV_REMOVE);
}

hetra_status hetra_shared_memory_address_of(int descriptor, hetra_shared_memory_address *address) {
  struct stat file;
  if (fstat(descriptor, &file) != 0) return cannot_inspect();
  *address = (hetra_shared_memory_address){getpid(), descriptor, file.st_dev, file.st_ino};
  return HETRA_OK;
}

hetra_status hetra_shared_memory_open(const hetra_shared_memory_address *address, int *descriptor) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", address->process, address->descriptor);
  *descriptor = -1;
  // The number may stand for any file by now, so it is pinned and looked at before it is opened.
  int pinned = hetra_open(path, O_PATH);
  if (pinned < 0) {
    if (errno == ENOENT || errno == ESRCH) return HETRA_OK;
    return HETRA_FAIL_ERRNO("cannot reach the shared memory of process %d", address->process);
  }
  struct stat file;
  hetra_status status = fstat(pinned, &file) == 0 ? HETRA_OK : cannot_inspect();
  if (status == HETRA_OK && file.st_dev == address->device && file.st_ino == address->inode) {
    snprintf(path, sizeof path, "/proc/self/fd/%d", pinned);
    *descriptor = hetra_open(path, O_RDWR);
    if (*descriptor < 0) {
      status = HETRA_FAIL_ERRNO("cannot open the shared memory of process %d", address->process);
    }
  }
  hetra_close(&pinned);
  return status;
}

// A record lock on one byte, which need not exist.
static struct flock lock_on(uint32_t number) {
  return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = number, .l_len = 1};
}

hetra_status hetra_shared_memory_lock_presence(int descriptor, uint32_t number) {
  struct flock byte = lock_on(number);
  return fcntl(descriptor, F_SETLK, &byte) == 0 ? HETRA_OK
                                                : HETRA_FAIL_ERRNO("cannot lock shared memory");
}

bool hetra_shared_memory_is_present(int descriptor, uint32_t number) {
  struct flock byte = lock_on(number);
  return fcntl(descriptor, F_GETLK, &byte) != 0 || byte.l_type != F_UNLCK;
}
