// A mirror is a device view's counterpart in host memory: the same order of elements, without the
// gaps. The two are exchanged with the back end's plain copies, a run of bytes at a time.
#ifndef HETRA_OPS_MIRROR_H
#define HETRA_OPS_MIRROR_H

#include "tensor/operands.h"

typedef struct hetra_mirror {
  const hetra_operand *original;
  hetra_view view;  // its offset counts from the mirror's first byte, and its data is yet to be set
  int64_t size;     // bytes
  int64_t run;      // bytes that lie together on the device as well
  int32_t depth;
  struct {
    int64_t size, pitch;
  } outer[HETRA_MAX_RANK];  // where the runs are on the device, innermost first
} hetra_mirror;

// For an operand that is not empty. One that is only read may keep small gaps, to save copies.
void hetra_mirror_plan(const hetra_operand *original, bool keep_small_gaps, hetra_mirror *mirror);

// Whether `view`, which has the original's shape, is laid out as the mirror is.
bool hetra_mirror_matches(const hetra_mirror *mirror, const hetra_view *view);

// Queues copies between the original and the mirror, whose first byte is `offset` from `data`.
// HETRA_COPY_WITHIN_DEVICE goes to the original from a mirror on the device. The original's gaps
// are never written, since other streams may be using them.
HETRA_MUST_CHECK hetra_status hetra_mirror_transfer(const hetra_mirror *mirror,
                                                    hetra_copy_kind kind, void *data,
                                                    int64_t offset, hetra_stream *stream);

#endif
