// Random collectives, fused calls and messages. They come in batches, whose calls are prepared
// first and checked last, so that ranks race through them back to back.
#ifndef HETRA_TESTS_RANDOM_MIX_H
#define HETRA_TESTS_RANDOM_MIX_H

#include "support/trial.h"

enum { LONGEST_BATCH = 24 };

typedef struct piece {
  enum { FUSED, COLLECTIVE, BARRIER, MESSAGE } kind;
  hetra_pattern pattern;
  problem *problem;
  trial_operands operands;  // of a message too
} piece;

typedef struct random_mix {
  member *owner;
  generator shared, own;  // for what the ranks must agree on, and for what they need not
  int64_t salt;           // picks the data
  int64_t large_one_in;   // so rare is a call of several slots
  bool no_messages, no_shards;
  hetra_stream *spare_stream;  // that this rank runs some batches on, or NULL
  int64_t collectives;         // that have been checked

  int32_t count, succeeded;
  hetra_stream *stream;
  piece batch[LONGEST_BATCH];
} random_mix;

// Ranks that give the same `theme` make the same calls.
random_mix random_mix_begin(member *owner, uint64_t theme, int64_t large_one_in);

void random_mix_prepare(random_mix *self);

// Makes the batch's calls, as far as the first that fails, and waits for them.
hetra_status random_mix_run(random_mix *self);

// Checks every byte of the calls that are known to have succeeded, and frees the batch.
void random_mix_check(random_mix *self);

// All three. The calls must succeed.
void random_mix_run_and_check(random_mix *self);

#endif
