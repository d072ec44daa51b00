// Scenarios of operations, random numbers and the tools for writing operations.
#include "faults/scenarios/devices.h"
#include "support/tensors.h"

#define ROW(tensor) hetra_tensor_view(tensor)

static hetra_status new_rows(hetra_device device, hetra_dtype dtype, double value,
                             hetra_stream *stream, hetra_tensor **tensor) {
  STEP(hetra_tensor_create(device, dtype, 2, (int64_t[]){2, 16}, tensor));
  if (dtype != HETRA_U8) STEP(hetra_fill(value, ROW(*tensor), stream));
  return HETRA_OK;
}

// Twos and a residual of twos give fours, whose norm is gamma, which is 3 and in e4m3 0x44.
static hetra_status compute_on(hetra_device device) {
  float normed[2][16], drawn[2][16];
  uint8_t codes[2][16];
  OWNED(hetra_stream, stream);
  OWNED(hetra_tensor, x);
  OWNED(hetra_tensor, y);
  OWNED(hetra_tensor, gammas);
  OWNED(hetra_tensor, quantized);
  STEP(hetra_stream_create(device, 0, &stream));
  HETRA_SCOPED_STREAM_GUARD(guard);
  STEP(hetra_stream_guard_enter(&guard, stream));
  HETRA_TRY(new_rows(device, HETRA_BF16, 2, stream, &x));
  HETRA_TRY(new_rows(device, HETRA_BF16, 0, stream, &y));
  HETRA_TRY(new_rows(device, HETRA_BF16, 3, stream, &gammas));
  HETRA_TRY(new_rows(device, HETRA_U8, 0, stream, &quantized));
  hetra_view gamma, experts, on_host = hetra_view_2d(drawn, HETRA_F32, 2, 16);
  STEP(hetra_view_select(ROW(gammas), 0, 0, &gamma));
  STEP(hetra_view_reshape(ROW(x), 3, (int64_t[]){1, 2, 16}, &experts));
  hetra_norm norm = {sizeof norm, ROW(x), &gamma, .norm_out = ROW(y)};
  hetra_quant quant = {sizeof quant, HETRA_QUANT_FP8_STATIC, 0, ROW(quantized), .scale_value = 1};
  STEP(hetra_random_normal(NULL, 5, 0, ROW(y), stream));
  STEP(hetra_copy(ROW(y), &on_host, stream));
  STEP(hetra_moe_combine(&(hetra_moe){sizeof(hetra_moe), &experts}, ROW(y), stream));
  STEP(hetra_quantize(ROW(y), &quant, stream));
  STEP(hetra_add_rms_norm(ROW(y), &norm, stream));
  on_host.data = normed;
  STEP(hetra_copy(ROW(y), &on_host, stream));
  STEP(hetra_add_rms_norm_quantize(ROW(x), &norm, &quant, stream));
  on_host = hetra_view_2d(codes, HETRA_U8, 2, 16);
  STEP(hetra_copy(ROW(quantized), &on_host, stream));
  TRY(hetra_stream_synchronize(stream));
  assert_true(drawn[1][15] == 5 && normed[1][15] == 3 && codes[1][15] == 0x44);
  return HETRA_OK;
}

SCENARIO(operations_on_a_stream) { return compute_on(hetra_cpu(0)); }

SCENARIO(operations_staged_through_the_host, attach_plain_device) {
  return compute_on(attached(0));
}

SCENARIO(copies_between_devices, attach_plain_device) {
  float sent[4] = {1, 2, 3, 4}, received[4];
  OWNED(hetra_stream, first);
  OWNED(hetra_stream, second);
  OWNED(hetra_tensor, here);
  OWNED(hetra_tensor, there);
  STEP(hetra_stream_create(attached(0), 0, &first));
  STEP(hetra_stream_create(attached(1), 0, &second));
  HETRA_SCOPED_STREAM_GUARD(outer);
  HETRA_SCOPED_STREAM_GUARD(inner);
  STEP(hetra_stream_guard_enter(&outer, first));
  STEP(hetra_stream_guard_enter(&inner, second));
  STEP(hetra_tensor_create(attached(0), HETRA_F32, 1, (int64_t[]){4}, &here));
  STEP(hetra_tensor_create(attached(1), HETRA_F16, 1, (int64_t[]){4}, &there));
  hetra_view reversed;
  STEP(hetra_view_slice(ROW(here), 0, 3, -1, -1, &reversed));
  STEP(hetra_copy(FLOATS(sent), &reversed, first));
  TRY(hetra_stream_synchronize(first));
  STEP(hetra_copy(ROW(here), ROW(there), second));
  STEP(hetra_copy(ROW(there), FLOATS(received), second));
  TRY(hetra_stream_synchronize(second));
  assert_floats(received, 4, 3, 2, 1);
  return HETRA_OK;
}

// ---- Random numbers

static hetra_status draw(hetra_generator *source, float drawn[3][4], hetra_stream *stream) {
  STEP(hetra_random_uniform(source, 0, 1, FLOATS(drawn[0]), stream));
  STEP(hetra_random_integers(source, 0, 1000, FLOATS(drawn[1]), stream));
  STEP(hetra_dropout(source, 0.5F, FLOATS(drawn[0]), FLOATS(drawn[2]), NULL, stream));
  return HETRA_OK;
}

// A draw that fails leaves the offset alone, so its second try gives the same numbers.
SCENARIO(random_numbers) {
  float queued[3][4], direct[3][4];
  hetra_generator *usual;
  hetra_random_state state;
  OWNED(hetra_generator, own);
  OWNED(hetra_stream, stream);
  STEP(hetra_stream_create(hetra_cpu(0), 0, &stream));
  hetra_random_state states[HETRA_MAX_DEVICES];
  STEP(hetra_random_seed_all(HETRA_DEVICE_CPU, 1));
  STEP(hetra_random_get_state_all(HETRA_DEVICE_CPU, hetra_device_count(HETRA_DEVICE_CPU), states));
  STEP(hetra_random_set_state_all(HETRA_DEVICE_CPU, hetra_device_count(HETRA_DEVICE_CPU), states));
  STEP(hetra_default_generator(hetra_cpu(0), &usual));
  STEP(hetra_random_seed_all_from_entropy(HETRA_DEVICE_CPU));
  STEP(hetra_generator_create(1, &own));
  STEP(hetra_generator_seed_from_entropy(own));
  STEP(hetra_generator_get_state(own, &state));
  STEP(hetra_generator_set_state(usual, &state));
  HETRA_TRY(draw(own, queued, stream));
  HETRA_TRY(draw(NULL, direct, NULL));
  TRY(hetra_stream_synchronize(stream));
  assert_memory_equal(queued, direct, sizeof direct);
  return HETRA_OK;
}

// ---- Writing operations

// A dense bf16 copy of its input. Its failures are judged where they come out.
static hetra_status narrow(const hetra_view *const *inputs, const void *options,
                           hetra_tensor **outputs) {
  (void)options;
  const hetra_view *x = inputs[0];
  HETRA_SCOPED_CASTS(casts);
  TRY(hetra_autocast_inputs(&casts, HETRA_CAST_LOWER, 1, (const hetra_view **[]){&x}, NULL));
  TRY(hetra_tensor_create(x->device, x->dtype, x->rank, x->shape, &outputs[0]));
  TRY(hetra_copy(x, ROW(outputs[0]), NULL));
  return HETRA_OK;
}

SCENARIO(autocast_checkpoints_and_the_identity_cache) {
  OWNED(hetra_stream, stream);
  OWNED(hetra_tensor, x);
  OWNED(hetra_tensor, first);
  OWNED(hetra_tensor, recomputed);
  OWNED(hetra_tensor, missed);
  OWNED(hetra_tensor, found);
  OWNED(hetra_checkpoint, checkpoint);
  OWNED(hetra_identity_cache, cache);
  assert_false(hetra_autocast_current().enabled);
  STEP(hetra_stream_create(hetra_cpu(0), 0, &stream));
  HETRA_SCOPED_STREAM_GUARD(current);
  STEP(hetra_stream_guard_enter(&current, stream));
  HETRA_TRY(new_rows(hetra_cpu(0), HETRA_F32, 6, NULL, &x));
  HETRA_SCOPED_AUTOCAST_GUARD(scope);
  STEP(hetra_autocast_guard_enter(&scope, (hetra_autocast_state){true, HETRA_BF16, true}));
  hetra_invocation call = {sizeof call, narrow, (const hetra_view *[]){ROW(x)}, 1, 1, "some", 4};
  STEP(hetra_checkpoint_create(&call, 0, NULL, &first, &checkpoint));
  STEP(hetra_checkpoint_recompute(checkpoint, &recomputed));
  STEP(hetra_identity_cache_create(0, &cache));
  STEP(hetra_identity_cache_call(cache, &call, &missed));
  STEP(hetra_identity_cache_call(cache, &call, &found));
  TRY(hetra_stream_synchronize(stream));
  assert_true(found == missed || has_struck());
  hetra_tensor *results[] = {first, recomputed, found};
  FOR_EACH (result, results) {
    assert_int_equal(ROW(*result)->dtype, HETRA_BF16);
    assert_int_equal(*(uint16_t *)hetra_view_address(ROW(*result)), 0x40c0);
  }
  return HETRA_OK;
}

SCENARIO(the_input_guard) {
  float memory[4] = {1, 2, 3, 4};
  OWNED(hetra_stream, stream);
  STEP(hetra_stream_create(hetra_cpu(0), 0, &stream));
  hetra_view strided;
  STEP(hetra_view_slice(FLOATS(memory), 0, 0, 4, 2, &strided));
  const hetra_view *x = &strided;
  hetra_argument argument = {"x", &x, HETRA_ARGUMENT_DENSE | HETRA_ARGUMENT_OUTPUT};
  HETRA_SCOPED_INPUT_GUARD(guard);
  STEP(hetra_input_guard_enter(&guard, 1, &argument, stream));
  STEP(hetra_fill(9, x, guard.stream));
  TRY(hetra_input_guard_commit(&guard));
  TRY(hetra_stream_synchronize(stream));
  assert_floats(memory, 9, 2, 9, 4);
  return HETRA_OK;
}
