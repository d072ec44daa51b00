#include "pace.h"

#include <fcntl.h>
#include <mpi.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define LINE 64
#define PIECE 65536
#define AHEAD 1024

typedef struct shared {
  struct {
    alignas(4096) _Atomic uint64_t arrivals;
    alignas(4096) char piece[PIECE + AHEAD];
  } ranks[2];
} shared;

static shared *both;
static _Atomic uint64_t *mine, *theirs;
static uint64_t arrivals;
static int held;  // the piece that this core wrote last

// Not an MPI window, which some of the peers' fastest settings cannot make.
bool pace_open(int rank) {
  char path[64] = "";
  int memory = rank == 0 ? memfd_create("pace", 0) : -1;
  if (rank == 0 && ftruncate(memory, sizeof *both) == 0) {
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), memory);
  }
  MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
  both = mmap(NULL, sizeof *both, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
  if (both == MAP_FAILED) return false;
  mine = &both->ranks[rank].arrivals;
  theirs = &both->ranks[1 - rank].arrivals;
  held = rank;
  return true;
}

void pace_meet(void) {
  atomic_store(mine, ++arrivals);
  while (atomic_load(theirs) < arrivals) continue;
}

double pace_flag_exchange(void) {
  enum { EXCHANGES = 200 };
  pace_meet();
  double start = pace_now();
  for (int i = 0; i < EXCHANGES; i++) pace_meet();
  return (pace_now() - start) * 1e3 / EXCHANGES;
}

// Swaps the pieces, touching each line once. Returns its microseconds.
static double take_piece(size_t bytes) {
  held = 1 - held;
  char *piece = both->ranks[held].piece;
  pace_meet();
  double start = pace_now();
  for (size_t i = 0; i < bytes + AHEAD; i += LINE) {
    if (i < bytes) __builtin_prefetch(piece + i, 1);
    if (i >= AHEAD) piece[i - AHEAD]++;
  }
  atomic_thread_fence(memory_order_seq_cst);
  return pace_now() - start;
}

double pace_moving(size_t bytes) {
  size_t piece = bytes < PIECE ? bytes : PIECE, count = 8;
  double total = 0;
  take_piece(piece);  // brings them back into the caches
  take_piece(piece);
  for (size_t i = 0; i < count; i++) total += take_piece(piece);
  for (size_t i = 0; i < count; i++) total -= take_piece(0);  // the clock's own time
  return total * (double)bytes / (double)(count * piece);
}

double pace_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}
