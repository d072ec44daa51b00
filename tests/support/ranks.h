// Runs a function as each rank of a job, in threads or in forked processes.
#ifndef HETRA_TESTS_RANKS_H
#define HETRA_TESTS_RANKS_H

#include "support/mock_transport.h"
#include "support/problem.h"
#include "support/system.h"
#include "support/test.h"

typedef struct member member;

// Zero is the default of every field after the first two.
typedef struct job {
  void (*body)(member *self);
  int32_t size;
  bool processes;               // threads otherwise, between which ThreadSanitizer can see races
  bool ungrouped;               // the body creates its own group
  hetra_group_options options;  // its struct_size is filled in
  void *context;                // from shared_zeroed, if processes write to it
  const char *id_name;          // a fresh id otherwise
  // A letter for each rank, such as "aabb", that names its host. The ranks then bootstrap over
  // `network`.
  const char *hosts;
  delivery delivery;
} job;

struct member {
  int32_t rank, size;
  // Made before the body unless the job is ungrouped, and released after it unless it is NULL.
  hetra_group *group;
  hetra_workspace *workspace;
  void *context;
  hetra_group_id id;
  job job;
  mock_network *network;
  pid_t process;
  pthread_t thread;
  atomic_int *arrivals;
  int barriers;
};

// Returns job.size members, to be given to finish_ranks.
member *start_ranks(job plan);

// Fails unless every rank has succeeded, but for those that kill_rank has killed.
void finish_ranks(member *members);

// Sends SIGKILL. The process stays unreaped until finish_ranks.
void kill_rank(member *victim);

void run_ranks(job plan);
void run_threads(int32_t size, void (*body)(member *self));
void run_processes(int32_t size, void (*body)(member *self));

// As threads, on even, uneven and interleaved hosts, each with another kind of delivery.
void run_across_hosts(void (*body)(member *self));

// A barrier that does not use the library.
void plain_barrier(member *self);

// Gives this rank a short timeout for its next call, once all of its neighbours but `absent` wait
// in theirs. However slow the machine, no other rank can then be blamed.
void time_out_after(member *self, double seconds, int32_t absent);

// A rank that fails to create a group waits only a second to tell the others why, which
// on a busy machine they may miss. From now on it waits for as long as a test may need.
void await_latecomers(void);

// Creates the member's group over its mock transport, or from its id if it has none.
hetra_status create_group(member *self);

// Creates the member's group and workspace, as an ordinary job does before its body.
void join_group(member *self);
void leave_group(member *self);

// Makes the pattern's call on the current stream and checks it against the reference. It adds the
// stages that the pattern needs to the recipe.
void check_pattern(member *self, hetra_pattern pattern, recipe from);

// Calls all_reduce on `count` floats, which differ with `round`, and checks the sums if it
// succeeds. Much cheaper than check_pattern.
hetra_status sum_and_check(hetra_workspace *workspace, int64_t count, int round);

// An all-reduce in place.
hetra_status all_reduce(hetra_workspace *workspace, hetra_view view, hetra_stream *stream);

// Fails unless a small all-reduce gives the right sum.
void assert_group_works(hetra_group *group);

#endif
