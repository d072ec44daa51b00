#include "tensor/spans.h"

#include <stdlib.h>

static hetra_status check_pair(const hetra_span *written, const hetra_span *other) {
  hetra_operands pair;
  pair.count = 0;
  HETRA_TRY(hetra_operands_add(&pair, written->name, written->view, HETRA_WRITE));
  return hetra_operands_add(&pair, other->name, other->view, HETRA_READ_ONLY);
}

static int by_address(const void *left, const void *right) {
  const hetra_span *a = left, *b = right;
  return (a->begin > b->begin) - (a->begin < b->begin);
}

hetra_status hetra_spans_check_apart(int64_t count, hetra_span *spans) {
  qsort(spans, (size_t)count, sizeof *spans, by_address);
  // One that is only read is compared only with those written, so reads that overlap cost nothing.
  for (int64_t i = count - 1, next_written = count; i >= 0; i--) {
    hetra_span *low = &spans[i];
    for (int64_t j = low->is_written ? i + 1 : next_written; j < count && spans[j].begin < low->end;
         j = low->is_written ? j + 1 : spans[j].next_written) {
      HETRA_TRY(spans[j].is_written ? check_pair(&spans[j], low) : check_pair(low, &spans[j]));
    }
    low->next_written = next_written;
    if (low->is_written) next_written = i;
  }
  return HETRA_OK;
}
