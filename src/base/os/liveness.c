#include "base/os/liveness.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/error.h"
#include "base/os/file.h"
#include "base/os/fork.h"
#include "base/os/heap.h"

typedef struct shared_pipe {
  struct shared_pipe *next;
  ino_t inode;
  int read_end;
  int64_t users;
} shared_pipe;

static hetra_lock lock;  // guards all that follows
static shared_pipe *pipes, *own;
static int write_end;  // of `own`

// The child has closed the write end, and its parent's pipe is now a peer's like any other.
static void forget_own_pipe(void) { own = NULL; }

// The fork layer precedes that of the private descriptors' lock, which is taken under this one.
static void lock_pipes(void) {
  static hetra_fork_hook hook = {HETRA_FORK_MEMORY, &lock, .in_child = forget_own_pipe};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&lock);
}

// Takes over the descriptor if it succeeds.
static hetra_status find_or_add(int *read_end, shared_pipe **found) {
  struct stat file;
  if (fstat(*read_end, &file) != 0) return HETRA_FAIL_ERRNO("cannot inspect a rank's pipe");
  shared_pipe *entry = pipes;
  while (entry && entry->inode != file.st_ino) entry = entry->next;
  if (entry) {
    hetra_close(read_end);
  } else {
    entry = HETRA_NEW(shared_pipe);
    if (!entry) return HETRA_ERROR_OUT_OF_MEMORY;
    *entry = (shared_pipe){pipes, file.st_ino, *read_end};
    pipes = entry;
    *read_end = -1;
  }
  *found = entry;
  return HETRA_OK;
}

static hetra_status open_own(void) {
  int ends[2];
  hetra_private_descriptor_begin();
  write_end = hetra_private_descriptor_end(pipe2(ends, O_CLOEXEC) == 0 ? ends[1] : -1);
  if (write_end < 0) return HETRA_FAIL_ERRNO("cannot open a pipe for peers to watch");
  hetra_status status = find_or_add(&ends[0], &own);
  if (status != HETRA_OK) {
    hetra_close(&ends[0]);
    hetra_close(&write_end);
  }
  return status;
}

static int retain(shared_pipe *entry) {
  entry->users++;
  return entry->read_end;
}

hetra_status hetra_liveness_pipe_open(int *read_end, int *copy) {
  lock_pipes();
  hetra_status status = own ? HETRA_OK : open_own();
  int opened = own ? retain(own) : -1;
  hetra_lock_release(&lock);
  HETRA_TRY(status);
  *copy = fcntl(opened, F_DUPFD_CLOEXEC, 0);
  if (*copy < 0) {
    status = HETRA_FAIL_ERRNO("cannot copy the pipe that peers watch");
    hetra_liveness_pipe_release(opened);
    return status;
  }
  *read_end = opened;
  return HETRA_OK;
}

hetra_status hetra_liveness_pipe_adopt(int *received, int *read_end) {
  shared_pipe *entry = NULL;
  lock_pipes();
  hetra_status status = find_or_add(received, &entry);
  if (entry) *read_end = retain(entry);
  hetra_lock_release(&lock);
  return status;
}

void hetra_liveness_pipe_release(int read_end) {
  if (read_end < 0) return;
  lock_pipes();
  shared_pipe **link = &pipes;
  while ((*link)->read_end != read_end) link = &(*link)->next;
  shared_pipe *entry = *link;
  assert(entry->users > 0);
  if (--entry->users == 0) {
    if (entry == own) {
      hetra_close(&write_end);
      own = NULL;
    }
    *link = entry->next;
    hetra_close(&entry->read_end);
    hetra_heap_free(entry);
  }
  hetra_lock_release(&lock);
}
