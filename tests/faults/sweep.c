#include "faults/sweep.h"

#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/bootstrap/protocol.h"
#include "runtime/registry.h"
#include "support/allocations.h"

#define MAX_RANKS 3
#define WIDTH 12  // runs at once
#define TIMEOUT_SECONDS 60
#define SPARSEST_LASTING 16  // from this stride on, only single calls fail

// What a process still has once the scenario is over.
typedef struct holdings {
  int64_t blocks, mapped_bytes, descriptors;
} holdings;

// One run, shared with its processes.
typedef struct trial {
  fault fault;
  int64_t point;
  int32_t victim;
  pid_t process;
  atomic_bool excuses_waiting;
  atomic_int failed_ranks;
} trial;

static struct stage {
  trial trials[WIDTH];
  holdings expected[MAX_RANKS];  // from a run with no fault
  bool has_expectations;
  atomic_bool always_warns;  // as where a container forbids binding memory
  atomic_int reached_count;
  const char *reached[1 << 14];
} * stage;

static const scenario *scenarios[128];
static size_t scenario_count;
static bool is_rehearsal;

// Of this run.
static const scenario *subject;
static trial *run;
static mock_network *second_network;

static _Thread_local member *actor;

void add_scenario(const scenario *added) {
  assert_that(scenario_count < COUNT_OF(scenarios), "too many scenarios");
  scenarios[scenario_count++] = added;
}

// ---- Judging a failed call

bool has_struck(void) { return PEEK(run->fault.manner) != HARMLESS && PEEK(run->fault.error); }

bool names_the_cause(const char *text) {
  int error = PEEK(run->fault.error);
  const char *cause = error == ENOMEM        ? "memory"
                      : error == SHORT_WRITE ? "no room"
                                             : strerror(error);
  return error && strstr(text, cause);
}

static bool is_about_a_group(hetra_status status) {
  return status == HETRA_ERROR_ABORTED || status == HETRA_ERROR_PEER_DIED ||
         status == HETRA_ERROR_PEER_LEFT;
}

// The victim is told the cause. Its peers are told that, or at least which rank is in trouble.
static bool is_clear(hetra_status status, const char *message) {
  hetra_status usual =
      PEEK(run->fault.error) == ENOMEM ? HETRA_ERROR_OUT_OF_MEMORY : HETRA_ERROR_SYSTEM;
  bool fits = status == usual || (actor->size > 1 && is_about_a_group(status));
  if (status == HETRA_ERROR_INTERRUPTED) return run->excuses_waiting;
  if (actor->rank == run->victim) return fits && names_the_cause(message);
  fits |= status == HETRA_ERROR_MISMATCH;
  return fits && (strstr(message, "rank ") || names_the_cause(message));
}

hetra_status judge(const char *file, int line, const char *call, hetra_status status,
                   bool is_final) {
  if (is_rehearsal) {
    int place = BUMP(stage->reached_count, 1);
    assert_true(place < (int)COUNT_OF(stage->reached));
    stage->reached[place] = call;
  }
  if (status == HETRA_OK) return status;
  const char *message = hetra_error_message();
  if (!has_struck() || !is_clear(status, message)) {
    fail_at(file, line, "%s\n  gave rank %d %s \"%s\": %s", call, actor->rank,
            has_struck() ? "an unclear" : "for no reason", hetra_status_name(status), message);
  }
  if (is_final && !subject->holds_on) hetra_group_close(actor->group);
  return status;
}

// ---- One run

static void empty_caches(void) {
  for (hetra_device device = {0}; hetra_driver_find(device.type); device.type++) {
    for (device.index = 0; device.index < hetra_device_count(device.type); device.index++) {
      hetra_allocator *own, *pinned;
      assert_ok(hetra_device_allocator(device, &own));
      assert_ok(hetra_pinned_allocator(device, &pinned));
      assert_ok(hetra_memory_empty_cache(own));
      assert_ok(hetra_memory_empty_cache(pinned));
    }
  }
}

static void even_out_spare_futures(void) {
  hetra_future *futures[16];
  FOR_EACH (future, futures) assert_ok(hetra_future_resolved(NULL, future));
  FOR_EACH (future, futures) hetra_future_release(*future);
}

// The library keeps some things for good, so a leak is whatever a run with no fault does not have.
static void check_for_leaks(int32_t process) {
  // A cache may hold a stream, and a worker may hold memory.
  for (; !exposed_threads_have_ended(); sleep_for(2e-4)) empty_caches();
  empty_caches();
  even_out_spare_futures();
  int unclaimed = unclaimed_threads();
  assert_that(!unclaimed, "it leaked %d threads, neither joined nor detached", unclaimed);
  // A thread has a message only once it has failed.
  assert_invalid(hetra_fail(HETRA_ERROR_INVALID_ARGUMENT, "none"), "none");
  holdings now = {live_blocks(), live_mapped_bytes(),
                  count_entries("/proc/self/fd") - hetra_trace_enabled()};
  holdings *usual = &stage->expected[process];
  if (!stage->has_expectations) *usual = now;
  assert_that(memcmp(&now, usual, sizeof now) == 0,
              "it leaked %" PRId64 " blocks, %" PRId64 " mapped bytes and %" PRId64 " descriptors",
              now.blocks - usual->blocks, now.mapped_bytes - usual->mapped_bytes,
              now.descriptors - usual->descriptors);
  if (!stage->has_expectations && warnings.count) stage->always_warns = true;
  assert_that(!warnings.count || stage->always_warns || names_the_cause(warnings.first),
              "an unclear warning: %s", warnings.first);
}

// Stands in for the timeout, where the victim could not be expected to tell its peers.
static bool is_excused(void *unused) {
  (void)unused;
  return run->excuses_waiting;
}

// Likewise where ranks share an allocator, whose pending frees may be behind a collective.
static bool stops_waiting_for_frees(void *unused) {
  (void)unused;
  return subject->size > 1 && !subject->processes && has_struck();
}

static hetra_status act(member *self, fault *danger) {
  if (self->size > 1) plain_barrier(self);
  if (subject->size && !subject->bootstraps) {
    join_group(self);
    plain_barrier(self);
  }
  double start = wall_seconds();
  expose_to(danger);
  hetra_status status = subject->play(self);
  // Bad news is on offer for a limited time, which a rank on a busy machine may miss.
  bool was_slow = wall_seconds() - start >= hetra_seconds(hetra_bootstrap_grace);
  if (status != HETRA_OK && (was_slow || PEEK(danger->gags))) run->excuses_waiting = true;
  if (subject->holds_on) plain_barrier(self);
  leave_group(self);
  expose_to(NULL);
  if (self->size > 1) plain_barrier(self);
  return status;
}

static void take_part(member *self) {
  static fault harmless;  // rather than none, so that the rank's threads are watched
  actor = self;
  if (act(self, self->rank == run->victim ? &run->fault : &harmless) != HETRA_OK)
    run->failed_ranks++;
  POKE(run->fault.manner, HARMLESS);
  run->excuses_waiting = false;
  if (self->network) self->network = second_network;
  assert_ok(act(self, &harmless));
  if (subject->processes) check_for_leaks(self->rank);
}

static void perform(void *chosen) {
  run = chosen;
  signal(SIGALRM, SIG_DFL);
  alarm(TIMEOUT_SECONDS);
  hetra_memory_set_interrupt(stops_waiting_for_frees, NULL);
  if (subject->prepare) subject->prepare();
  if (subject->hosts) second_network = mock_network_create(subject->size, PROMPT);
  run_ranks((job){take_part, subject->size ? subject->size : 1, subject->processes,
                  .ungrouped = true, .hosts = subject->hosts,
                  .options = {.spin_seconds = HETRA_NO_SPIN, .interrupt = is_excused}});
  if (second_network) mock_network_keep_only(second_network, -1);
  if (!subject->processes) check_for_leaks(0);
  _exit(0);
}

// ---- Sweeping

typedef struct tally {
  int64_t points, errors;
} tally;

static trial *find_trial(pid_t process) {
  trial *each = stage->trials;
  while (each->process != process) assert_true(++each < stage->trials + WIDTH);
  return each;
}

static void launch(manner how, int32_t victim, int64_t point) {
  trial *next = find_trial(0);
  *next = (trial){{how, point, subject->counts_inquiries}, point, victim};
  next->process = start_process(perform, next);
}

// Waits for any run to end, and says whether its fault struck.
static bool conclude(manner how, tally *total) {
  static const char *const manners[] = {"", "failing once", "failing from then on", "interrupted"};
  int status;
  trial *last = find_trial(wait(&status));
  last->process = 0;
  const char *call = PEEK(last->fault.call);
  bool hung = WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM;
  assert_that(status == 0, "%s %s with call %" PRId64 " of rank %d (%s) %s", subject->name,
              hung ? "hung" : "failed", last->point, last->victim, call ? call : "none",
              manners[how]);
  total->points += call != NULL;
  total->errors += last->failed_ranks > 0;
  return call;
}

static void run_once(manner how, int32_t victim, int64_t point) {
  launch(how, victim, point);
  conclude(how, &(tally){0});
}

// Runs of a group are mostly asleep, so another starts whenever none has ended for a while.
static bool has_room(int running, int64_t stride) {
  if (running == 0) return true;
  if (running >= WIDTH / stride || subject->size < 2) return false;
  sleep_for(0.01);
  siginfo_t ended = {0};
  assert_int_equal(waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT), 0);
  return !ended.si_pid;
}

static void sweep_one_way(manner how, int32_t victim, int64_t stride, tally *total) {
  int running = 0;
  int64_t point = how == ONCE ? 1 : 1 + stride / 2;
  for (bool has_passed = false; !has_passed || running; running--) {
    for (; !has_passed && has_room(running, stride); running++, point += stride)
      launch(how, victim, point);
    has_passed |= !conclude(how, total);
  }
}

static void set_stage(const scenario *chosen) {
  if (!stage) stage = shared_zeroed(sizeof *stage);
  subject = chosen;
  assert_true(subject->size <= MAX_RANKS);
  stage->has_expectations = false;
  run_once(HARMLESS, 0, 0);
  stage->has_expectations = true;
}

void sweep(const scenario *chosen) {
  set_stage(chosen);
  int64_t stride = setting("FAULTS_STRIDE", USUAL_STRIDE);
  tally once = {0}, lasting = {0};
  int32_t last = chosen->size ? chosen->size - 1 : 0;
  for (int32_t victim = chosen->symmetric ? last : 0; victim <= last; victim++) {
    sweep_one_way(ONCE, victim, stride, &once);
    if (stride < SPARSEST_LASTING) sweep_one_way(LASTING, victim, stride, &lasting);
    for (int64_t half = 0; stride == 1 && half < 2; half++) run_once(INTERRUPTING, victim, half);
  }
  printf("%s: %" PRId64 " points; %" PRId64 " gave an error once, and %" PRId64 " from then on\n",
         chosen->name, once.points, once.errors, lasting.errors);
  assert_that(once.points > 0, "nothing in the scenario can fail");
}

void rehearse_all(void) {
  is_rehearsal = true;
  for (size_t i = 0; i < scenario_count; i++) set_stage(scenarios[i]);
}

bool is_reached(const char *function) {
  size_t length = strlen(function);
  for (int i = 0; i < stage->reached_count; i++) {
    const char *call = stage->reached[i];
    if (strncmp(call, function, length) == 0 && call[length] == '(') return true;
  }
  return false;
}
