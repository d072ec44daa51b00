// Copies whole lines from many pipes to one file, with a label before each.
//
// Each forwarder has a thread, because a write to an inherited descriptor may block for ever and
// its flags are not ours to change. A slow reader holds the ranks back through their pipes; when
// the file fails, the pipes close, and ranks meet SIGPIPE as they would in a shell's pipeline.
#ifndef HETRA_CLI_LAUNCH_FORWARDER_H
#define HETRA_CLI_LAUNCH_FORWARDER_H

#include <hetra/group.h>
#include <pthread.h>

#define NO_LABEL (-1)
#define MAX_SOURCES (2 * HETRA_MAX_HOST_RANKS + 1)
#define FORWARDER_CHUNK 65536  // what a pipe holds

typedef struct forwarder_source {
  int pipe;  // -1 once closed
  char label[16];
  char *held;  // the start of a line whose end has not come yet
  size_t held_size, held_capacity;
} forwarder_source;

typedef struct forwarder {
  int file;
  int error;      // the errno of the write that failed, or 0; read it after forwarder_join
  int wakeup[2];  // the caller's end and the thread's
  pthread_t thread;
  int source_count;
  forwarder_source sources[MAX_SOURCES];
  size_t pending_size;
  char pending[FORWARDER_CHUNK];
} forwarder;

void forwarder_init(forwarder *self, int file);

// Returns the end of a new pipe to write to, or -1 with errno set.
int forwarder_add_source(forwarder *self, int rank);

// For a forked child, which must not keep the pipes readable.
void forwarder_close_sources(forwarder *self);

// Sets errno on failure.
bool forwarder_start(forwarder *self);

// Asks the thread to write what the pipes hold and stop. Once the returned descriptor is readable,
// forwarder_join does not block.
int forwarder_finish(forwarder *self);
void forwarder_join(forwarder *self);

#endif
