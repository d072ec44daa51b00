// Ranks of one process, which share its allocators and can be given the same stream.
#include "support/ranks.h"
#include "support/streams.h"

#define BLOCK_BYTES (INT64_C(24) << 20)

// Fills the allocator with a block whose free is pending behind whatever `queue` puts on the
// stream.
static void fill_behind(member *self, void (*queue)(member *, hetra_stream *),
                        hetra_stream *stream) {
  hetra_allocator *allocator;
  hetra_allocation block;
  assert_ok(hetra_device_allocator(hetra_cpu(0), &allocator));
  assert_ok(hetra_memory_set_limit(allocator, BLOCK_BYTES * 3 / 2));
  assert_ok(hetra_allocate(allocator, BLOCK_BYTES, stream, &block));
  queue(self, stream);
  hetra_free(&block);
}

static hetra_status allocate_a_block(void) {
  hetra_allocator *allocator;
  hetra_allocation block;
  assert_ok(hetra_device_allocator(hetra_cpu(0), &allocator));
  HETRA_TRY(hetra_allocate(allocator, BLOCK_BYTES, NULL, &block));
  hetra_free(&block);
  return HETRA_OK;
}

static void queue_a_barrier(member *self, hetra_stream *stream) {
  assert_ok(hetra_barrier(self->group, stream));
}

static void queue_a_message(member *self, hetra_stream *stream) {
  static float values[2];
  hetra_view view = hetra_view_1d(&values[self->rank], HETRA_F32, 1);
  assert_ok(self->rank ? hetra_send(self->group, &view, 0, 0, stream)
                       : hetra_receive(self->group, &view, 1, 0, NULL, stream));
}

// Rank 0 asks for memory too. It has made its call, so it waits until rank 1 has given up and come.
static void run_out_before_a_call(member *self) {
  void (*queue)(member *, hetra_stream *) = *(void (**)(member *, hetra_stream *))self->context;
  hetra_stream *stream = new_stream();
  assert_ok(hetra_barrier(self->group, NULL));
  if (self->rank == 0) fill_behind(self, queue, stream);
  plain_barrier(self);
  if (self->rank == 0) {
    assert_ok(allocate_a_block());
  } else {
    sleep_for(0.2);
    assert_fails(allocate_a_block(), HETRA_ERROR_OUT_OF_MEMORY, "24.00 MiB pending");
    queue(self, stream);
  }
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

static void run_out_before(void (*queue)(member *, hetra_stream *)) {
  run_ranks((job){run_out_before_a_call, 2, .options.timeout_seconds = 20, .context = &queue});
}

TEST(a_rank_whose_memory_is_behind_a_collective_that_it_has_yet_to_make_is_out_of_memory) {
  run_out_before(queue_a_barrier);
}

TEST(a_rank_whose_memory_is_behind_a_message_that_it_has_yet_to_send_is_out_of_memory) {
  run_out_before(queue_a_message);
}

static hetra_status work_for_long(void *unused) {
  (void)unused;
  sleep_for(3);
  return HETRA_OK;
}

static void queue_long_work(member *self, hetra_stream *stream) {
  (void)self;
  assert_ok(hetra_stream_launch(stream, work_for_long, NULL));
}

static void wait_for_own_work(member *self) {
  hetra_stream *stream = new_stream();
  if (self->rank == 1) {
    fill_behind(self, queue_long_work, stream);
    assert_ok(allocate_a_block());
  }
  queue_a_barrier(self, stream);
  assert_ok(hetra_stream_synchronize(stream));
  hetra_stream_release(stream);
}

TEST(a_late_rank_still_waits_for_memory_that_running_work_will_free) {
  run_threads(2, wait_for_own_work);
}

TEST(ranks_that_queue_a_collective_on_one_cpu_stream_are_told_so) {
  hetra_clique *clique;
  hetra_stream *stream = new_stream();
  assert_ok(hetra_clique_create(2, (hetra_device[2]){0}, NULL, NULL, &clique));
  assert_ok(hetra_barrier(hetra_clique_group(clique, 0), stream));
  assert_invalid(hetra_barrier(hetra_clique_group(clique, 1), stream), "ranks 0 and 1",
                 "on one stream");
  assert_invalid(hetra_stream_synchronize(stream), "on one stream");
  hetra_stream_release(stream);
  hetra_clique_destroy(clique);
}
