#include "base/trace/log.h"

#include <limits.h>
#include <stdio.h>

#include "base/os/clock.h"
#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/fork.h"
#include "base/trace/file.h"
#include "hetra/trace.h"

// What a killed process may lose.
#define FLUSH_INTERVAL (50 * HETRA_MILLISECOND)

// The flusher then ends, so that an idle process is not woken, nor kept alive by it.
#define IDLE_INTERVALS 10

_Atomic hetra_trace_mode hetra_trace_current_mode = HETRA_TRACE_UNDECIDED;

static hetra_lock lock;
static char path[256];  // only for the warning
static char buffer[HETRA_TRACE_BATCH_BYTES];
static size_t used;
static bool has_flusher, is_exiting;

// Lets a signal handler call exit in the middle of an event.
static HETRA_THREAD_LOCAL bool holds_lock;

static void acquire(void) {
  holds_lock = true;
  hetra_lock_acquire(&lock);
}

static void release(void) {
  hetra_lock_release(&lock);
  holds_lock = false;
}

static bool is_on(void) { return atomic_load(&hetra_trace_current_mode) == HETRA_TRACE_ON; }

static void give_up(const char *problem) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  atomic_store(&hetra_trace_current_mode, HETRA_TRACE_OFF);
  hetra_warn_once(&warned, "cannot write the timeline to HETRA_TRACE=%s: %s; carrying on without",
                  path, problem);
  hetra_trace_file_close();
}

static void flush_locked(void) {
  const char *problem = used && is_on() ? hetra_trace_file_append(buffer, used) : NULL;
  if (problem) give_up(problem);
  used = 0;
}

void hetra_trace_flush(void) {
  if (!is_on() || holds_lock) return;
  acquire();
  flush_locked();
  release();
}

static void *flush_regularly(void *unused) {
  for (int idle = 0; idle < IDLE_INTERVALS;) {
    hetra_sleep(FLUSH_INTERVAL);
    acquire();
    idle = used ? 0 : idle + 1;
    flush_locked();
    has_flusher = idle < IDLE_INTERVALS;
    release();
  }
  return unused;
}

// Other threads, and destructors that run later, may still record.
__attribute__((destructor)) static void flush_at_exit(void) {
  if (!is_on() || holds_lock) return;
  acquire();
  is_exiting = true;
  flush_locked();
  release();
}

// The buffered events are the parent's to write.
static void start_anew_in_child(void) {
  used = 0;
  has_flusher = false;
  if (is_on()) hetra_trace_file_reopen();
}

static bool is_one_of(const char *text, const char *const *words) {
  while (*words && !hetra_config_is(text, *words)) words++;
  return *words;
}

static void decide(void) {
  const char *wanted = hetra_config_trusted_text("HETRA_TRACE");
  const char *problem = NULL;
  if (wanted && is_one_of(wanted, (const char *[]){"0", "false", "no", "off", NULL})) wanted = NULL;
  if (wanted) {
    char trimmed[PATH_MAX + 1];  // so that a name that is cut short is still too long
    snprintf(trimmed, sizeof trimmed, "%.*s", hetra_config_length(wanted), wanted);
    snprintf(path, sizeof path, "%.*s", hetra_config_length(wanted), wanted);
    problem = is_one_of(wanted, (const char *[]){"1", "true", "yes", "on", NULL})
                  ? "it must name a file, such as trace.json"
                  : hetra_trace_file_open(trimmed);
  }
  if (problem) {
    give_up(problem);
  } else {
    atomic_store(&hetra_trace_current_mode, wanted ? HETRA_TRACE_ON : HETRA_TRACE_OFF);
  }
}

bool hetra_trace_is_on(void) {
  if (atomic_load(&hetra_trace_current_mode) == HETRA_TRACE_UNDECIDED) {
    static hetra_fork_hook hook = {
        .layer = HETRA_FORK_BASE, .lock = &lock, .in_child = start_anew_in_child};
    hetra_fork_register(&hook);
    acquire();
    if (atomic_load(&hetra_trace_current_mode) == HETRA_TRACE_UNDECIDED) decide();
    release();
  }
  return is_on();
}

bool hetra_trace_enabled(void) { return hetra_tracing(); }

char *hetra_trace_log_reserve(void) {
  acquire();
  if (used + HETRA_TRACE_LINE_BYTES > sizeof buffer) flush_locked();
  return buffer + used;
}

static void start_flusher(void) {
  hetra_thread thread;
  hetra_messages_mute();  // the event may be the end of a call that has failed
  has_flusher = hetra_thread_start("hetra-trace", flush_regularly, NULL, &thread) == HETRA_OK;
  hetra_messages_unmute();
  if (has_flusher) hetra_thread_detach(thread);
}

void hetra_trace_log_commit(const char *end) {
  assert(end - (buffer + used) <= HETRA_TRACE_LINE_BYTES);
  used = (size_t)(end - buffer);
  if (!has_flusher && !is_exiting) start_flusher();
  if (!has_flusher || is_exiting) flush_locked();
  release();
}
