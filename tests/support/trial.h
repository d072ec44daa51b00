// One rank's operands for any collective that has some, checked against support/operators.h.
#ifndef HETRA_TESTS_TRIAL_H
#define HETRA_TESTS_TRIAL_H

#include "support/ranks.h"

typedef enum collective {
  ALL_REDUCE,
  REDUCE,
  REDUCE_SCATTER,
  REDUCE_SCATTER_UNEVEN,
  BROADCAST,  // and the rest only move elements
  ALL_GATHER,
  ALL_GATHER_UNEVEN,
  GATHER,
  SCATTER,
  ALL_TO_ALL,
  ALL_TO_ALL_UNEVEN,
  COLLECTIVE_COUNT,
} collective;

enum { MOST_RANKS = 40 };

// What all ranks know of a call.
typedef struct trial {
  collective call;
  hetra_dtype dtype;
  hetra_operator combiner;
  int64_t count;  // of a part; of the longest, if they are uneven
  bool in_place, hostile;
  int32_t number;  // picks the root, the strides and the uneven counts
  hetra_stream *stream;
  int64_t salt;  // picks the data
} trial;

typedef struct trial_operands {
  trial trial;
  const member *owner;
  buffer made[2], input, output;  // in place, the last two lie in one of `made`
} trial_operands;

// Also names the case in the message of any assertion that then fails.
trial_operands trial_create(const member *owner, trial t);

hetra_status trial_call(const trial_operands *self);

// Checks the output, and that nothing else has changed. Then frees the operands.
void trial_finish(trial_operands *self);

// Checks only that nothing outside the operands has been written.
void trial_destroy(trial_operands *self);

// A matrix of `count` elements with the trial's dtype, in a layout that `turn` helps to pick.
buffer trial_buffer(const trial *t, int64_t count, bool is_whole, int32_t turn);

#endif
