#include "launch/forwarder.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

// A longer line is broken, so that binary output cannot use up the memory.
#define LONGEST_LINE ((size_t)16 << 20)

void forwarder_init(forwarder *self, int file) { self->file = file; }

int forwarder_add_source(forwarder *self, int rank) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return -1;
  forwarder_source *source = &self->sources[self->source_count++];
  *source = (forwarder_source){.pipe = ends[0]};
  if (rank != NO_LABEL) snprintf(source->label, sizeof source->label, "[%d] ", rank);
  return ends[1];
}

static void close_source(forwarder_source *source) {
  if (source->pipe >= 0) close(source->pipe);
  free(source->held);
  *source = (forwarder_source){.pipe = -1};
}

void forwarder_close_sources(forwarder *self) {
  for (int i = 0; i < self->source_count; i++) close_source(&self->sources[i]);
}

static void flush(forwarder *self) {
  for (size_t done = 0; done < self->pending_size && !self->error;) {
    ssize_t written = write(self->file, self->pending + done, self->pending_size - done);
    if (written >= 0) {
      done += (size_t)written;
    } else if (errno == EAGAIN) {
      poll(&(struct pollfd){self->file, POLLOUT, 0}, 1, -1);
    } else if (errno != EINTR) {
      self->error = errno;
    }
  }
  self->pending_size = 0;
}

static void put(forwarder *self, const char *bytes, size_t size) {
  while (size > 0) {
    if (self->pending_size == sizeof self->pending) flush(self);
    size_t room = sizeof self->pending - self->pending_size, part = size < room ? size : room;
    memcpy(self->pending + self->pending_size, bytes, part);
    self->pending_size += part;
    bytes += part;
    size -= part;
  }
}

// Writes what is held, then `rest`, as one line.
static void put_line(forwarder *self, forwarder_source *source, const char *rest, size_t size) {
  put(self, source->label, strlen(source->label));
  put(self, source->held, source->held_size);
  put(self, rest, size);
  put(self, "\n", 1);
  source->held_size = 0;
}

static bool hold(forwarder_source *source, const char *bytes, size_t size) {
  size_t needed = source->held_size + size;
  if (needed > LONGEST_LINE) return false;
  if (needed > source->held_capacity) {
    char *larger = realloc(source->held, 2 * needed);
    if (!larger) return false;
    source->held = larger;
    source->held_capacity = 2 * needed;
  }
  memcpy(source->held + source->held_size, bytes, size);
  source->held_size = needed;
  return true;
}

static void end_source(forwarder *self, forwarder_source *source) {
  if (source->held_size) put_line(self, source, "", 0);
  close_source(source);
}

static void read_source(forwarder *self, forwarder_source *source) {
  char chunk[FORWARDER_CHUNK];
  ssize_t size = read(source->pipe, chunk, sizeof chunk);
  if (size <= 0) {
    end_source(self, source);
    return;
  }
  const char *at = chunk, *end = chunk + size;
  for (const char *newline; (newline = memchr(at, '\n', (size_t)(end - at))); at = newline + 1) {
    put_line(self, source, at, (size_t)(newline - at));
  }
  size_t rest = (size_t)(end - at);
  if (rest && !hold(source, at, rest)) put_line(self, source, at, rest);
}

// Finishing does not wait for the pipes to close: a rank may have passed one to an unrelated
// process.
static void *forwarder_main(void *argument) {
  forwarder *self = argument;
  int count = self->source_count;
  struct pollfd waits[MAX_SOURCES + 1];
  for (bool finishing = false; !self->error;) {
    for (int i = 0; i < count; i++) waits[i] = (struct pollfd){self->sources[i].pipe, POLLIN, 0};
    waits[count] = (struct pollfd){finishing ? -1 : self->wakeup[1], POLLIN, 0};
    if (poll(waits, (nfds_t)count + 1, finishing ? 0 : -1) == 0) break;
    finishing |= waits[count].revents != 0;
    for (int i = 0; i < count; i++) {
      if (waits[i].revents) read_source(self, &self->sources[i]);
    }
    flush(self);
  }
  for (int i = 0; i < count; i++) end_source(self, &self->sources[i]);
  flush(self);
  shutdown(self->wakeup[1], SHUT_WR);
  return NULL;
}

bool forwarder_start(forwarder *self) {
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, self->wakeup) != 0) return false;
  int error = pthread_create(&self->thread, NULL, forwarder_main, self);
  errno = error;
  return error == 0;
}

int forwarder_finish(forwarder *self) {
  shutdown(self->wakeup[0], SHUT_WR);
  return self->wakeup[0];
}

void forwarder_join(forwarder *self) {
  pthread_join(self->thread, NULL);
  close(self->wakeup[0]);
  close(self->wakeup[1]);
}
