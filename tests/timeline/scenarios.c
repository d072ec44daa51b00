// Small programs whose timelines python/test_timeline.py reads: timeline_scenarios SCENARIO
// [WORD...]
#include <fcntl.h>
#include <hetra/hetra.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

HETRA_API const char *__tsan_default_options(void);
const char *__tsan_default_options(void) {
  return "halt_on_error=1:atexit_sleep_ms=0:die_after_fork=0";
}

static void require(bool holds, int line) {
  if (holds) return;
  fprintf(stderr, "scenarios.c:%d failed; the last error is \"%s\"\n", line, hetra_error_message());
  _exit(1);
}

#define REQUIRE(condition) require(condition, __LINE__)
#define CHECK(call) REQUIRE((call) == HETRA_OK)

static const hetra_device cpu = {HETRA_DEVICE_CPU, 0};
static char **words;

static void range(const char *name) {
  hetra_trace_begin(name);
  hetra_trace_end();
}

static hetra_stream *stream_named(const char *name) {
  hetra_stream *stream;
  CHECK(hetra_stream_create(cpu, 0, &stream));
  CHECK(hetra_trace_name_stream(stream, name));
  return stream;
}

static bool file_holds(const char *text) {
  static char content[1 << 16];
  const char *path = getenv("HETRA_TRACE");
  int file = path ? open(path, O_RDONLY) : -1;
  ssize_t size = read(file, content, sizeof content);
  REQUIRE(size >= 0);
  close(file);
  return memmem(content, (size_t)size, text, strlen(text));
}

// Orders events with no guess at timing, and shows that they reach the file unprompted.
static hetra_status await_in_file(void *text) {
  while (!file_holds(text)) usleep(2000);
  return HETRA_OK;
}

static hetra_status draw_range(void *name) {
  range(name);
  return HETRA_OK;
}

static hetra_status fail(void *text) { return hetra_fail(HETRA_ERROR_ABORTED, "%s", (char *)text); }

// ---- Ranges

static void names(void) {
  hetra_stream *stream = stream_named(words[0]);
  for (char **word = words; *word; word++) {
    range(*word);
    CHECK(hetra_trace_stream_begin(stream, *word));
    memset(*word, '?', strlen(*word));
    CHECK(hetra_trace_stream_end(stream));
  }
  range(NULL);
  CHECK(hetra_trace_stream_begin(stream, NULL));
  CHECK(hetra_trace_stream_end(stream));
  CHECK(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

static hetra_status misuse_ranges(void *unused) {
  (void)unused;
  hetra_trace_end();
  hetra_trace_begin("left open");
  return HETRA_OK;
}

static void *leave_open(void *unused) {
  CHECK(hetra_trace_name_stream(NULL, "short-lived"));
  CHECK(misuse_ranges(unused));
  return NULL;
}

static void ranges(void) {
  hetra_trace_end();
  hetra_trace_begin("outer");
  CHECK(hetra_trace_stream_begin(NULL, "inner"));
  CHECK(hetra_stream_launch(NULL, misuse_ranges, NULL));
  CHECK(hetra_trace_stream_end(NULL));
  range("second");
  hetra_trace_end();
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, leave_open, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

// ---- Streams

static hetra_status check_largest(void *argument) {
  const unsigned char *bytes = argument;
  REQUIRE((uintptr_t)bytes % 16 == 0 && bytes[0] == 7 && bytes[HETRA_MAX_TASK_ARGUMENT - 1] == 9);
  return HETRA_OK;
}

static void finish_with_range(void *argument, hetra_status outcome) {
  REQUIRE(outcome == HETRA_OK && *(char *)argument == 7);
  range("finish");
}

static void work(void) {
  float from[6] = {1, 2, 3, 4, 5, 6}, to[6] = {0};
  hetra_view input = hetra_view_1d(from, HETRA_F32, 6), output = hetra_view_1d(to, HETRA_F32, 6);
  char largest[HETRA_MAX_TASK_ARGUMENT] = {7, [HETRA_MAX_TASK_ARGUMENT - 1] = 9};
  hetra_stream *stream = stream_named("compute");
  CHECK(hetra_trace_stream_end(stream));
  CHECK(hetra_trace_stream_begin(stream, "step"));
  CHECK(hetra_copy(&input, &output, stream));
  CHECK(hetra_stream_launch(stream, draw_range, "inside"));
  CHECK(hetra_stream_submit(stream, (hetra_task){check_largest, finish_with_range}, largest,
                            sizeof largest));
  CHECK(hetra_stream_launch(stream, fail, "out of \"luck\""));
  CHECK(hetra_stream_launch(stream, draw_range, "skipped"));
  CHECK(hetra_trace_stream_end(stream));
  REQUIRE(hetra_stream_synchronize(stream) == HETRA_ERROR_ABORTED && to[5] == 6);
  CHECK(hetra_copy(&output, &input, NULL));
  hetra_stream_release(stream);
}

// The producer's first record is held back until a stream, then the thread, is seen waiting.
static void events(void) {
  hetra_stream *producer = stream_named("producer"), *early = stream_named("early");
  hetra_stream *late = stream_named("late");
  hetra_event *event;
  CHECK(hetra_event_create(0, &event));
  char thread_waits[96];
  snprintf(thread_waits, sizeof thread_waits, "\"tid\":%d,\"cat\":\"wait\"", getpid());
  CHECK(hetra_stream_launch(producer, await_in_file, thread_waits));
  CHECK(hetra_event_record(event, producer));
  CHECK(hetra_stream_wait_event(early, event));
  CHECK(await_in_file("wait for event"));
  CHECK(hetra_stream_wait_event(NULL, event));
  CHECK(hetra_event_record(event, producer));
  CHECK(hetra_stream_wait_event(late, event));
  CHECK(hetra_stream_launch(NULL, draw_range, "after"));
  CHECK(hetra_event_synchronize(event));
  hetra_event_release(event);
  hetra_stream_release(producer);
  hetra_stream_release(early);
  hetra_stream_release(late);
  CHECK(hetra_device_synchronize(cpu));
}

static void inherited_failure(void) {
  hetra_stream *stream = stream_named("failing");
  CHECK(hetra_stream_launch(stream, fail, "upstream"));
  REQUIRE(hetra_stream_wait_stream(NULL, stream) == HETRA_ERROR_ABORTED);
  REQUIRE(strstr(hetra_error_message(), "upstream"));
  CHECK(hetra_stream_launch(NULL, draw_range, "carried on"));
  hetra_stream_release(stream);
}

static void memory(void) {
  hetra_allocator *allocator;
  hetra_allocation first, second;
  CHECK(hetra_device_allocator(cpu, &allocator));
  CHECK(hetra_allocate(allocator, 1024, NULL, &first));
  CHECK(hetra_allocate(allocator, 4096, NULL, &second));
  hetra_free(&first);
  hetra_free(&second);
  CHECK(hetra_memory_empty_cache(allocator));
}

// ---- Ranks

static void reduce(hetra_group *group) {
  hetra_workspace *workspace;
  float values[32] = {1};
  hetra_view view = hetra_view_1d(values, HETRA_F32, 32);
  CHECK(hetra_workspace_create(group, NULL, &workspace));
  hetra_fusion sum = {sizeof sum, .input = &view, .output = &view};
  CHECK(hetra_all_reduce_fused(workspace, &sum, NULL));
  REQUIRE(values[0] == (float)hetra_group_size(group));
  hetra_workspace_release(workspace);
}

static void late_rank(void) {
  hetra_group *group;
  CHECK(hetra_group_create(NULL, &group));
  if (hetra_group_rank(group) == 1) CHECK(await_in_file("wait for peers"));
  CHECK(hetra_barrier(group, NULL));
  reduce(group);
  hetra_group_release(group);
  _exit(0);
}

static void late_sender(void) {
  hetra_group *group;
  float values[4] = {0};
  hetra_view view = hetra_view_1d(values, HETRA_F32, 4);
  hetra_stream *stream = stream_named("transfers");
  CHECK(hetra_group_create(NULL, &group));
  if (hetra_group_rank(group) == 1) {
    CHECK(await_in_file("wait for peer"));
    CHECK(hetra_send(group, &view, 0, 5, stream));
  } else {
    CHECK(hetra_receive(group, &view, 1, 5, NULL, stream));
  }
  CHECK(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
  hetra_group_release(group);
}

static void killed_rank(void) {
  hetra_group *group;
  CHECK(hetra_group_create(NULL, &group));
  reduce(group);
  if (hetra_group_rank(group) == 1) {
    hetra_trace_begin("doomed");
    CHECK(await_in_file("doomed"));
    raise(SIGKILL);
  }
  REQUIRE(hetra_barrier(group, NULL) == HETRA_ERROR_PEER_DIED);
  hetra_group_release(group);
}

static void *be_rank(void *rank) {
  hetra_group_id id;
  hetra_group *group;
  CHECK(hetra_group_id_from_name(words[0], &id));
  CHECK(hetra_group_create_with_id(&id, *(int32_t *)rank, 2, NULL, &group));
  reduce(group);
  hetra_group_release(group);
  return NULL;
}

static void thread_ranks(void) {
  pthread_t thread;
  int32_t ranks[] = {0, 1};
  REQUIRE(pthread_create(&thread, NULL, be_rank, &ranks[1]) == 0);
  be_rank(&ranks[0]);
  REQUIRE(pthread_join(thread, NULL) == 0);
}

// ---- The file

static void one_range(void) {
  REQUIRE(chdir("/") == 0);
  range(words[0]);
  printf("%s\n", hetra_trace_enabled() ? "on" : "off");
}

static void *draw_many(void *count) {
  for (long i = 0; i != *(long *)count; i++) range("many \"ranges\"");
  return NULL;
}

static long resident_pages(void) {
  char text[128] = "", *rest;
  int file = open("/proc/self/statm", O_RDONLY);
  REQUIRE(read(file, text, sizeof text - 1) > 0 && strtol(text, &rest, 10) > 0);
  close(file);
  return strtol(rest, NULL, 10);
}

// Two threads draw so many each, or for ever if that is -1. Prints by how many pages memory grew.
static void flood(void) {
  long count = strtol(words[0], NULL, 10);
  long before = resident_pages();
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, draw_many, &count) == 0);
  draw_many(&count);
  REQUIRE(pthread_join(thread, NULL) == 0);
  printf("%ld\n", resident_pages() - before);
}

static hetra_status fork_here(void *child) {
  hetra_trace_begin("around the fork");
  *(pid_t *)child = fork();
  hetra_trace_end();
  return HETRA_OK;
}

static void forks(void) {
  pid_t child;
  int status;
  CHECK(hetra_stream_launch(NULL, fork_here, &child));
  range(child ? "parent" : "child");
  long count = 3000;
  draw_many(&count);
  if (!child) {
    hetra_trace_flush();
    _exit(0);
  }
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void closes_descriptors(void) {
  REQUIRE(hetra_trace_enabled());
  int own = open(words[0], O_RDWR);
  for (int number = STDERR_FILENO + 1; number < 32; number++) REQUIRE(dup2(own, number) == number);
  range("lost");
}

int main(int count, char **arguments) {
#define SCENARIO(function) \
  { #function, function }
  static const struct {
    const char *name;
    void (*play)(void);
  } scenarios[] = {SCENARIO(names),
                   SCENARIO(ranges),
                   SCENARIO(work),
                   SCENARIO(events),
                   SCENARIO(inherited_failure),
                   SCENARIO(memory),
                   SCENARIO(late_rank),
                   SCENARIO(late_sender),
                   SCENARIO(killed_rank),
                   SCENARIO(thread_ranks),
                   SCENARIO(one_range),
                   SCENARIO(flood),
                   SCENARIO(forks),
                   SCENARIO(closes_descriptors)};
  alarm(100);
  for (size_t i = 0; count > 1 && i < sizeof scenarios / sizeof *scenarios; i++) {
    if (strcmp(arguments[1], scenarios[i].name) != 0) continue;
    words = arguments + 2;
    scenarios[i].play();
    return 0;
  }
  fprintf(stderr, "there is no such scenario\n");
  return 2;
}
