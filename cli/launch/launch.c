#include "launch/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arguments.h"
#include "clock.h"
#include "commands.h"
#include "launch/forwarder.h"
#include "launch/processes.h"
#include "launch/supervisor.h"

typedef struct launcher {
  const launch_options *options;
  supervisor_channels channels;
  pid_t supervisor;
  int control;  // our end of the supervisor's channel
  int signals;
  int stop_signal;  // the first that asked the job to end, or 0
  forwarder forwarders[2];
  forwarder *output, *errors;  // the same forwarder if stdout and stderr are the same file
} launcher;

// Exiting is all the clean-up there is: the supervisor ends the job when our end of its channel
// closes.
static void require(bool succeeded, const char *what) {
  if (succeeded) return;
  fprintf(stderr, "%s: cannot %s: %s\n", program_name(), what, strerror(errno));
  _exit(EXIT_FAILURE);
}

// Otherwise one of our pipes would take a closed stream's number.
static void fill_standard_streams(void) {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
    if (fcntl(stream, F_GETFD) < 0) require(open("/dev/null", O_RDWR) == stream, "open /dev/null");
  }
}

static int open_signals(void) {
  static const int heard[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGUSR1, SIGUSR2, SIGCHLD};
  sigset_t set;
  sigemptyset(&set);
  for (size_t i = 0; i < COUNT_OF(heard); i++) {
    struct sigaction inherited;
    sigaction(heard[i], NULL, &inherited);
    if (heard[i] == SIGHUP && inherited.sa_handler == SIG_IGN) continue;  // under nohup
    sigaction(heard[i], &(struct sigaction){.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP}, NULL);
    sigaddset(&set, heard[i]);
  }
  int signals = signalfd(-1, &set, SFD_CLOEXEC);
  require(signals >= 0, "listen for signals");
  sigaddset(&set, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &set, NULL);
  return signals;
}

static bool same_file(int a, int b) {
  struct stat first, second;
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

static int open_source(forwarder *destination, int rank) {
  int source = forwarder_add_source(destination, rank);
  require(source >= 0, "make a pipe for output");
  return source;
}

static void open_channels(launcher *self) {
  self->output = &self->forwarders[0];
  self->errors = &self->forwarders[same_file(STDOUT_FILENO, STDERR_FILENO) ? 0 : 1];
  forwarder_init(self->output, STDOUT_FILENO);
  forwarder_init(self->errors, STDERR_FILENO);
  for (int rank = 0; rank < self->options->ranks; rank++) {
    bool label = self->options->label;
    self->channels.output[rank] = label ? open_source(self->output, rank) : STDOUT_FILENO;
    self->channels.errors[rank] = label ? open_source(self->errors, rank) : STDERR_FILENO;
  }
  // Last, so that a rank's last output comes before the notice that it ended.
  self->channels.notes = open_source(self->errors, NO_LABEL);

  int ends[2];
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "make a socket pair");
  self->control = ends[0];
  self->channels.control = ends[1];
}

static void start_supervisor(launcher *self) {
  self->supervisor = fork();
  require(self->supervisor >= 0, "start a process");
  if (self->supervisor == 0) {
    close(self->control);
    close(self->signals);
    forwarder_close_sources(self->output);
    forwarder_close_sources(self->errors);
    _exit(supervisor_main(self->options, &self->channels));
  }
  close(self->channels.control);
  supervisor_close_rank_channels(self->options, &self->channels);
}

static void tell_supervisor(const launcher *self, int number) {
  unsigned char byte = (unsigned char)number;
  send(self->control, &byte, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void forward_next_signal(launcher *self) {
  struct signalfd_siginfo heard;
  if (read(self->signals, &heard, sizeof heard) != sizeof heard) return;
  int number = (int)heard.ssi_signo;
  if (number == SIGCHLD) return;
  if (!self->stop_signal && is_stop_signal(number)) self->stop_signal = number;
  tell_supervisor(self, number);
  if (number == SIGTSTP) {
    raise(SIGSTOP);
    tell_supervisor(self, SIGCONT);
  }
}

static int wait_for_supervisor(launcher *self) {
  // Left unreaped, so that its session's number cannot go to another process.
  siginfo_t end = {0};
  while (waitid(P_PID, (id_t)self->supervisor, &end, WEXITED | WNOHANG | WNOWAIT) == 0 &&
         !end.si_pid) {
    forward_next_signal(self);
  }
  int status = end.si_status;
  if (end.si_code != CLD_EXITED) {
    note(self->channels.notes, "rank-keeper was killed by signal %d", status);
    kill_session(self->supervisor);
    status += SIGNAL_STATUS;
  }
  waitpid(self->supervisor, NULL, 0);
  return status;
}

// A slow reader gets all of the output, unless we were told to stop.
static bool wait_for_forwarder(launcher *self, forwarder *which) {
  struct pollfd waits[] = {{forwarder_finish(which), POLLIN, 0}, {self->signals, POLLIN, 0}};
  for (double deadline = NEVER; !waits[0].revents;) {
    if (self->stop_signal && isinf(deadline)) deadline = now_seconds() + 1;
    if (poll(waits, COUNT_OF(waits), milliseconds_until(deadline)) == 0) return false;
    if (waits[1].revents) forward_next_signal(self);
  }
  forwarder_join(which);
  return true;
}

// A job whose output was lost has not succeeded.
static int drain(launcher *self, forwarder *which, const char *name, int status) {
  if (!wait_for_forwarder(self, which)) return status ? status : SIGNAL_STATUS + self->stop_signal;
  if (!which->error) return status;
  if (which->error == EPIPE) return status ? status : SIGNAL_STATUS + SIGPIPE;
  note(self->channels.notes, "cannot write to %s: %s", name, strerror(which->error));
  return status ? status : EXIT_FAILURE;
}

int launch(const launch_options *options) {
  static launcher self;  // a forwarder that is given up on outlives this call
  self.options = options;
  fill_standard_streams();
  self.signals = open_signals();
  open_channels(&self);
  start_supervisor(&self);

  bool apart = self.output != self.errors;
  require(forwarder_start(self.errors) && (!apart || forwarder_start(self.output)),
          "start a thread");
  int status = wait_for_supervisor(&self);
  if (apart) status = drain(&self, self.output, "stdout", status);
  return drain(&self, self.errors, "stderr", status);
}
