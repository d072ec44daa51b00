// A rank under mpirun: `ranks SCENARIO HOSTS`, where HOSTS has a letter for each rank, or is "-".
// It prints what it sees, for python/test_mpi.py to judge.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/twins.h"

#if defined(WITH_MPI)
#include <mpi.h>

#include <hetra/mpi.h>
#endif

static int rank;

static void report(const char *what, hetra_status status) {
  printf("%d %s: %s\n", rank, what, status == HETRA_OK ? "ok" : hetra_error_message());
  fflush(stdout);
}

static void must(hetra_status status) {
  if (status == HETRA_OK) return;
  report("failed", status);
  exit(EXIT_FAILURE);
}

static hetra_group *whole_job(void) {
  hetra_group *group = NULL;
  must(hetra_group_create(NULL, &group));
  return group;
}

static void compare_with_one_host(hetra_group *group) {
  hetra_group_id id;
  must(hetra_group_id_create(&id));
  hetra_view bytes = hetra_view_1d(&id, HETRA_U8, sizeof id);
  must(hetra_broadcast(group, &bytes, 0, NULL));
  hetra_group *together = NULL;
  must(hetra_group_create_with_id(
      &id, hetra_group_rank(group), hetra_group_size(group),
      &(hetra_group_options){sizeof(hetra_group_options), .host = "one"}, &together));
  must(compare_twins(group, together, 1));
  report("same bits", compare_twins(group, together, 70));
  hetra_group_release(together);
}

static hetra_status barrier_on_a_worker(hetra_group *group) {
  hetra_stream *stream = NULL;
  must(hetra_stream_create(hetra_cpu(0), 0, &stream));
  hetra_status status = hetra_barrier(group, stream);
  if (status == HETRA_OK) status = hetra_stream_synchronize(stream);
  hetra_stream_release(stream);
  return status;
}

static void report_mpi(void) {
  char line[1024];
  bool is_loaded = false;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (maps && fgets(line, sizeof line, maps)) is_loaded |= strstr(line, "/libmpi") != NULL;
  if (maps) fclose(maps);
  report(is_loaded ? "with MPI" : "without MPI", HETRA_OK);
}

static void everything(void) {
  hetra_group *group = whole_job(), *half = NULL;
  report_mpi();
  compare_with_one_host(group);
  must(hetra_group_split(group, rank % 2, 0, NULL, &half));
  hetra_group_release(group);
  report("worker", barrier_on_a_worker(half));
  hetra_group_release(half);
  for (int again = 0; again < 3; again++) {
    must(hetra_barrier(group = whole_job(), NULL));
    hetra_group_release(group);
  }
}

// The last rank goes, in the way that the scenario names.
static void lose_a_rank(const char *scenario) {
  hetra_group *group = whole_job();
  report("first call", hetra_barrier(group, NULL));
  if (rank == hetra_group_size(group) - 1) {
    usleep(200000);  // for the launcher to pass the line on
    if (!strcmp(scenario, "killed")) raise(SIGKILL);
    exit(!strcmp(scenario, "fails"));
  }
  report("next call", hetra_barrier(group, NULL));
  hetra_group_release(group);
}

// Rank 1 goes silent for good, before a call or before a second group forms.
static void lose_touch(bool in_bootstrap) {
  hetra_group *group = whole_job(), *second = NULL;
  must(hetra_barrier(group, NULL));
  hetra_group_options brief = {sizeof brief, .timeout_seconds = 0.3};
  must(hetra_group_set_timeout(group, brief.timeout_seconds));
  if (in_bootstrap) hetra_group_release(group);
  if (rank == 1) pause();
  report("next call",
         in_bootstrap ? hetra_group_create(&brief, &second) : hetra_barrier(group, NULL));
}

// With no failure, a rank's exit waits for another's own work, for longer than the timeout.
static void work_on_alone(void) {
  hetra_group *group = whole_job();
  must(hetra_group_set_timeout(group, 0.1));
  if (rank == 1) usleep(700000);
  report("work", HETRA_OK);
  hetra_group_release(group);
}

static hetra_status dawdle(void *unused) {
  (void)unused;
  usleep(200000);
  return HETRA_OK;
}

static hetra_status report_queued(void *unused) {
  (void)unused;
  report("queued", HETRA_OK);
  return HETRA_OK;
}

// The stream is older than MPI, whose exit handler would therefore come first.
static void exit_with_a_call_queued(void) {
  hetra_stream *stream = NULL;
  must(hetra_stream_create(hetra_cpu(0), 0, &stream));
  hetra_group *group = whole_job();
  must(hetra_stream_launch(stream, dawdle, NULL));
  must(hetra_barrier(group, stream));
  must(hetra_stream_launch(stream, report_queued, NULL));
  hetra_group_release(group);
  hetra_stream_release(stream);
}

#if defined(WITH_MPI)
// Only the main thread may call MPI, and a group outlives it.
static void hand_over(void) {
  MPI_Init(NULL, NULL);
  hetra_group *world = whole_job(), *part = NULL;
  MPI_Comm most;
  MPI_Comm_split(MPI_COMM_WORLD, rank ? 0 : MPI_UNDEFINED, -rank, &most);
  hetra_status status = hetra_group_create_with_mpi(most, NULL, &part);
  report("handed over", status);
  report("bad handle", hetra_group_create_with_mpi_handle(123456, NULL, &part));
  if (status == HETRA_OK) {
    MPI_Comm_free(&most);
    printf("%d is %d of %d\n", rank, hetra_group_rank(part), hetra_group_size(part));
    compare_with_one_host(part);
    report("worker", barrier_on_a_worker(part));
    hetra_group_release(part);
  }
  must(hetra_barrier(world, NULL));
  int sum = 0;
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  printf("%d sum: %d\n", rank, sum);
  MPI_Finalize();
  report("afterwards", hetra_barrier(world, NULL));
  hetra_group_release(world);
}

// Two groups reduce at once on streams of their own. The program calls MPI meanwhile if its thread
// level lets it, and afterwards in any case.
static void reduce_on_workers(int level) {
  enum { GROUPS = 2, COUNT = 100000 };
  static int32_t values[GROUPS][COUNT];
  MPI_Init_thread(NULL, NULL, level, &level);
  hetra_group *groups[GROUPS] = {whole_job()};
  hetra_stream *streams[GROUPS];
  must(hetra_group_split(groups[0], 0, -rank, NULL, &groups[1]));
  for (int i = 0; i < GROUPS; i++) {
    for (int j = 0; j < COUNT; j++) values[i][j] = (i + j) * (rank + 1);
    hetra_view view = hetra_view_1d(values[i], HETRA_I32, COUNT);
    must(hetra_stream_create(hetra_cpu(0), 0, &streams[i]));
    must(hetra_all_reduce(groups[i], &view, &view, HETRA_SUM, streams[i]));
  }
  if (level == MPI_THREAD_MULTIPLE) MPI_Barrier(MPI_COMM_WORLD);
  int size = hetra_group_size(groups[0]), wrong = 0;
  for (int i = 0; i < GROUPS; i++) {
    must(hetra_stream_synchronize(streams[i]));
    for (int j = 0; j < COUNT; j++) wrong += values[i][j] != (i + j) * size * (size + 1) / 2;
    hetra_stream_release(streams[i]);
    hetra_group_release(groups[i]);
  }
  printf("%d wrong sums: %d\n", rank, wrong);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
}

// Each send must move while its rank is in a barrier: MPI's own, if the thread level allows that.
static void send_across_a_barrier(int level) {
  enum { COUNT = 300000 };
  static int32_t values[COUNT];
  MPI_Init_thread(NULL, NULL, level, &level);
  hetra_group *group = whole_job();
  hetra_view view = hetra_view_1d(values, HETRA_I32, COUNT);
  int wrong = 0;
  for (int sender = 0; sender < hetra_group_size(group); sender++) {
    int receiver = (sender + 1) % hetra_group_size(group);
    hetra_message message = {sizeof message, &view, receiver};
    hetra_future *sent = NULL;
    for (int i = 0; i < COUNT; i++) values[i] = i + rank;
    if (rank == sender) must(hetra_send_async(group, &message, NULL, &sent));
    if (rank == receiver) must(hetra_receive(group, &view, sender, 0, NULL, NULL));
    for (int i = 0; rank == receiver && i < COUNT; i++) wrong += values[i] != i + sender;
    if (level == MPI_THREAD_MULTIPLE) MPI_Barrier(MPI_COMM_WORLD);
    must(hetra_barrier(group, NULL));
    if (sent) must(hetra_future_synchronize(sent, HETRA_NO_TIMEOUT, NULL));
    hetra_future_release(sent);
  }
  printf("%d wrong elements: %d\n", rank, wrong);
  hetra_group_release(group);
  MPI_Finalize();
}
#endif

int main(int argc, char **argv) {
  const char *number = getenv("PMI_RANK") ? getenv("PMI_RANK") : getenv("OMPI_COMM_WORLD_RANK");
  if (argc != 3 || !number) return EXIT_FAILURE;
  alarm(100);
  rank = (int)strtol(number, NULL, 10);
  if (*argv[2] != '-') setenv("HETRA_HOST", (char[]){argv[2][rank], 0}, 1);
  if (!strcmp(argv[1], "everything")) {
    everything();
  } else if (strstr(argv[1], "silent")) {
    lose_touch(!strcmp(argv[1], "silent-bootstrap"));
  } else if (!strcmp(argv[1], "works-on")) {
    work_on_alone();
  } else if (!strcmp(argv[1], "exits-early")) {
    exit_with_a_call_queued();
#if defined(WITH_MPI)
  } else if (!strcmp(argv[1], "hand-over")) {
    hand_over();
  } else if (!strcmp(argv[1], "serialized")) {
    reduce_on_workers(MPI_THREAD_SERIALIZED);
  } else if (!strcmp(argv[1], "multiple")) {
    reduce_on_workers(MPI_THREAD_MULTIPLE);
  } else if (!strcmp(argv[1], "send-funneled")) {
    send_across_a_barrier(MPI_THREAD_FUNNELED);
  } else if (!strcmp(argv[1], "send-multiple")) {
    send_across_a_barrier(MPI_THREAD_MULTIPLE);
#endif
  } else {
    lose_a_rank(argv[1]);
  }
  return EXIT_SUCCESS;
}
