#include "support/trial.h"

#include "support/operators.h"

static bool cuts_input(collective call) {
  return call == REDUCE_SCATTER || call == REDUCE_SCATTER_UNEVEN || call >= SCATTER;
}

static bool cuts_output(collective call) { return call >= ALL_GATHER && call != SCATTER; }

// The elements that one rank has for another.
static int64_t count_between(const trial *t, int32_t from, int32_t to) {
  int32_t key = t->call == ALL_GATHER_UNEVEN       ? from
                : t->call == REDUCE_SCATTER_UNEVEN ? to
                : t->call == ALL_TO_ALL_UNEVEN     ? 3 * from + 2 * to
                                                   : -1;
  const int64_t counts[] = {t->count / 3, t->count, 0, t->count > 0, t->count / 2};
  return key < 0 ? t->count : counts[(key + t->number) % 5];
}

// Where they lie in the sender's input and in the receiver's output.
static int64_t sent_from(const trial *t, int32_t from, int32_t to) {
  int64_t first = 0;
  for (int32_t i = 0; cuts_input(t->call) && i < to; i++) first += count_between(t, from, i);
  return first;
}

static int64_t received_at(const trial *t, int32_t from, int32_t to) {
  int64_t first = 0;
  for (int32_t i = 0; cuts_output(t->call) && i < from; i++) first += count_between(t, i, to);
  return first;
}

// A whole's rows end at other places than a part's, and ranks differ in their strides.
buffer trial_buffer(const trial *t, int64_t count, bool is_whole, int32_t turn) {
  int64_t rows = is_whole ? 5 : 3;
  while (count % rows) rows--;
  layout order = (layout)((t->number + turn) % LAYOUT_COUNT);
  return buffer_create(t->dtype, rows, count / rows, t->in_place ? DENSE : order);
}

static buffer part_of(buffer whole, int64_t first, int64_t count) {
  whole.view.offset += first * whole.element_size;
  whole.view.shape[0] = 1;
  whole.view.shape[1] = whole.view.strides[0] = count;
  return whole;
}

hetra_status trial_call(const trial_operands *self) {
  const trial *t = &self->trial;
  const member *owner = self->owner;
  const hetra_view *in = &self->input.view, *out = &self->output.view;
  hetra_group *group = owner->group;
  hetra_stream *stream = t->stream;
  int32_t root = t->number % owner->size;
  bool is_root = root == owner->rank;
  int64_t sent[MOST_RANKS], received[MOST_RANKS];
  for (int32_t peer = 0; peer < owner->size; peer++) {
    sent[peer] = count_between(t, owner->rank, peer);
    received[peer] = count_between(t, peer, owner->rank);
  }
  switch (t->call) {
    case ALL_REDUCE: return hetra_all_reduce(group, in, out, t->combiner, stream);
    case REDUCE: return hetra_reduce(group, in, is_root ? out : NULL, t->combiner, root, stream);
    case REDUCE_SCATTER: return hetra_reduce_scatter(group, in, out, t->combiner, stream);
    case REDUCE_SCATTER_UNEVEN:
      return hetra_reduce_scatter_uneven(group, in, sent, out, t->combiner, stream);
    case BROADCAST: return hetra_broadcast(group, is_root ? in : out, root, stream);
    case ALL_GATHER: return hetra_all_gather(group, in, out, stream);
    case ALL_GATHER_UNEVEN: return hetra_all_gather_uneven(group, in, out, received, stream);
    case GATHER: return hetra_gather(group, in, out, root, stream);
    case SCATTER: return hetra_scatter(group, is_root ? in : NULL, out, root, stream);
    case ALL_TO_ALL: return hetra_all_to_all(group, in, out, stream);
    default: return hetra_all_to_all_uneven(group, in, sent, out, received, stream);
  }
}

static void check_output(const member *self, const trial *t, const buffer *output) {
  int32_t root = t->number % self->size;
  if (root == self->rank ? t->call == BROADCAST : t->call == REDUCE || t->call == GATHER) {
    if (!t->in_place) assert_buffer_untouched(output);
    return;
  }
  for (int32_t from = 0; from < self->size; from++) {
    if (!cuts_output(t->call) && from != root) continue;
    int64_t source = t->salt + sent_from(t, from, self->rank);
    int64_t target = received_at(t, from, self->rank);
    for (int64_t i = 0, count = count_between(t, from, self->rank); i < count; i++) {
      uint64_t actual = buffer_bits(output, target + i);
      bool combines = t->call < BROADCAST;
      uint64_t expected = combines ? combined(t->dtype, t->combiner, self->size, source + i)
                                   : contribution(t->dtype, from, source + i);
      assert_that(combines ? same_result(t->dtype, actual, expected) : actual == expected,
                  "element %" PRId64 " is %#" PRIx64 ", not %#" PRIx64, target + i, actual,
                  expected);
    }
  }
}

trial_operands trial_create(const member *owner, trial t) {
  trying("collective %d, operator %d, %s, count %" PRId64 ", trial %d%s, on rank %d of %d", t.call,
         t.combiner, hetra_dtype_name(t.dtype), t.count, t.number, t.in_place ? " in place" : "",
         owner->rank, owner->size);
  int32_t rank = owner->rank, last = owner->size - 1;
  int64_t inputs = sent_from(&t, rank, last) + count_between(&t, rank, last);
  int64_t outputs = received_at(&t, last, rank) + count_between(&t, last, rank);
  buffer made[] = {trial_buffer(&t, inputs, cuts_input(t.call), rank),
                   trial_buffer(&t, outputs, cuts_output(t.call), 2 * t.number / 5)};
  buffer input = made[0], output = made[1];
  if (t.in_place && cuts_input(t.call) == cuts_output(t.call)) {
    output = input;
  } else if (t.in_place && cuts_input(t.call)) {
    output = part_of(input, sent_from(&t, rank, rank), outputs);
  } else if (t.in_place) {
    input = part_of(output, received_at(&t, rank, rank), inputs);
  }
  for (int64_t i = 0; i < inputs; i++) {
    memcpy(buffer_element(&input, i), &(uint64_t){contribution(t.dtype, rank, t.salt + i)},
           (size_t)input.element_size);
  }
  return (trial_operands){t, owner, {made[0], made[1]}, input, output};
}

void trial_destroy(trial_operands *self) {
  FOR_EACH (each, self->made) buffer_destroy(each);
}

void trial_finish(trial_operands *self) {
  const trial *t = &self->trial;
  check_output(self->owner, t, &self->output);
  int64_t inputs = t->in_place ? 0 : self->input.view.shape[0] * self->input.view.shape[1];
  for (int64_t i = 0; i < inputs; i++) {
    assert_that(
        buffer_bits(&self->input, i) == contribution(t->dtype, self->owner->rank, t->salt + i),
        "element %" PRId64 " of the input has changed", i);
  }
  trial_destroy(self);
}
