// Random numbers from Philox4x32-10.
//
// Element i of a fill, in row-major order, depends only on the seed, the offset and i. A fill takes
// its offset and advances it on the host before it returns, whenever its stream gets to run it. Any
// thread may use any generator. Wherever one is an argument, NULL means the default generator of
// the output's device, or of the current device if the call has no output. A call that is refused
// leaves the offset alone.
//
// A default generator takes its seed from the system's entropy unless you give it one. A forked
// child draws such a seed anew, and keeps one that you gave.
#ifndef HETRA_RANDOM_H
#define HETRA_RANDOM_H

#include "hetra/stream.h"
#include "hetra/view.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_generator hetra_generator;

// The seed, then the offset in 32-bit outputs, both little-endian. An offset is a multiple of 4, so
// its two low bits hold the format's version, which is 0. Later releases will read this format.
typedef struct hetra_random_state {
  uint8_t bytes[16];
} hetra_random_state;

// It serves any device. The caller owns one reference.
HETRA_CALL hetra_status hetra_generator_create(uint64_t seed, hetra_generator **generator);

// Borrowed; it lasts as long as the process. Does not start the device.
HETRA_CALL hetra_status hetra_default_generator(hetra_device device, hetra_generator **generator);

// Retain and release accept NULL.
HETRA_API hetra_generator *hetra_generator_retain(hetra_generator *generator);
HETRA_API void hetra_generator_release(hetra_generator *generator);

// Seeding also puts the offset back to zero.
HETRA_CALL hetra_status hetra_generator_seed(hetra_generator *generator, uint64_t seed);
HETRA_CALL hetra_status hetra_generator_seed_from_entropy(hetra_generator *generator);
HETRA_CALL hetra_status hetra_generator_initial_seed(hetra_generator *generator, uint64_t *seed);
HETRA_CALL hetra_status hetra_generator_get_state(hetra_generator *generator,
                                                  hetra_random_state *state);
HETRA_CALL hetra_status hetra_generator_set_state(hetra_generator *generator,
                                                  const hetra_random_state *state);

// Seeds, saves or restores the default generators of all of a back end's devices. `count` must be
// the number of devices.
HETRA_CALL hetra_status hetra_random_seed_all(hetra_device_type type, uint64_t seed);
HETRA_CALL hetra_status hetra_random_seed_all_from_entropy(hetra_device_type type);
HETRA_CALL hetra_status hetra_random_get_state_all(hetra_device_type type, int32_t count,
                                                   hetra_random_state *states);
HETRA_CALL hetra_status hetra_random_set_state_all(hetra_device_type type, int32_t count,
                                                   const hetra_random_state *states);

// In [low, high) even after rounding, for f32, f16 or bf16.
HETRA_CALL hetra_status hetra_random_uniform(hetra_generator *generator, float low, float high,
                                             const hetra_view *output, hetra_stream *stream);

// For f32, f16 or bf16.
HETRA_CALL hetra_status hetra_random_normal(hetra_generator *generator, float mean, float deviation,
                                            const hetra_view *output, hetra_stream *stream);

// In [low, high), which spans at most 2^32 values, for any dtype that holds every integer that
// large.
HETRA_CALL hetra_status hetra_random_integers(hetra_generator *generator, int64_t low, int64_t high,
                                              const hetra_view *output, hetra_stream *stream);

// Zeroes each element with the probability, and divides the rest by one minus it. For f32, f16 or
// bf16. `mask` may be NULL, or a bool view that gets true where an element was kept.
HETRA_CALL hetra_status hetra_dropout(hetra_generator *generator, float probability,
                                      const hetra_view *input, const hetra_view *output,
                                      const hetra_view *mask, hetra_stream *stream);

HETRA_END_DECLARATIONS

#endif
