#include "support/random.h"

#include <unistd.h>

#include "support/test.h"

static uint64_t seed;

void choose_seed(void) {
  const char *given = getenv("HETRA_TEST_SEED");
  if (given) {
    seed = strtoull(given, NULL, 10);
  } else {
    assert_that(getentropy(&seed, sizeof seed) == 0, "cannot draw a seed");
  }
  printf("HETRA_TEST_SEED=%" PRIu64 "\n", seed);
}

generator seeded(uint64_t sequence) {
  generator scrambler = {sequence};
  return (generator){seed ^ random_bits(&scrambler)};
}

// SplitMix64.
uint64_t random_bits(generator *from) {
  uint64_t bits = from->state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

int64_t random_between(generator *from, int64_t lowest, int64_t highest) {
  return lowest + (int64_t)(random_bits(from) % (uint64_t)(highest - lowest + 1));
}

float random_float(generator *from) {
  uint64_t bits = random_bits(from);
  return (float)(int32_t)(bits >> 32) * 0x1p-34F * (float)(1 << (bits & 7));
}
