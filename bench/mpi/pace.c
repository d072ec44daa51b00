#include "pace.h"

#include <fcntl.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define LINE 128

static _Atomic uint64_t *mine, *theirs;
static uint64_t meetings;

// Not an MPI window, which some of the peers' fastest settings cannot make.
bool pace_open(int rank) {
  char path[64] = "";
  int memory = rank == 0 ? memfd_create("pace", 0) : -1;
  if (rank == 0 && ftruncate(memory, 2 * LINE) == 0) {
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), memory);
  }
  MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
  char *flags = mmap(NULL, 2 * LINE, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
  if (flags == MAP_FAILED) return false;
  mine = (_Atomic uint64_t *)(flags + rank * LINE);
  theirs = (_Atomic uint64_t *)(flags + (1 - rank) * LINE);
  return true;
}

void pace_meet(void) {
  atomic_store(mine, ++meetings);
  while (atomic_load(theirs) < meetings) continue;
}

double pace_flag_exchange(void) {
  enum { EXCHANGES = 200 };
  pace_meet();
  double start = pace_now();
  for (int i = 0; i < EXCHANGES; i++) pace_meet();
  return (pace_now() - start) * 1e3 / EXCHANGES;
}

double pace_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}
