// A check gets a fresh program and not just a fork, which most drivers would not survive.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check/check.h"
#include "clock.h"

enum { CANNOT_EXECUTE = 127 };

// -1 if it could not be started.
static pid_t start(const char *device, const char *name, int output) {
  char program[PATH_MAX] = "";
  if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) return -1;
  pid_t parent = getpid(), child = fork();
  if (child != 0) return child;
  // A hanging check must not outlive a suite that is killed.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent && dup2(output, STDOUT_FILENO) >= 0) {
    execl(program, "hetra", "check", "--in-process", "--device", device, "--only", name, NULL);
  }
  _exit(CANNOT_EXECUTE);
}

// Stops at a whole line or the end of the input. False if the deadline comes first.
static bool read_line(int input, double deadline, char *line, size_t capacity) {
  for (size_t length = 0; length + 1 < capacity && !strchr(line, '\n');) {
    int ready = poll(&(struct pollfd){input, POLLIN, 0}, 1, milliseconds_until(deadline));
    if (ready == 0) return false;
    if (ready < 0 && errno == EINTR) continue;
    ssize_t got = read(input, line + length, capacity - 1 - length);
    if (got <= 0) break;
    length += (size_t)got;
  }
  return true;
}

static void await_verdict(pid_t child, int input, double seconds, result *given) {
  char line[4096] = "";
  bool in_time = read_line(input, now_seconds() + seconds, line, sizeof line);
  int ending = 0;
  kill(child, SIGKILL);  // which does not change the status of one that is ending already
  waitpid(child, &ending, 0);
  if (read_verdict(line, given)) return;
  if (!in_time) {
    snprintf(given->reason, sizeof given->reason, "it did not finish within %g s", seconds);
  } else if (WIFSIGNALED(ending)) {
    snprintf(given->reason, sizeof given->reason, "it crashed with signal %d (%s)",
             WTERMSIG(ending), strsignal(WTERMSIG(ending)));
  } else {
    snprintf(given->reason, sizeof given->reason, "its process exited with status %d",
             WEXITSTATUS(ending));
  }
}

result run_isolated(const char *device, const char *name, double seconds) {
  result given = {.outcome = FAILED};
  int ends[2] = {-1, -1};
  signal(SIGCHLD, SIG_DFL);  // were it ignored, there would be no status to wait for
  pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? start(device, name, ends[1]) : -1;
  if (child < 0) {
    snprintf(given.reason, sizeof given.reason, "it could not start: %s", strerror(errno));
  }
  close(ends[1]);
  if (child >= 0) await_verdict(child, ends[0], seconds, &given);
  close(ends[0]);
  return given;
}
