// Several CPU devices, their nodes, and what they report.
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

// Files that the library is shown in place of the machine's, by the ends of their paths.
static struct pretence {
  const char *ending;
  char text[64];
} pretences[8];

static void pretend(const char *ending, const char *text) {
  struct pretence *unused = pretences;
  while (unused->ending) unused++;
  unused->ending = ending;
  snprintf(unused->text, sizeof unused->text, "%s\n", text);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
FILE *fopen(const char *path, const char *mode) {
  for (struct pretence *each = pretences; each->ending; each++) {
    const char *found = strstr(path, each->ending);
    if (found && !strcmp(found, each->ending)) return fmemopen(each->text, strlen(each->text), "r");
  }
  return ((FILE * (*)(const char *, const char *)) dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

static hetra_status read_affinity(void *cpus) {
  assert_int_equal(sched_getaffinity(0, sizeof(cpu_set_t), cpus), 0);
  return HETRA_OK;
}

// Nodes 0 and 1000 get one CPU each, and node 999 has none that may be used.
static void pretend_two_nodes(size_t cpus[2]) {
  if (confine_to_cpus(2) < 2) skip_because("it takes two CPUs");
  cpu_set_t usable;
  read_affinity(&usable);
  for (size_t cpu = 0, found = 0; found < 2; cpu++) {
    if (CPU_ISSET(cpu, &usable)) cpus[found++] = cpu;
  }
  pretend("/node/online", "0,999-1000");
  pretend("/node0/cpulist", FORMATTED("0-%zu", cpus[0]));
  pretend("/node999/cpulist", "2040-2047");
  pretend("/node1000/cpulist", FORMATTED("%zu,2000", cpus[1]));
}

static cpu_set_t cpus_of_a_worker_on(hetra_device device) {
  hetra_stream *stream;
  cpu_set_t cpus;
  assert_ok(hetra_stream_create(device, 0, &stream));
  assert_ok(hetra_stream_launch(stream, read_affinity, &cpus));
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
  return cpus;
}

static hetra_device_properties properties_of(hetra_device device) {
  hetra_device_properties properties = {.struct_size = sizeof properties};
  assert_ok(hetra_device_get_properties(device, &properties));
  return properties;
}

TEST(each_node_with_usable_cpus_is_a_device_whose_workers_stay_there) {
  size_t cpus[2];
  pretend_two_nodes(cpus);
  assert_int_equal(hetra_device_count(HETRA_DEVICE_CPU), 2);
  for (int32_t i = 0; i < 2; i++) {
    cpu_set_t worker = cpus_of_a_worker_on(hetra_cpu(i));
    assert_true(CPU_COUNT(&worker) == 1 && CPU_ISSET(cpus[i], &worker));
    assert_int_equal(properties_of(hetra_cpu(i)).core_count, 1);
  }
  assert_int_equal(confine_to_cpus(2), 2);  // the caller is never rebound
}

TEST(configured_devices_take_the_nodes_in_turn) {
  size_t cpus[2];
  pretend_two_nodes(cpus);
  setenv("HETRA_CPU_DEVICES", "5", 1);
  assert_int_equal(hetra_device_count(HETRA_DEVICE_CPU), 5);
  cpu_set_t worker = cpus_of_a_worker_on(hetra_cpu(3));
  assert_true(CPU_COUNT(&worker) == 1 && CPU_ISSET(cpus[1], &worker));
}

static int occurrences(const char *text, const char *word) {
  int count = 0;
  for (; (text = strstr(text, word)); text++) count++;
  return count;
}

TEST(a_refusal_to_bind_memory_or_a_worker_warns_once_and_the_device_works) {
  size_t cpus[2];
  pretend_two_nodes(cpus);
  refuse_system_call(SYS_sched_setaffinity, EPERM);
  capture_standard_error();
  hetra_tensor *tensors[2];
  FOR_EACH (tensor, tensors) {
    assert_ok(hetra_tensor_create(hetra_cpu(1), HETRA_U8, 1, (int64_t[]){16 << 20}, tensor));
    memset(hetra_tensor_view(*tensor)->data, 1, 16 << 20);
    cpu_set_t worker = cpus_of_a_worker_on(hetra_cpu(1));
    assert_int_equal(CPU_COUNT(&worker), 2);
  }
  const char *warnings = captured_standard_error();
  assert_int_equal(occurrences(warnings, "memory to NUMA node 1000"), 1);
  assert_int_equal(occurrences(warnings, "worker to NUMA node 1000"), 1);
  FOR_EACH (tensor, tensors) hetra_tensor_release(*tensor);
}

static void try_device_count(void *text) {
  setenv("HETRA_CPU_DEVICES", text, 1);
  capture_standard_error();
  assert_true(hetra_device_count(HETRA_DEVICE_CPU) > 0);
  assert_contains(captured_standard_error(), "HETRA_CPU_DEVICES", text);
  hetra_stream *stream;
  hetra_device_properties properties = {.struct_size = sizeof properties};
  assert_invalid(hetra_default_stream(hetra_cpu(0), &stream), "HETRA_CPU_DEVICES", text, "1 to 64");
  assert_invalid(hetra_device_get_properties(hetra_cpu(0), &properties), "HETRA_CPU_DEVICES");
}

TEST(a_bad_number_of_devices_is_quoted_by_each_use) {
  char *texts[] = {"0", "65", "-1", "two", "2x"};
  FOR_EACH (text, texts) assert_process_succeeds(start_process(try_device_count, *text));
}

TEST(using_only_the_second_device_inside_a_guard_never_starts_the_first) {
  setenv("HETRA_CPU_DEVICES", "2", 1);
  {
    HETRA_SCOPED_DEVICE_GUARD(guard);
    assert_ok(hetra_device_guard_enter(&guard, hetra_cpu(1)));
    hetra_tensor *tensor;
    hetra_stream *side;
    hetra_group *group;
    atomic_int ran = 0;
    assert_ok(hetra_tensor_create(hetra_current_device(), HETRA_F32, 1, (int64_t[]){8}, &tensor));
    assert_ok(hetra_pool_stream(hetra_current_device(), 0, &side));
    assert_ok(hetra_stream_launch(side, increment, &ran));
    assert_ok(hetra_view_record_stream(hetra_tensor_view(tensor), side));
    assert_ok(hetra_stream_wait_stream(NULL, side));
    assert_ok(hetra_group_create(NULL, &group));
    assert_ok(hetra_barrier(group, NULL));
    assert_int_equal(ran, 1);
    hetra_group_release(group);
    hetra_tensor_release(tensor);
  }
  int32_t percent = -1;
  assert_ok(hetra_device_utilization(hetra_current_device(), &percent));
  assert_int_equal(percent, 0);
  assert_true(hetra_device_is_started(hetra_cpu(1)));
  assert_false(hetra_device_is_started(hetra_cpu(0)));
}

TEST(the_cpu_reports_its_capability_and_every_dtype) {
  hetra_device_properties properties = properties_of(hetra_cpu(0));
  for (int dtype = HETRA_F32; dtype <= HETRA_BOOL; dtype++) {
    assert_true(properties.dtypes >> dtype & 1);
  }
  assert_false(properties.dtypes & 1);
#if defined(__x86_64__)
  assert_in_range(properties.capability_major, 1, 4);
  assert_int_equal(properties.capability_major >= 3, !!__builtin_cpu_supports("avx2"));
#else
  assert_int_equal(properties.capability_major, 8);
#endif
}

TEST(total_and_free_memory_stay_within_the_cgroups_limit) {
  pretend("/proc/self/cgroup", "0::/");
  pretend("/proc/self/mountinfo", "30 1 0:26 / /nowhere rw - cgroup2 cgroup2 rw");
  int64_t bytes = 0;
  assert_ok(hetra_device_free_memory(hetra_cpu(0), &bytes));
  assert_in_range(bytes, 3000001, properties_of(hetra_cpu(0)).total_memory);
  pretend("/memory.max", "3000000");
  pretend("/memory.current", "1000000");
  assert_int_equal(properties_of(hetra_cpu(0)).total_memory, 3000000);
  assert_ok(hetra_device_free_memory(hetra_cpu(0), &bytes));
  assert_int_equal(bytes, 2000000);
}

static int32_t utilization(int32_t device) {
  int32_t percent = -1;
  assert_ok(hetra_device_utilization(hetra_cpu(device), &percent));
  return percent;
}

#define TWO_PERIODS 0.21

static hetra_status stay_until_told(void *stage) {
  increment(stage);
  await_count(stage, 2);
  return HETRA_OK;
}

TEST(utilisation_sees_work_that_began_before_the_first_question_but_not_waiting) {
  setenv("HETRA_CPU_DEVICES", "2", 1);
  hetra_stream *busy = new_stream(), *waiting;
  atomic_int stage = 0;
  assert_ok(hetra_stream_create(hetra_cpu(1), 0, &waiting));
  assert_ok(hetra_stream_launch(busy, stay_until_told, &stage));
  assert_ok(hetra_stream_wait_stream(waiting, busy));
  await_count(&stage, 1);
  assert_int_equal(utilization(0), 100);
  assert_int_equal(utilization(1), 0);
  stage++;
  assert_ok(hetra_stream_synchronize(waiting));
  sleep_for(TWO_PERIODS);
  assert_int_equal(utilization(0), 0);
  hetra_stream_release(busy);
  hetra_stream_release(waiting);
}

static hetra_status ask_after_two_periods(void *percent) {
  sleep_for(TWO_PERIODS);
  *(int32_t *)percent = utilization(0);
  return HETRA_OK;
}

TEST(utilisation_counts_inline_work_and_overlapping_work_once) {
  hetra_stream *other = new_stream();
  int32_t alone, together;
  gate closed = 0;
  assert_int_equal(utilization(0), 0);
  assert_ok(hetra_stream_launch(NULL, ask_after_two_periods, &alone));
  block_until_open(other, &closed);
  assert_ok(hetra_stream_launch(NULL, ask_after_two_periods, &together));
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(other));
  assert_true(alone == 100 && together == 100);
  hetra_stream_release(other);
}

typedef struct early_rank {
  hetra_group_id id;
  atomic_int is_calling, is_waiting;
} early_rank;

static bool note_waiting(void *context) {
  early_rank *self = context;
  if (self->is_calling) self->is_waiting = 1;
  return false;
}

static void *wait_in_a_barrier(void *context) {
  early_rank *self = context;
  hetra_group_options options = {sizeof options, .interrupt = note_waiting,
                                 .interrupt_context = self};
  hetra_group *group;
  assert_ok(hetra_group_create_with_id(&self->id, 1, 2, &options, &group));
  self->is_calling = 1;
  assert_ok(hetra_barrier(group, NULL));
  hetra_group_release(group);
  return NULL;
}

TEST(utilisation_counts_a_collective_on_the_inline_stream) {
  early_rank other = {0};
  hetra_group *group;
  pthread_t thread;
  assert_ok(hetra_group_id_create(&other.id));
  assert_int_equal(pthread_create(&thread, NULL, wait_in_a_barrier, &other), 0);
  assert_ok(hetra_group_create_with_id(&other.id, 0, 2, NULL, &group));
  await_count(&other.is_waiting, 1);
  assert_int_equal(utilization(0), 100);
  assert_ok(hetra_barrier(group, NULL));
  assert_int_equal(pthread_join(thread, NULL), 0);
  hetra_group_release(group);
}

static hetra_status nap(void *seconds) {
  double start = wall_seconds();
  sleep_for(0.001);
  *(double *)seconds += wall_seconds() - start;
  return HETRA_OK;
}

// A stall can spoil any one period, so it is enough that one of many agrees with our own clock.
TEST(utilisation_is_the_share_of_the_time_that_work_ran) {
  assert_ok(hetra_stream_synchronize(NULL));
  assert_int_equal(utilization(0), 0);
  for (int attempt = 0; attempt < 50; attempt++) {
    double start = wall_seconds(), worked = 0;
    for (; wall_seconds() < start + TWO_PERIODS; sleep_for(0.003)) {
      assert_ok(hetra_stream_launch(NULL, nap, &worked));
    }
    int32_t expected = (int32_t)(100 * worked / (wall_seconds() - start));
    if (expected > 10 && expected < 45 && abs(utilization(0) - expected) <= 4) return;
  }
  fail_msg("the utilisation never came near the share that was measured here");
}

TEST(utilisation_is_unsupported_where_it_is_not_measured) {
  int32_t percent;
  assert_fails(hetra_device_utilization(mock_register(mock_table("mock"), 0), &percent),
               HETRA_ERROR_UNSUPPORTED, "mock", "utilisation");
  assert_invalid(hetra_device_utilization(hetra_cpu(0), NULL), "percent");
}
