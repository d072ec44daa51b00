// The planner, with a target that only records: views here are far larger than any memory.
#include "kernels/plan.h"

#include <stdalign.h>

#include "support/test.h"

typedef struct record {
  int count;
  hetra_gpu_launch last;
  int64_t elements;  // of fills
  int64_t end;       // of the last fill, in bytes
} record;

static uintptr_t address_of(void *buffer) { return (uintptr_t)buffer; }

static hetra_status note(void *stream, const hetra_gpu_launch *launch) {
  record *seen = stream;
  seen->count++;
  seen->last = *launch;
  assert_true((uint64_t)launch->groups * launch->group_size <= INT32_MAX);
  assert_in_range(launch->local_bytes, 1, 48 << 10);
  if (launch->entry != HETRA_GPU_fill) return HETRA_OK;
  const hetra_gpu_fill *fill = launch->parameters;
  assert_true((uint64_t)launch->groups * launch->group_size >= fill->box.total);
  seen->elements += fill->box.length * (fill->box.total / fill->box.items[0]);
  seen->end = fill->output.offset + fill->box.length * fill->output.strides[0];
  return HETRA_OK;
}

static const hetra_gpu_target target = {128, 1024, 48 << 10, .address_of = address_of,
                                        .launch = note};
static alignas(16) char memory[32];

static record plan(hetra_kernel kernel) {
  record seen = {0};
  assert_ok(hetra_gpu_plan(&target, &kernel, &seen, NULL));
  return seen;
}

TEST(a_view_too_large_for_one_grid_is_covered_once) {
  for (int misaligned = 0; misaligned < 2; misaligned++) {
    int64_t length = (INT64_C(5) << 33) + 3;
    hetra_view line = hetra_view_1d(memory + misaligned, HETRA_U8, length);
    record seen = plan((hetra_kernel){HETRA_KERNEL_FILL, .generate = {&line}});
    assert_int_equal(seen.count, misaligned ? 41 : 3);
    assert_int_equal(seen.elements, length);
    assert_int_equal(seen.end, length);
  }
}

TEST(the_shortest_dimensions_are_those_left_to_the_host) {
  hetra_view view = hetra_view_dense(memory, HETRA_F32, 6, (int64_t[]){90, 2, 80, 3, 70, 5});
  for (int i = 4; i >= 0; i--) view.strides[i] = view.strides[i + 1] * 100;
  record seen = plan((hetra_kernel){HETRA_KERNEL_FILL, .generate = {&view}});
  assert_int_equal(seen.count, 2 * 3);
  assert_int_equal(seen.elements, 90 * 2 * 80 * 3 * 70 * 5);
}

static hetra_gpu_launch plan_norm(char *data, int64_t tokens, int64_t length) {
  hetra_view rows = hetra_view_2d(data, HETRA_BF16, tokens, length);
  hetra_view gamma = hetra_view_1d(memory, HETRA_BF16, length);
  record seen =
      plan((hetra_kernel){HETRA_KERNEL_ADD_RMS_NORM, .norm = {&rows, &rows, &gamma, &rows, &rows}});
  assert_int_equal(seen.count, 1);
  assert_int_equal(seen.last.groups, tokens);
  return seen.last;
}

TEST(a_models_rows_take_the_wide_kernel_and_a_group_that_follows_their_length) {
  static const int64_t lengths[][2] = {{576, 128}, {4096, 512}, {7168, 1024}, {18432, 1024}};
  for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
    hetra_gpu_launch wide = plan_norm(memory, 2048, lengths[i][0]);
    hetra_gpu_launch narrow = plan_norm(memory + 2, 1, lengths[i][0]);
    assert_int_equal(wide.entry, HETRA_GPU_norm_bf16);
    assert_int_equal(narrow.entry, HETRA_GPU_norm_any);
    assert_int_equal(wide.group_size, lengths[i][1]);
    assert_int_equal(narrow.group_size, lengths[i][1]);
  }
  assert_int_equal(plan_norm(memory, 1, 32768).entry, HETRA_GPU_norm_any);
  assert_int_equal(plan_norm(memory, 1, INT32_MAX).entry, HETRA_GPU_norm_any);
}

TEST(what_a_device_cannot_do_is_refused_before_any_launch) {
  record seen = {0};
  hetra_view line = hetra_view_1d(memory, HETRA_F64, 4);
  hetra_kernel kernel = {HETRA_KERNEL_REDUCE, .reduce = {&line, &line}};
  assert_fails(hetra_gpu_plan(&target, &kernel, &seen, NULL), HETRA_ERROR_UNSUPPORTED,
               "reduce in f64");
  line.dtype = HETRA_F32;
  kernel.terms = (hetra_term[]){{memory}, {0}, {memory + 16}};
  kernel.term_count = 3;
  assert_fails(hetra_gpu_plan(&target, &kernel, &seen, NULL), HETRA_ERROR_UNSUPPORTED, "term 2");
  kernel.term_count = 65;
  assert_fails(hetra_gpu_plan(&target, &kernel, &seen, NULL), HETRA_ERROR_UNSUPPORTED, "65 terms");
  line.shape[0] = INT64_C(1) << 31;
  kernel = (hetra_kernel){HETRA_KERNEL_ADD_RMS_NORM, .norm = {&line, NULL, &line, NULL, &line}};
  assert_fails(hetra_gpu_plan(&target, &kernel, &seen, NULL), HETRA_ERROR_UNSUPPORTED,
               "2147483648");
  assert_int_equal(seen.count, 0);
}
