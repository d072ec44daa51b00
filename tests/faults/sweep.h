// A scenario is a short program that uses the library and checks its results. Its sweep fails the
// scenario's first call to the C library, then its second, and so on until a run meets no failure.
// Each run has a new process, in which the scenario is then played again with nothing failing.
#ifndef HETRA_TESTS_FAULTS_SWEEP_H
#define HETRA_TESTS_FAULTS_SWEEP_H

#include "faults/calls.h"
#include "support/ranks.h"
#include "support/streams.h"

// Zero is the default of every field after the first two.
typedef struct scenario {
  const char *name;
  hetra_status (*play)(member *self);
  void (*prepare)(void);  // once in each process, with nothing failing
  bool counts_inquiries;  // calls that read /proc and /sys fail in their turn too

  int32_t size;       // of its group, which is made beforehand with a workspace; 0 if it has none
  bool processes;     // as in a job
  const char *hosts;  // likewise
  bool bootstraps;    // it makes the group itself, with self->job.options
  bool holds_on;      // a rank that fails keeps its group open, so the library must tell the others
  bool symmetric;     // failing the last rank is enough
} scenario;

// Defines a scenario, and the test that sweeps it. The arguments are fields of the struct.
#define SCENARIO(title, ...)                                                                      \
  static hetra_status play_##title(member *self);                                                 \
  static const scenario scenario_##title = {#title, play_##title, __VA_ARGS__};                   \
  __attribute__((constructor)) static void add_##title(void) { add_scenario(&scenario_##title); } \
  TEST(title) { sweep(&scenario_##title); }                                                       \
  static hetra_status play_##title(member *self __attribute__((unused)))

void add_scenario(const scenario *added);
void sweep(const scenario *chosen);

// Plays every scenario with nothing failing. is_reached then says which functions they tried.
void rehearse_all(void);
bool is_reached(const char *function);

// Makes a call of the library. If that fails, it checks that the status and the message are clear,
// and closes the rank's group as a program would. TRY then returns from the enclosing function.
#define TRIED(call) judge(__FILE__, __LINE__, #call, call, true)
#define TRY(call) HETRA_TRY(TRIED(call))

// The same for a call whose failure changes nothing, so it is made again before giving up.
#define STEP(call) HETRA_TRY(judge(__FILE__, __LINE__, #call, call, false) ? TRIED(call) : HETRA_OK)

hetra_status judge(const char *file, int line, const char *call, hetra_status status,
                   bool is_final);

// Whether this run's fault has struck yet, and whether a text gives it as the cause.
bool has_struck(void);
bool names_the_cause(const char *text);

// Declares a handle that is given up when its scope ends, with the fault still at work.
#define OWNED(type, name) type *name __attribute__((cleanup(drop_##type))) = NULL

#define DROP_WITH(type, release) \
  static inline void drop_##type(type **handle) { release(*handle); }

// Its work may be using the scenario's variables.
static inline void finish_stream(hetra_stream *stream) {
  if (stream && hetra_stream_synchronize(stream) != HETRA_OK) assert_true(has_struck());
  hetra_stream_release(stream);
}

typedef char report;

DROP_WITH(hetra_checkpoint, hetra_checkpoint_release)
DROP_WITH(hetra_clique, hetra_clique_destroy)
DROP_WITH(hetra_event, hetra_event_release)
DROP_WITH(hetra_future, hetra_future_release)
DROP_WITH(hetra_future_table, hetra_future_table_destroy)
DROP_WITH(hetra_generator, hetra_generator_release)
DROP_WITH(hetra_graph, hetra_graph_release)
DROP_WITH(hetra_graph_builder, hetra_graph_builder_destroy)
DROP_WITH(hetra_group, hetra_group_release)
DROP_WITH(hetra_identity_cache, hetra_identity_cache_release)
DROP_WITH(hetra_peak_scope, hetra_peak_scope_end)
DROP_WITH(hetra_stream, finish_stream)
DROP_WITH(hetra_tensor, hetra_tensor_release)
DROP_WITH(hetra_workspace, hetra_workspace_release)
DROP_WITH(report, hetra_report_free)

static inline void drop_gate(gate **closed) { open_gate(*closed); }

// A stream that is held up until the gate opens or the scope ends, so that work after it is pending
// however the threads are scheduled.
#define HELD_STREAM(stream, closed)                                    \
  gate closed##_itself = 0;                                            \
  OWNED(hetra_stream, stream);                                         \
  gate *closed __attribute__((cleanup(drop_gate))) = &closed##_itself; \
  STEP(hetra_stream_create(hetra_cpu(0), 0, &stream));                 \
  STEP(hetra_stream_launch(stream, await_gate, closed))

// The view of an array of floats.
#define FLOATS(array) (&(hetra_view[]){hetra_view_1d(array, HETRA_F32, COUNT_OF(array))}[0])

#define assert_floats(array, ...) \
  assert_memory_equal(array, ((float[]){__VA_ARGS__}), sizeof((float[]){__VA_ARGS__}))

#endif
