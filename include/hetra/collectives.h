// Collectives that move data without arithmetic, for views of any dtype and strides on the CPU.
//
// Every rank makes the same calls in the same order, and each call checks that they do. A call runs
// in stream order, so on the inline stream it blocks until the peers arrive. A group's calls run in
// the order in which they were made, whatever their streams; a call made while another thread is
// inside one is refused with HETRA_ERROR_BUSY.
//
// A refused argument is named, nothing is written, and the call does not count: the rank may make
// it again, or close the group so that its peers stop waiting.
#ifndef HETRA_COLLECTIVES_H
#define HETRA_COLLECTIVES_H

#include "hetra/group.h"
#include "hetra/stream.h"
#include "hetra/view.h"

HETRA_BEGIN_DECLARATIONS

// Finishes once every rank has reached it.
HETRA_CALL hetra_status hetra_barrier(hetra_group *group, hetra_stream *stream);

// Copies rank `root`'s buffer into every other rank's.
HETRA_CALL hetra_status hetra_broadcast(hetra_group *group, const hetra_view *buffer, int32_t root,
                                        hetra_stream *stream);

// Lays the ranks' inputs end to end, in rank order, in the row-major order of `output`, which has
// any shape with size times the input's elements. `input` may be this rank's part of a dense
// output.
HETRA_CALL hetra_status hetra_all_gather(hetra_group *group, const hetra_view *input,
                                         const hetra_view *output, hetra_stream *stream);

HETRA_END_DECLARATIONS

#endif
