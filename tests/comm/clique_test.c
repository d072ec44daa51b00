// One thread that makes and drives all the ranks.
#include "support/ranks.h"
#include "support/streams.h"

enum { MOST = 8 };

static hetra_status create(int32_t size, hetra_clique **clique) {
  hetra_device devices[MOST];
  FOR_EACH (device, devices) *device = hetra_cpu(0);
  return hetra_clique_create(size, devices, NULL, NULL, clique);
}

static hetra_clique *new_clique(int32_t size) {
  hetra_clique *clique;
  assert_ok(create(size, &clique));
  return clique;
}

static void check_fused(hetra_clique *clique, int32_t size, recipe from) {
  problem *problems[MOST];
  const hetra_fusion *fusions[MOST] = {0};
  for (int32_t rank = 0; rank < size; rank++) {
    problems[rank] = problem_create(from, rank, size);
    problems[rank]->fusion.output = NULL;
    fusions[rank] = &problems[rank]->fusion;
  }
  assert_ok(hetra_clique_all_reduce_fused(clique, fusions, NULL));
  for (int32_t rank = 0; rank < size; rank++)
    problem_finish(problems[rank], HETRA_PATTERN_RESIDUAL_RMS_NORM);
}

TEST(one_call_gives_every_rank_the_references_bits) {
  const int32_t sizes[] = {1, 2, 3, 4, 8};
  FOR_EACH (size, sizes) {
    hetra_clique *clique = new_clique(*size);
    FOR_EACH (dtype, arithmetic_dtypes) {
      check_fused(clique, *size, (recipe){*dtype, 3, 77});
      // qemu takes seconds over the reference for many ranks.
      check_fused(clique, *size,
                  (recipe){*dtype, EMULATED && *size > 2 ? 3 : 35, 2048, .aliasing = IN_PLACE});
    }
    hetra_clique_destroy(clique);
  }
}

typedef struct trio {
  int64_t values[3];
  hetra_view views[3];
} trio;

static void deal(trio *t) {
  for (int rank = 0; rank < 3; rank++) {
    t->values[rank] = rank + 2;
    t->views[rank] = hetra_view_1d(&t->values[rank], HETRA_I64, 1);
  }
}

static void assert_values(const trio *t, int64_t a, int64_t b, int64_t c) {
  assert_memory_equal(t->values, ((int64_t[]){a, b, c}), sizeof t->values);
}

static hetra_status add_ten_to_each(void *t) {
  FOR_EACH (value, ((trio *)t)->values) *value += 10;
  return HETRA_OK;
}

TEST(ranks_may_share_a_stream_and_keep_its_order_without_blocking_the_caller) {
  hetra_clique *clique = new_clique(3);
  hetra_stream *stream = new_stream(), *streams[] = {stream, stream, stream};
  trio t;
  deal(&t);
  gate closed = 0;
  block_until_open(stream, &closed);
  assert_ok(hetra_stream_launch(stream, add_ten_to_each, &t));
  assert_ok(hetra_clique_all_reduce(clique, t.views, t.views, HETRA_PRODUCT, streams));
  assert_ok(hetra_stream_launch(stream, add_ten_to_each, &t));
  hetra_clique_destroy(clique);
  open_gate(&closed);
  assert_ok(hetra_stream_synchronize(stream));
  assert_values(&t, 2194, 2194, 2194);
  hetra_stream_release(stream);
}

TEST(one_ranks_wrong_argument_stops_every_ranks_call_and_the_clique_goes_on) {
  hetra_clique *clique = new_clique(3);
  trio t;
  deal(&t);
  t.views[2].data = NULL;
  assert_invalid(hetra_clique_all_reduce(clique, t.views, t.views, HETRA_SUM, NULL),
                 "rank 2: ", "input");
  deal(&t);
  t.views[1].dtype = HETRA_U64;
  assert_invalid(hetra_clique_all_reduce(clique, t.views, t.views, HETRA_SUM, NULL),
                 "rank 1's call", "u64", "i64");
  assert_invalid(hetra_clique_all_reduce_fused(clique, (const hetra_fusion *[3]){0}, NULL),
                 "rank 0: ", "fusion");
  assert_values(&t, 2, 3, 4);
  deal(&t);
  assert_ok(hetra_clique_all_reduce(clique, t.views, t.views, HETRA_MAXIMUM, NULL));
  assert_values(&t, 4, 4, 4);
  hetra_clique_destroy(clique);
}

TEST(ranks_may_share_what_they_read_but_not_what_one_writes) {
  hetra_clique *clique = new_clique(2);
  float values[5] = {1, 1, 1, 1, 1};
  hetra_view views[COUNT_OF(values)];
  for (size_t i = 0; i < COUNT_OF(values); i++) views[i] = hetra_view_1d(&values[i], HETRA_F32, 1);
  assert_invalid(hetra_clique_all_reduce(clique, views, views + 1, HETRA_SUM, NULL),
                 "rank 1's input overlaps output of rank 0");

  hetra_norm norms[] = {{sizeof *norms, &views[1], &views[2], &views[1], &views[3]},
                        {sizeof *norms, &views[1], &views[2], &views[1], &views[4]}};
  hetra_fusion first = {sizeof first, views, .norm = &norms[0]};
  hetra_fusion second = {sizeof second, views, .norm = &norms[1]};
  const hetra_fusion *fusions[] = {&first, &second};
  assert_invalid(hetra_clique_all_reduce_fused(clique, fusions, NULL),
                 "rank 1's residual_in overlaps residual_out of rank 0");
  FOR_EACH (value, values) assert_true(*value == 1);
  norms[0].residual_out = norms[1].residual_out = NULL;
  assert_ok(hetra_clique_all_reduce_fused(clique, fusions, NULL));
  hetra_clique_destroy(clique);
}

TEST(a_failed_stream_or_a_closed_rank_fails_the_call_without_a_hang) {
  trio t;
  deal(&t);
  hetra_clique *clique = new_clique(3);
  hetra_stream *broken = new_stream(), *streams[] = {NULL, broken, NULL};
  assert_ok(hetra_stream_launch(broken, give_up, "the producer broke"));
  assert_fails(hetra_clique_all_reduce(clique, t.views, t.views, HETRA_SUM, streams),
               HETRA_ERROR_ABORTED, "the producer broke");
  hetra_stream_release(broken);
  hetra_clique_destroy(clique);

  clique = new_clique(3);
  hetra_group_close(hetra_clique_group(clique, 2));
  assert_fails(hetra_clique_all_reduce(clique, t.views, t.views, HETRA_SUM, NULL),
               HETRA_ERROR_PEER_LEFT, "rank 2");
  assert_values(&t, 2, 3, 4);
  hetra_clique_destroy(clique);
}

TEST(a_clique_that_cannot_form_says_why_and_leaves_nothing) {
  hetra_clique *clique = new_clique(2);
  assert_int_equal(hetra_group_rank(hetra_clique_group(clique, 1)), 1);
  assert_null(hetra_clique_group(clique, 2));
  assert_null(hetra_clique_workspace(clique, -1));
  hetra_clique_destroy(clique);

  int descriptors = count_entries("/proc/self/fd");
  hetra_device devices[] = {hetra_cpu(0), hetra_cpu(63)};
  assert_invalid(create(0, &clique), "size is 0");
  assert_int_not_equal(hetra_clique_create(2, devices, NULL, NULL, &clique), HETRA_OK);
  assert_contains(hetra_error_message(), "cpu:63");
  devices[1] = devices[0];
  hetra_group_options group = {sizeof group, .timeout_seconds = -5};
  assert_invalid(hetra_clique_create(2, devices, &group, NULL, &clique), "timeout_seconds");
  hetra_workspace_options workspace = {sizeof workspace, .max_tokens = -1, 8, HETRA_F32};
  assert_invalid(hetra_clique_create(2, devices, NULL, &workspace, &clique), "max_tokens");
  assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}
