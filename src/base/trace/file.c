#include "base/trace/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/os/file.h"

// Every page size is a multiple of it.
#define PAGE_BYTES 4096

// The bytes whose locks mean something. The locks belong to the open file, so they end with the
// process but not when the program opens and closes the same path.
enum { PRESENCE_BYTE, WRITING_BYTE };

static int descriptor = -1;
static struct stat opened;
static const char *loss = "this process no longer has it open";

static const char *system_error(void) {
  static char text[128];
  return strerror_r(errno, text, sizeof text);
}

static bool set_lock(int file, short type, off_t byte) {
  struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  return fcntl(file, F_OFD_SETLK, &range) == 0;
}

// Why set_lock has failed.
static bool is_contended(void) { return errno == EAGAIN || errno == EACCES; }

// Polls, since a stopped process must not hold up the others for ever. It counts pauses rather than
// watching the clock, which would also count the time for which this process was stopped.
static const char *begin_writing(void) {
  int64_t waited = 0;
  while (!set_lock(descriptor, F_WRLCK, WRITING_BYTE)) {
    if (!is_contended() && errno != EINTR) return system_error();
    if (waited > 5 * HETRA_SECOND) return "another process has kept it locked for 5 seconds";
    int64_t pause = 20 * HETRA_MICROSECOND + hetra_min(waited / 4, 10 * HETRA_MILLISECOND);
    hetra_sleep(pause);
    waited += pause;
  }
  return NULL;
}

static void end_writing(void) { set_lock(descriptor, F_UNLCK, WRITING_BYTE); }

// A short write is not continued: at a limit on file sizes, that would raise SIGXFSZ.
static const char *write_at(off_t offset, const char *bytes, size_t size) {
  ssize_t written = TEMP_FAILURE_RETRY(pwrite(descriptor, bytes, size, offset));
  if (written < 0) return system_error();
  return (size_t)written == size ? NULL : "there is no room for more";
}

static bool cut_to(off_t size) { return TEMP_FAILURE_RETRY(ftruncate(descriptor, size)) == 0; }

static const char *start_afresh(void) {
  // So that every later event can begin with a comma.
  static const char start[] = "[{\"ph\":\"M\",\"name\":\"hetra\",\"pid\":0,\"tid\":0}\n]";
  return cut_to(0) ? write_at(0, start, sizeof start - 1) : system_error();
}

static const char *join(void) {
  if (fstat(descriptor, &opened) != 0) return system_error();
  if (!S_ISREG(opened.st_mode)) return "it is not a regular file";
  const char *problem = begin_writing();
  if (problem) return problem;
  bool is_alone = set_lock(descriptor, F_WRLCK, PRESENCE_BYTE);
  problem = is_alone ? start_afresh() : is_contended() ? NULL : system_error();
  if (!problem && !set_lock(descriptor, F_RDLCK, PRESENCE_BYTE)) problem = system_error();
  end_writing();
  return problem;
}

const char *hetra_trace_file_open(const char *path) {
  int lowest = hetra_open(path, O_RDWR | O_CREAT | O_NOCTTY | O_NONBLOCK);
  if (lowest < 0) return system_error();
  // Above the standard streams, or a program that began with one closed would print into the file.
  descriptor = fcntl(lowest, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const char *problem = descriptor < 0 ? system_error() : NULL;
  hetra_close(&lowest);
  if (!problem) problem = join();
  if (problem) hetra_close(&descriptor);
  return problem;
}

// A program that closes every descriptor may since have given the number to a file of its own.
static bool is_still_open(void) {
  struct stat now;
  if (fstat(descriptor, &now) == 0)
    return now.st_dev == opened.st_dev && now.st_ino == opened.st_ino;
  if (errno != EBADF) loss = system_error();
  return false;
}

void hetra_trace_file_close(void) {
  if (is_still_open()) hetra_close(&descriptor);
}

void hetra_trace_file_reopen(void) {
  if (!is_still_open()) return;
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  int own = hetra_open(path, O_RDWR);
  if (own < 0 || !set_lock(own, F_RDLCK, PRESENCE_BYTE) || dup3(own, descriptor, O_CLOEXEC) < 0) {
    loss = system_error();
    hetra_close(&descriptor);
  }
  hetra_close(&own);
}

// Copies the lines for writing at `offset`, with spaces before any that would cross a page.
static size_t lay_out(char *out, size_t offset, const char *lines, size_t size) {
  size_t used = 0;
  for (;;) {
    size_t room = PAGE_BYTES - (offset + used) % PAGE_BYTES;
    if (size <= room) break;
    const char *last = memrchr(lines, '\n', room);
    size_t whole = last ? (size_t)(last + 1 - lines) : 0;
    memcpy(out + used, lines, whole);
    memset(out + used + whole, ' ', room - whole);
    used += room;
    lines += whole;
    size -= whole;
  }
  memcpy(out + used, lines, size);
  out[used + size] = ']';
  return used + size + 1;
}

static const char *append_locked(const char *lines, size_t size) {
  // Each page but the first and the last is at least half full.
  static char pages[2 * HETRA_TRACE_BATCH_BYTES + 2 * PAGE_BYTES];
  static_assert(2 * HETRA_TRACE_LINE_BYTES <= PAGE_BYTES, "a line may take half a page");
  off_t end = lseek(descriptor, 0, SEEK_END);
  if (end == 0) return "something else has emptied it";
  char last = 0;
  if (end < 0 || hetra_read_at(descriptor, &last, 1, end - 1) < 0) return system_error();
  if (last == ']') end--;
  const char *problem = write_at(end, pages, lay_out(pages, (size_t)end, lines, size));
  if (problem && last == ']' && cut_to(end + 1)) write_at(end, "]", 1);
  return problem;
}

const char *hetra_trace_file_append(const char *lines, size_t size) {
  if (!is_still_open()) return loss;
  const char *problem = begin_writing();
  if (problem) return problem;
  problem = append_locked(lines, size);
  end_writing();
  return problem;
}
