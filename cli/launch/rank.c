#include "launch/rank.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TORCHRUN_PORT = 29500 };

static bool set_text(const char *name, const char *value) { return setenv(name, value, 1) == 0; }

static bool set_number(const char *name, int value) {
  char text[16];
  snprintf(text, sizeof text, "%d", value);
  return set_text(name, text);
}

static bool is_set(const char *name) {
  const char *value = getenv(name);
  return value && *value;
}

// Hetra needs no network, so a host without one still launches.
static int free_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return TORCHRUN_PORT;
  bool found = bind(probe, (struct sockaddr *)&address, size) == 0 &&
               getsockname(probe, (struct sockaddr *)&address, &size) == 0;
  close(probe);
  return found ? ntohs(address.sin_port) : TORCHRUN_PORT;
}

static bool set_job_name(void) {
  // A process id alone repeats among containers that share a network.
  uint64_t drawn = 0;
  if (getentropy(&drawn, sizeof drawn) != 0) return false;
  char name[32];
  snprintf(name, sizeof name, "%d-%016" PRIx64, getppid(), drawn);
  return set_text("HETRA_JOB", name);
}

static bool set_port(int given) {
  if (!given && is_set("MASTER_PORT")) return true;
  return set_number("MASTER_PORT", given ? given : free_port());
}

bool rank_set_job_variables(const launch_options *options) {
  int size = options->ranks;
  return set_job_name() && set_number("HETRA_WORLD_SIZE", size) && set_number("WORLD_SIZE", size) &&
         set_number("LOCAL_WORLD_SIZE", size) && set_number("ROLE_WORLD_SIZE", size) &&
         set_number("GROUP_RANK", 0) && set_number("GROUP_WORLD_SIZE", 1) &&
         set_text("MASTER_ADDR", "127.0.0.1") && set_port(options->master_port) &&
         setenv("PYTHONUNBUFFERED", "1", 0) == 0;
}

static bool set_rank_variables(int rank, const placement *place) {
  return set_number("HETRA_RANK", rank) && set_number("RANK", rank) &&
         set_number("LOCAL_RANK", rank) && set_number("ROLE_RANK", rank) &&
         (is_set("OMP_NUM_THREADS") || set_number("OMP_NUM_THREADS", place->cores));
}

static bool set_streams(int rank, int output, int errors) {
  int input = rank == 0 ? STDIN_FILENO : open("/dev/null", O_RDONLY | O_CLOEXEC);
  return input >= 0 && dup2(input, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 &&
         dup2(errors, STDERR_FILENO) >= 0;
}

static void join_job(pid_t supervisor) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(EXIT_FAILURE);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, NULL);
}

static void send_report(int channel, const rank_report *report) {
  if (write(channel, report, sizeof *report) != sizeof *report) _exit(EXIT_FAILURE);
}

pid_t rank_start(const launch_options *options, int rank, const placement *place, int output,
                 int errors, rank_report *report) {
  *report = (rank_report){0};
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return -1;
  pid_t supervisor = getpid(), child = fork();
  if (child == 0) {
    join_job(supervisor);
    report->cpu_error = placement_bind_cpus(place);
    if (!report->cpu_error) report->memory_error = placement_bind_memory(place);
    send_report(ends[1], report);
    if (set_rank_variables(rank, place) && set_streams(rank, output, errors)) {
      execvp(options->command[0], options->command);
    }
    report->exec_error = errno;
    send_report(ends[1], report);
    _exit(EXIT_FAILURE);
  }
  int error = errno;
  close(ends[1]);
  while (read(ends[0], report, sizeof *report) > 0) continue;  // exec closes the pipe
  close(ends[0]);
  errno = error;
  return child;
}
