// Generators: seeds, states, and who gets which words.
#include <float.h>
#include <math.h>

#include "support/allocations.h"
#include "support/mock_backend.h"
#include "support/streams.h"
#include "support/system.h"

static hetra_generator *new_generator(uint64_t seed) {
  hetra_generator *created;
  assert_ok(hetra_generator_create(seed, &created));
  return created;
}

static hetra_random_state state_at(uint64_t seed, uint64_t offset) {
  hetra_random_state state;
  memcpy(&state, (uint64_t[]){seed, offset}, sizeof state);
  return state;
}

static void assert_at(hetra_generator *random, uint64_t seed, uint64_t offset) {
  hetra_random_state state, expected = state_at(seed, offset);
  assert_ok(hetra_generator_get_state(random, &state));
  assert_memory_equal(&state, &expected, sizeof state);
}

static hetra_status draw(hetra_generator *random, uint32_t *words, int64_t count,
                         hetra_stream *stream) {
  hetra_view view = hetra_view_1d(words, HETRA_U32, count);
  return hetra_random_integers(random, 0, INT64_C(1) << 32, &view, stream);
}

static uint64_t seed_of(hetra_generator *random) {
  uint64_t seed;
  assert_ok(hetra_generator_initial_seed(random, &seed));
  return seed;
}

TEST(the_state_is_the_seed_and_the_offset_in_little_endian) {
  hetra_generator *random = new_generator(0x0807060504030201);
  uint32_t words[257];
  assert_ok(draw(random, words, 257, NULL));
  assert_ok(draw(random, words, 0, NULL));
  hetra_random_state state;
  assert_ok(hetra_generator_get_state(random, &state));
  assert_memory_equal(state.bytes, ((uint8_t[16]){1, 2, 3, 4, 5, 6, 7, 8, 4, 1}), 16);
  assert_int_equal(seed_of(random), 0x0807060504030201);
  assert_ok(hetra_generator_seed(random, 5));
  assert_at(random, 5, 0);
  hetra_generator_release(hetra_generator_retain(random));
  hetra_generator_release(random);
  hetra_generator_release(hetra_generator_retain(NULL));
}

TEST(entropy_gives_a_new_seed_each_time) {
  assert_ok(hetra_generator_seed_from_entropy(NULL));
  uint64_t first = seed_of(NULL);
  assert_ok(hetra_generator_seed_from_entropy(NULL));
  assert_true(first != 0 && first != seed_of(NULL));
}

static void assert_has_another_seed(void *seed) {
  assert_int_not_equal(seed_of(NULL), *(uint64_t *)seed);
  assert_at(NULL, seed_of(NULL), 0);
}

static void assert_continues(void *seed) { assert_at(NULL, *(uint64_t *)seed, 4); }

TEST(unseeded_devices_and_forked_children_each_draw_their_own_numbers) {
  setenv("HETRA_CPU_DEVICES", "2", 1);
  hetra_generator *second;
  assert_ok(hetra_default_generator(hetra_cpu(1), &second));
  uint32_t words[4], again[4];
  assert_ok(draw(NULL, words, 4, NULL));
  uint64_t seed = seed_of(NULL);
  assert_true(seed != 0 && seed != seed_of(second));
  assert_process_succeeds(start_process(assert_has_another_seed, &seed));

  hetra_random_state start = state_at(seed, 0);
  assert_ok(hetra_generator_set_state(NULL, &start));
  assert_ok(draw(NULL, again, 4, NULL));
  assert_memory_equal(words, again, sizeof words);
  assert_process_succeeds(start_process(assert_has_another_seed, &seed));
}

TEST(a_forked_child_continues_from_a_seed_or_a_state_that_was_given) {
  uint64_t seed = 0;
  hetra_random_state state = state_at(seed, 4);
  assert_ok(hetra_generator_set_state(NULL, &state));
  assert_process_succeeds(start_process(assert_continues, &seed));
  assert_ok(hetra_generator_seed_from_entropy(NULL));
  seed = seed_of(NULL);
  assert_process_succeeds(start_process(assert_has_another_seed, &seed));
  assert_ok(hetra_generator_seed(NULL, seed));
  assert_ok(draw(NULL, (uint32_t[4]){0}, 4, NULL));
  assert_process_succeeds(start_process(assert_continues, &seed));
}

TEST(each_device_has_a_default_that_the_output_or_the_current_device_picks) {
  setenv("HETRA_CPU_DEVICES", "2", 1);
  assert_ok(hetra_random_seed_all(HETRA_DEVICE_CPU, 0));
  hetra_generator *second;
  assert_ok(hetra_default_generator(hetra_cpu(1), &second));
  hetra_generator_release(second);
  float values[3];
  hetra_view view = hetra_view_1d(values, HETRA_F32, 3);
  view.device = hetra_cpu(1);
  assert_ok(hetra_random_normal(NULL, 0, 1, &view, NULL));
  assert_at(NULL, 0, 0);
  assert_at(second, 0, 4);
  assert_ok(hetra_set_device(hetra_cpu(1)));
  assert_at(NULL, 0, 4);
  assert_fails(hetra_default_generator(hetra_cpu(2), &second), HETRA_ERROR_NOT_FOUND, "cpu");
}

TEST(a_state_of_a_later_format_is_refused_by_its_version) {
  assert_ok(hetra_generator_seed(NULL, 0));
  hetra_random_state later = state_at(5, 8 + 2);
  assert_invalid(hetra_generator_set_state(NULL, &later), "version 2", "later Hetra");
  assert_at(NULL, 0, 0);
}

TEST(all_of_a_back_ends_devices_are_set_together_or_not_at_all) {
  hetra_device last = mock_register(mock_table("mock"), MOCK_DEVICES - 1);
  hetra_generator *random;
  assert_ok(hetra_default_generator(last, &random));
  assert_ok(hetra_generator_seed(NULL, 0));
  assert_ok(hetra_random_seed_all(last.type, 9));
  assert_at(random, 9, 0);
  assert_at(NULL, 0, 0);

  hetra_random_state states[] = {state_at(1, 4), state_at(2, 8), state_at(3, 13)}, read[3];
  assert_invalid(hetra_random_set_state_all(last.type, 3, states), "states[2]", "13",
                 "multiple of 4");
  assert_invalid(hetra_generator_set_state(random, &states[2]), "13", "multiple of 4");
  assert_ok(hetra_random_get_state_all(last.type, 3, read));
  assert_true(read[0].bytes[0] == 9 && read[2].bytes[0] == 9);
  states[2] = state_at(3, 12);
  assert_ok(hetra_random_set_state_all(last.type, 3, states));
  assert_ok(hetra_random_get_state_all(last.type, 3, read));
  assert_memory_equal(read, states, sizeof read);
  assert_at(random, 3, 12);

  assert_ok(hetra_random_seed_all_from_entropy(last.type));
  assert_ok(hetra_random_get_state_all(last.type, 3, read));
  assert_memory_equal(&read[0], &read[2], sizeof *read);
  assert_int_not_equal(seed_of(random), 3);

  assert_invalid(hetra_random_get_state_all(last.type, 2, read), "count is 2", "mock", "3 devices");
  assert_invalid(hetra_random_set_state_all(last.type, 3, NULL), "NULL");
  assert_fails(hetra_random_seed_all(-1, 0), HETRA_ERROR_NOT_FOUND, "-1");
  assert_false(hetra_device_is_started(last));
}

TEST(the_offset_runs_to_its_end_and_does_not_wrap) {
  hetra_random_state state = state_at(1, UINT64_MAX - 7);
  assert_ok(hetra_generator_set_state(NULL, &state));
  uint32_t words[5];
  assert_fails(draw(NULL, words, 5, NULL), HETRA_ERROR_OVERFLOW, "18446744073709551608", "5 more");
  assert_ok(draw(NULL, words, 4, NULL));
  assert_fails(draw(NULL, words, 1, NULL), HETRA_ERROR_OVERFLOW, "offset");
  assert_at(NULL, 1, UINT64_MAX - 3);
}

TEST(a_refused_fill_says_why_and_leaves_the_offset_alone) {
  assert_ok(hetra_generator_seed(NULL, 0));
  float data[8] = {0};
  hetra_view f32 = hetra_view_1d(data, HETRA_F32, 4), f16 = hetra_view_1d(data, HETRA_F16, 4);
  hetra_view bytes = hetra_view_1d(data + 4, HETRA_U8, 4),
             mask = hetra_view_1d(data + 4, HETRA_BOOL, 3);
  assert_invalid(hetra_random_uniform(NULL, 1, 1, &f32, NULL), "[1, 1)", "less than");
  assert_invalid(hetra_random_uniform(NULL, NAN, 1, &f32, NULL), "less than");
  assert_invalid(hetra_random_uniform(NULL, 0, INFINITY, &f32, NULL), "finite");
  assert_invalid(hetra_random_uniform(NULL, -FLT_MAX, FLT_MAX, &f32, NULL), "width");
  assert_invalid(hetra_random_uniform(NULL, 0, 70000, &f16, NULL), "f16", "finite");
  assert_invalid(hetra_random_uniform(NULL, 1.0001F, 1.0002F, &f16, NULL), "f16", "no value");
  assert_invalid(hetra_random_uniform(NULL, 0, 1, &bytes, NULL), "u8[4]", "f32, f16 or bf16");
  assert_invalid(hetra_random_normal(NULL, 0, 1, NULL, NULL), "output is missing");
  assert_invalid(hetra_random_normal(NULL, INFINITY, 1, &f32, NULL), "mean is inf");
  assert_invalid(hetra_random_normal(NULL, 0, -1, &f32, NULL), "deviation is -1");
  assert_invalid(hetra_random_integers(NULL, 3, 3, &f32, NULL), "[3, 3)");
  assert_invalid(hetra_random_integers(NULL, INT64_MIN, INT64_MAX, &f32, NULL), "2^32");
  assert_invalid(hetra_dropout(NULL, 1.5F, &f32, &f32, NULL, NULL), "probability is 1.5");
  assert_invalid(hetra_dropout(NULL, NAN, &f32, &f32, NULL, NULL), "probability");
  assert_invalid(hetra_dropout(NULL, 0, &f32, &f16, NULL, NULL), "output is f16[4]");
  assert_invalid(hetra_dropout(NULL, 0, &f32, &f32, &bytes, NULL), "mask is u8[4]");
  assert_invalid(hetra_dropout(NULL, 0, &f32, &f32, &mask, NULL), "mask is bool[3]");
  hetra_stream *elsewhere;
  assert_ok(hetra_default_stream(mock_register(mock_table("mock"), 0), &elsewhere));
  assert_invalid(hetra_random_normal(NULL, 0, 1, &f32, elsewhere), "mock:0");
  setenv("HETRA_ISA", "mmx", 1);
  assert_fails(hetra_random_normal(NULL, 0, 1, &f32, NULL), HETRA_ERROR_UNSUPPORTED, "mmx");
  assert_at(NULL, 0, 0);
}

TEST(a_queued_fill_has_its_words_already_and_outlives_its_generator) {
  hetra_stream *stream = new_stream();
  gate held = 0;
  block_until_open(stream, &held);
  hetra_generator *random = new_generator(0);
  uint32_t parts[16] = {0}, whole[16];
  assert_ok(draw(random, parts, 8, stream));
  assert_ok(draw(random, parts + 8, 8, NULL));
  hetra_generator_release(random);
  assert_int_equal(parts[0], 0);
  open_gate(&held);
  assert_ok(hetra_stream_synchronize(stream));
  assert_ok(hetra_generator_seed(NULL, 0));
  int64_t allocations = allocation_count();
  assert_ok(draw(NULL, whole, 16, NULL));
  assert_int_equal(allocation_count(), allocations);
  assert_memory_equal(parts, whole, sizeof whole);
  hetra_stream_release(stream);
}

#define THREADS 4
#define DRAWS 2000

static void *draw_many(void *words) {
  for (int64_t i = 0; i < DRAWS; i++) assert_ok(draw(NULL, (uint32_t *)words + 4 * i, 4, NULL));
  return NULL;
}

static int compare_blocks(const void *a, const void *b) { return memcmp(a, b, 16); }

TEST(threads_that_share_a_generator_get_each_word_once) {
  static uint32_t shared[THREADS][4 * DRAWS], alone[THREADS * 4 * DRAWS];
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) threads[i] = start_thread(draw_many, shared[i]);
  FOR_EACH (thread, threads) join_thread(*thread);
  assert_ok(hetra_generator_seed(NULL, seed_of(NULL)));
  assert_ok(draw(NULL, alone, COUNT_OF(alone), NULL));
  qsort(shared, THREADS * DRAWS, 16, compare_blocks);
  qsort(alone, THREADS * DRAWS, 16, compare_blocks);
  assert_memory_equal(shared, alone, sizeof alone);
}
