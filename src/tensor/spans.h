// Checking any number of operands for overlap. Sorted by address, only those whose spans meet need
// comparing.
#ifndef HETRA_TENSOR_SPANS_H
#define HETRA_TENSOR_SPANS_H

#include "tensor/operands.h"

// The addresses that an operand reaches.
typedef struct hetra_span {
  uint64_t begin, end;
  const char *name;
  const hetra_view *view;
  bool is_written;
  int64_t next_written;  // among the spans in order of address
} hetra_span;

static inline hetra_span hetra_span_of(const char *name, const hetra_operand *operand) {
  uint64_t data = (uintptr_t)operand->view->data;
  return (hetra_span){data + (uint64_t)operand->extent.begin, data + (uint64_t)operand->extent.end,
                      name, operand->view, operand->access == HETRA_WRITE};
}

// Fails if one that is written shares memory with any other. It sorts them.
HETRA_MUST_CHECK hetra_status hetra_spans_check_apart(int64_t count, hetra_span *spans);

#endif
