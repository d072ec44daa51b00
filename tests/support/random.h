// Seeded randomness. Each run draws a seed and prints it; HETRA_TEST_SEED repeats a run.
#ifndef HETRA_TESTS_RANDOM_H
#define HETRA_TESTS_RANDOM_H

#include <stdint.h>

typedef struct generator {
  uint64_t state;
} generator;

// Called by the harness before a test.
void choose_seed(void);

// The same `sequence` gives the same numbers in every thread and forked rank.
generator seeded(uint64_t sequence);

uint64_t random_bits(generator *from);
// From `lowest` to `highest`, both included.
int64_t random_between(generator *from, int64_t lowest, int64_t highest);
// Either sign and all 24 bits, at magnitudes that differ enough for the order of a sum to matter.
float random_float(generator *from);

#endif
