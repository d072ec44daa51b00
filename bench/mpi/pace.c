#include "pace.h"

#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define LINE 128

static MPI_Win window;
static _Atomic uint64_t *mine, *theirs;
static uint64_t meetings;

static _Atomic uint64_t *flag_of(int rank) {
  MPI_Aint size;
  int unit;
  char *base;
  MPI_Win_shared_query(window, rank, &size, &unit, &base);
  return (_Atomic uint64_t *)(base + LINE - (uintptr_t)base % LINE);
}

void pace_open(void) {
  int rank;
  void *base;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Win_allocate_shared(2 * LINE, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
  mine = flag_of(rank);
  theirs = flag_of(1 - rank);
  atomic_store(mine, 0);
  MPI_Barrier(MPI_COMM_WORLD);
}

void pace_close(void) { MPI_Win_free(&window); }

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
