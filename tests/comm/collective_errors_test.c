// How collectives refuse their arguments, and how they fail together.
#include "support/mock_backend.h"
#include "support/operators.h"
#include "support/ranks.h"

#define COUNTS(...) ((const int64_t[]){__VA_ARGS__})

// These are made by rank 1 of two. `out` is i32[2, 6].
static void refuse_reductions(hetra_group *group, const hetra_view *out) {
  int64_t memory[24] = {0};
  hetra_view in = hetra_view_2d(memory, HETRA_I32, 2, 6),
             flat = hetra_view_1d(memory, HETRA_I32, 12);
  assert_invalid(hetra_all_reduce(group, &in, out, (hetra_operator)8, NULL), "combiner is 8");
  assert_invalid(hetra_all_reduce(group, NULL, out, HETRA_SUM, NULL), "input is missing");
  assert_invalid(hetra_all_reduce(group, &flat, out, HETRA_SUM, NULL), "output", "i32[12]");
  assert_invalid(hetra_reduce(group, &in, NULL, HETRA_SUM, 1, NULL), "output is missing");
  assert_invalid(hetra_reduce(group, &in, out, HETRA_SUM, 2, NULL), "root is 2");
  assert_invalid(hetra_reduce_scatter(group, &in, out, HETRA_SUM, NULL), "output", "6 elements");
  assert_invalid(hetra_reduce_scatter_uneven(group, &in, NULL, out, HETRA_SUM, NULL), "counts");
  assert_invalid(hetra_reduce_scatter_uneven(group, &in, COUNTS(12, 0), out, HETRA_SUM, NULL),
                 "output", "0 elements");
  for (in.dtype = HETRA_F32; in.dtype <= HETRA_E2M1X2; in.dtype++) {
    for (hetra_operator combiner = HETRA_SUM; combiner <= HETRA_BIT_XOR; combiner++) {
      if (operator_is_defined(combiner, in.dtype)) continue;
      assert_invalid(hetra_all_reduce(group, &in, &in, combiner, NULL), "combiner",
                     hetra_dtype_name(in.dtype));
      assert_invalid(hetra_reduce(group, &in, NULL, combiner, 0, NULL), "combiner");
      assert_invalid(hetra_reduce_scatter(group, &in, out, combiner, NULL), "combiner");
    }
  }
}

static void refuse_sizes(hetra_group *group, const hetra_view *out) {
  int32_t memory[12] = {0};
  hetra_view in = hetra_view_1d(memory, HETRA_I32, 5);
  assert_invalid(hetra_broadcast(group, out, -1, NULL), "root is -1");
  assert_invalid(hetra_broadcast(group, NULL, 0, NULL), "buffer");
  assert_invalid(hetra_all_gather(group, &in, out, NULL), "i32[2, 6]", "i32[5]");
  assert_invalid(hetra_gather(group, &in, NULL, 1, NULL), "output is missing");
  assert_invalid(hetra_scatter(group, NULL, out, 1, NULL), "input is missing");
  assert_invalid(hetra_scatter(group, &in, out, 1, NULL), "input is i32[5]", "2 equal parts");
  assert_invalid(hetra_all_gather_uneven(group, &in, out, COUNTS(6, 5), NULL),
                 "counts add up to 11", "output is i32[2, 6]");
  assert_invalid(hetra_all_to_all_uneven(group, &in, COUNTS(-1, 6), out, COUNTS(6, 6), NULL),
                 "input_counts[0] is -1");
  assert_invalid(hetra_all_to_all_uneven(group, &in, COUNTS(2, 3), out, COUNTS(1, INT64_MAX), NULL),
                 "output_counts[1]");
  assert_invalid(hetra_all_to_all_uneven(group, &in, COUNTS(2, 3), out, NULL, NULL),
                 "output_counts is NULL");
  in.shape[0] = 6;
  assert_invalid(hetra_all_to_all(group, &in, out, NULL), "output is i32[2, 6]", "i32[6]");
  in.dtype = HETRA_U32;
  assert_invalid(hetra_all_gather(group, &in, out, NULL), "i32[2, 6]", "u32[6]");
}

static void refuse_places(hetra_group *group, const buffer *data) {
  const hetra_view *whole = &data->view;
  hetra_view view = hetra_view_1d(buffer_element(data, 0), HETRA_I32, 6);  // rank 0's part
  assert_invalid(hetra_all_gather(group, &view, whole, NULL), "output overlaps input");
  assert_invalid(hetra_reduce_scatter(group, whole, &view, HETRA_SUM, NULL), "overlaps");
  assert_invalid(hetra_all_to_all_uneven(group, whole, COUNTS(6, 6), whole, COUNTS(6, 6), NULL),
                 "output overlaps input");
  view.strides[0] = 0;
  assert_invalid(hetra_broadcast(group, &view, 0, NULL), "buffer", "overlap");
  view = *whole;
  view.device = mock_register(mock_table("mock"), 0);
  assert_invalid(hetra_all_to_all(group, whole, &view, NULL), "output is on mock:0");
}

static void one_rank_is_refused(member *self) {
  if (self->rank == 1) {
    buffer data = buffer_create(HETRA_I32, 2, 6, DENSE);
    refuse_reductions(self->group, &data.view);
    refuse_sizes(self->group, &data.view);
    refuse_places(self->group, &data);
    assert_buffer_untouched(&data);
    buffer_destroy(&data);
  }
  assert_group_works(self->group);
}

TEST(a_refused_call_names_its_argument_writes_nothing_and_does_not_count) {
  run_threads(2, one_rank_is_refused);
}

// ---- Failing together

// What the last of three ranks changes, and the words with which all are told.
static const char *const quarrels[][3] = {
    {"all-reduce of i32[1, 2] by maximum", "all-reduce of i32[1, 2] by product"},
    {"reduce of i32[1, 2] to rank 1", "reduce of i32[1, 2] to rank 0"},
    {"reduce-scatter of i32[1, 2] by bitwise or", "reduce-scatter of i32[1, 2] by minimum"},
    {"gather of i32[1, 2] to rank 1", "gather of i32[1, 2] to rank 0"},
    {"scatter of i32[1, 2] from rank 1", "scatter of i32[1, 2] from rank 0"},
    {"all-to-all of i32[1, 3]", "all-to-all of i32[1, 6]"},
    {"all-to-all of i32 in uneven parts", "all-to-all of i32[1, 6]"},
    {"rank 2 sends 3 elements to rank 0, which expects 2", "all-to-all"},
    {"rank 2 sends 1 elements to rank 2, which expects 2", "all-to-all"},
    {"rank 0 sends 2 elements to rank 2, which expects 4", "all-gather"},
    {"rank 2 sends", "which expects 2", "reduce-scatter"},
    {"called split", "called barrier"},
};

static hetra_status quarrel(hetra_group *group, size_t number, bool odd) {
  int32_t memory[2][6] = {{0}};
  hetra_view in = hetra_view_1d(memory[0], HETRA_I32, 6), part = in, out = in;
  part.shape[0] = 2;
  out.data = memory[1];
  const int64_t *even = COUNTS(2, 2, 2);
  hetra_group *child;
  switch (number) {
    case 0: return hetra_all_reduce(group, &part, &part, odd ? HETRA_MAXIMUM : HETRA_PRODUCT, NULL);
    case 1: return hetra_reduce(group, &part, &part, HETRA_SUM, odd, NULL);
    case 2:
      return hetra_reduce_scatter(group, &out, &part, odd ? HETRA_BIT_OR : HETRA_MINIMUM, NULL);
    case 3: return hetra_gather(group, &part, &out, odd, NULL);
    case 4: return hetra_scatter(group, &out, &part, odd, NULL);
    case 5: in.shape[0] = odd ? 3 : 6; return hetra_all_to_all(group, &in, &in, NULL);
    case 6:
      return odd ? hetra_all_to_all_uneven(group, &in, even, &out, even, NULL)
                 : hetra_all_to_all(group, &in, &out, NULL);
    case 7:
      in.shape[0] = odd ? 5 : 4;
      out.shape[0] = odd ? 0 : 6;
      return hetra_all_to_all_uneven(group, &in, COUNTS(2 + odd, 2, 0), &out,
                                     odd ? COUNTS(0, 0, 0) : even, NULL);
    case 8:
      in.shape[0] -= odd;
      return hetra_all_to_all_uneven(group, &in, COUNTS(2, 2, 2 - odd), &out, even, NULL);
    case 9: return hetra_all_gather_uneven(group, &part, &out, odd ? COUNTS(4, 0, 2) : even, NULL);
    case 10:
      return hetra_reduce_scatter_uneven(group, &out, odd ? COUNTS(1, 3, 2) : even, &part,
                                         HETRA_SUM, NULL);
    default: return odd ? hetra_barrier(group, NULL) : hetra_group_split(group, 0, 0, NULL, &child);
  }
}

static void disagree(member *self) {
  size_t number = *(size_t *)self->context;
  trying("quarrel %zu on rank %d", number, self->rank);
  const char *const *words = quarrels[number];
  assert_fails(quarrel(self->group, number, self->rank == 2), HETRA_ERROR_MISMATCH, words[0],
               words[1], words[2]);
}

TEST(ranks_that_disagree_all_fail_with_both_sides_of_the_story) {
  for (size_t number = 0; number < COUNT_OF(quarrels); number++) {
    run_ranks((job){disagree, 3, .context = &number});
  }
}

typedef struct desertion {
  size_t number;
  atomic_int waits;
} desertion;

static bool count_wait(void *waits) {
  atomic_fetch_add((atomic_int *)waits, 1);
  return false;
}

// The last rank aborts once another is known to be waiting inside the call.
static void abort_the_call(member *self) {
  desertion *plan = self->context;
  plain_barrier(self);
  if (self->rank < 2) {
    assert_fails(quarrel(self->group, plan->number, false), HETRA_ERROR_ABORTED, "rank 2",
                 "enough");
  } else {
    await_count(&plan->waits, atomic_load(&plan->waits) + 1);
    hetra_group_abort(self->group, "enough");
  }
}

TEST(an_abort_ends_each_collective) {
  for (size_t number = 0; number < COUNT_OF(quarrels); number++) {
    desertion plan = {number};
    run_ranks((job){abort_the_call, 3, .context = &plan,
                    .options = {.interrupt = count_wait, .interrupt_context = &plan.waits}});
  }
}
