// Barrier, broadcast and all-gather.
#include "support/mock_backend.h"
#include "support/ranks.h"

static void count_around_barriers(member *self) {
  atomic_int *reached = self->context;
  generator random = seeded((uint64_t)self->rank);
  for (int round = 1; round <= 300; round++) {
    if (random_between(&random, 0, 20) == 0) sleep_for(1e-3);
    atomic_fetch_add(&reached[round % 2], 1);
    assert_ok(hetra_barrier(self->group, NULL));
    assert_int_equal(reached[round % 2], (round + 1) / 2 * self->size);
  }
}

TEST(nobody_passes_a_barrier_before_everybody_has_reached_it) {
  const int32_t sizes[] = {1, 2, 5};
  FOR_EACH (size, sizes) {
    run_ranks((job){count_around_barriers, *size, .processes = true,
                    .context = shared_zeroed(2 * sizeof(atomic_int))});
  }
}

static void take_turns(member *self) {
  int *plain = self->context;
  for (int round = 0; round < 300; round++) {
    if (round % self->size == self->rank) assert_int_equal((*plain)++, round);
    assert_ok(hetra_barrier(self->group, NULL));
  }
}

TEST(a_barrier_orders_the_plain_writes_of_threads) {
  run_ranks((job){take_turns, 3, .context = &(int){0}});
}

// Elements `first` onwards of the buffer, and the bytes that `owner` has to offer.
static void fill(const buffer *target, int64_t first, int64_t count, int32_t owner) {
  generator random = seeded((uint64_t)owner);
  for (int64_t i = first; i < first + count; i++) {
    memcpy(buffer_element(target, i), &(uint64_t){random_bits(&random)},
           (size_t)hetra_dtype_size(target->view.dtype));
  }
}

static void expect(const buffer *target, int64_t first, int64_t count, int32_t owner) {
  generator random = seeded((uint64_t)owner);
  for (int64_t i = first; i < first + count; i++) {
    assert_that(!memcmp(buffer_element(target, i), &(uint64_t){random_bits(&random)},
                        (size_t)hetra_dtype_size(target->view.dtype)),
                "element %" PRId64 " is not rank %d's", i, owner);
  }
}

// The last is larger than a staging buffer.
static const struct shape {
  hetra_dtype dtype;
  int64_t rows, columns;
} shapes[] = {{HETRA_F32, 0, 5}, {HETRA_U8, 1, 1},   {HETRA_BOOL, 3, 67},
              {HETRA_I16, 7, 5}, {HETRA_F32, 4, 33}, {HETRA_I64, 7, 9500}};

// Ranks take the layouts in different orders.
static layout layout_for(const member *self, int round) {
  return (layout)((round + self->rank) % LAYOUT_COUNT);
}

static int rounds_for(const struct shape *shape) {
  return shape->columns > 1000 ? 2 : LAYOUT_COUNT;
}

static void broadcasts(member *self) {
  FOR_EACH (shape, shapes) {
    for (int round = 0; round < rounds_for(shape); round++) {
      trying("shape %td, round %d, on rank %d of %d", shape - shapes, round, self->rank,
             self->size);
      int32_t root = round % self->size;
      int64_t count = shape->rows * shape->columns;
      buffer data =
          buffer_create(shape->dtype, shape->rows, shape->columns, layout_for(self, round));
      if (self->rank == root) fill(&data, 0, count, root);
      assert_ok(hetra_broadcast(self->group, &data.view, root, NULL));
      expect(&data, 0, count, root);
      buffer_destroy(&data);
    }
  }
}

TEST(a_broadcast_copies_any_dtype_and_strides_from_any_root) {
  for (int32_t size = 1; size <= 3; size++) run_threads(size, broadcasts);
  run_processes(5, broadcasts);
}

static void gathers(member *self) {
  FOR_EACH (shape, shapes) {
    for (int round = 0; round < rounds_for(shape); round++) {
      trying("shape %td, round %d, on rank %d of %d", shape - shapes, round, self->rank,
             self->size);
      int64_t count = shape->rows * shape->columns;
      buffer input =
          buffer_create(shape->dtype, shape->rows, shape->columns, layout_for(self, round));
      // Not the input's shape, so the two are cut into rows at different places.
      buffer output = buffer_create(shape->dtype, shape->columns, shape->rows * self->size,
                                    layout_for(self, 2 * round));
      fill(&input, 0, count, self->rank);
      assert_ok(hetra_all_gather(self->group, &input.view, &output.view, NULL));
      for (int32_t rank = 0; rank < self->size; rank++) expect(&output, rank * count, count, rank);
      expect(&input, 0, count, self->rank);
      buffer_destroy(&input);
      buffer_destroy(&output);
    }
  }
}

TEST(an_all_gather_lays_any_dtype_and_strides_end_to_end) {
  for (int32_t size = 1; size <= 3; size++) run_threads(size, gathers);
  run_processes(4, gathers);
}

static void gather_in_place(member *self) {
  const int64_t count = 66000;
  buffer all = buffer_create(HETRA_U64, self->size, count, DENSE);
  fill(&all, self->rank * count, count, self->rank);
  hetra_view mine = hetra_view_1d(buffer_element(&all, self->rank * count), HETRA_U64, count);
  assert_ok(hetra_all_gather(self->group, &mine, &all.view, NULL));
  for (int32_t rank = 0; rank < self->size; rank++) expect(&all, rank * count, count, rank);
  buffer_destroy(&all);
}

TEST(an_all_gather_may_take_its_input_from_its_own_part_of_the_output) {
  run_threads(2, gather_in_place);
  run_threads(3, gather_in_place);
}

static void make_bad_calls(hetra_group *group) {
  buffer data = buffer_create(HETRA_I32, 2, 6, DENSE);
  int32_t own[6] = {0};
  hetra_view view = hetra_view_1d(own, HETRA_I32, 5);
  assert_invalid(hetra_broadcast(group, &data.view, 2, NULL), "root is 2");
  assert_invalid(hetra_broadcast(group, &data.view, -1, NULL), "root is -1");
  assert_invalid(hetra_broadcast(group, NULL, 0, NULL), "buffer");
  assert_invalid(hetra_all_gather(group, &view, &data.view, NULL), "i32[2, 6]", "i32[5]");
  view = hetra_view_1d(own, HETRA_U32, 6);
  assert_invalid(hetra_all_gather(group, &view, &data.view, NULL), "i32[2, 6]", "u32[6]");
  view = hetra_view_1d(buffer_element(&data, 0), HETRA_I32, 6);  // rank 0's part
  assert_invalid(hetra_all_gather(group, &view, &data.view, NULL), "input", "overlaps", "output");
  view.strides[0] = 0;
  assert_invalid(hetra_broadcast(group, &view, 0, NULL), "buffer", "overlap");
  view = data.view;
  view.device = mock_register(mock_table("mock"), 0);
  assert_fails(hetra_broadcast(group, &view, 0, NULL), HETRA_ERROR_UNSUPPORTED, "mock:0");
  assert_buffer_untouched(&data);
  buffer_destroy(&data);
}

static void one_rank_is_refused(member *self) {
  if (self->rank == 1) make_bad_calls(self->group);
  assert_group_works(self->group);
}

TEST(a_refused_transfer_names_its_argument_writes_nothing_and_does_not_count) {
  run_threads(2, one_rank_is_refused);
}
