// Collectives, for views of any strides. docs/gpus.md adds what a device changes.
//
// Every rank makes the same calls in the same order, and each call checks that they do. A call runs
// in stream order, so on the inline stream it blocks until the peers arrive. A group's calls run in
// the order in which they were made, whatever their streams; a call made while another thread is
// inside one is refused with HETRA_ERROR_BUSY.
//
// A refused argument is named, nothing is written, and the call does not count: the rank may make
// it again, or close the group so that its peers stop waiting.
//
// Some calls take a whole: a view of any shape whose elements, in row-major order, are one part for
// each rank, end to end. The parts are equal, or else `counts` gives the elements of each; it has
// an entry for each rank, and is not needed once the call returns. The view that holds one part may
// be this rank's own part of a dense whole.
#ifndef HETRA_COLLECTIVES_H
#define HETRA_COLLECTIVES_H

#include "hetra/group.h"
#include "hetra/operator.h"
#include "hetra/stream.h"
#include "hetra/view.h"

HETRA_BEGIN_DECLARATIONS

// Finishes once every rank has reached it.
HETRA_CALL hetra_status hetra_barrier(hetra_group *group, hetra_stream *stream);

// ---- Moving elements of any dtype

// Copies rank `root`'s buffer into every other rank's.
HETRA_CALL hetra_status hetra_broadcast(hetra_group *group, const hetra_view *buffer, int32_t root,
                                        hetra_stream *stream);

// Every rank's `output` is the whole of the ranks' inputs. All ranks pass the same counts.
HETRA_CALL hetra_status hetra_all_gather(hetra_group *group, const hetra_view *input,
                                         const hetra_view *output, hetra_stream *stream);
HETRA_CALL hetra_status hetra_all_gather_uneven(hetra_group *group, const hetra_view *input,
                                                const hetra_view *output, const int64_t *counts,
                                                hetra_stream *stream);

// The root's `output` is the whole of the ranks' inputs. The others' is ignored, and may be NULL.
HETRA_CALL hetra_status hetra_gather(hetra_group *group, const hetra_view *input,
                                     const hetra_view *output, int32_t root, hetra_stream *stream);

// Each rank gets its part of the root's `input`. The others' is ignored, and may be NULL.
HETRA_CALL hetra_status hetra_scatter(hetra_group *group, const hetra_view *input,
                                      const hetra_view *output, int32_t root, hetra_stream *stream);

// Part j of rank i's `input` becomes part i of rank j's `output`. With equal parts the two may be
// the same view; otherwise they may not overlap. If a sender and its receiver disagree on a count,
// every rank fails with HETRA_ERROR_MISMATCH.
HETRA_CALL hetra_status hetra_all_to_all(hetra_group *group, const hetra_view *input,
                                         const hetra_view *output, hetra_stream *stream);
HETRA_CALL hetra_status hetra_all_to_all_uneven(hetra_group *group, const hetra_view *input,
                                                const int64_t *input_counts,
                                                const hetra_view *output,
                                                const int64_t *output_counts, hetra_stream *stream);

// ---- Combining them, as hetra/operator.h specifies

// `output` has the shape and dtype of `input`, and may be the same view.
HETRA_CALL hetra_status hetra_all_reduce(hetra_group *group, const hetra_view *input,
                                         const hetra_view *output, hetra_operator combiner,
                                         hetra_stream *stream);

// An all-reduce whose result only the root gets. The other ranks' `output` is ignored, and may be
// NULL.
HETRA_CALL hetra_status hetra_reduce(hetra_group *group, const hetra_view *input,
                                     const hetra_view *output, hetra_operator combiner,
                                     int32_t root, hetra_stream *stream);

// Each `input` is a whole, and each rank gets its part of the result. All pass the same counts.
HETRA_CALL hetra_status hetra_reduce_scatter(hetra_group *group, const hetra_view *input,
                                             const hetra_view *output, hetra_operator combiner,
                                             hetra_stream *stream);
HETRA_CALL hetra_status hetra_reduce_scatter_uneven(hetra_group *group, const hetra_view *input,
                                                    const int64_t *counts, const hetra_view *output,
                                                    hetra_operator combiner, hetra_stream *stream);

// ---- Splitting a group

#define HETRA_NO_COLOR (-1)

// A collective on `parent` that blocks. Ranks that pass one color, from 0 up, form an independent
// group in the order of their keys, and of their ranks where keys are equal. The caller owns one
// reference to it; with HETRA_NO_COLOR it gets NULL. `options` default to the parent's. They are
// read only once the parent's part is over, so a bad one fails the creation of that color's group.
HETRA_CALL hetra_status hetra_group_split(hetra_group *parent, int32_t color, int32_t key,
                                          const hetra_group_options *options, hetra_group **group);

HETRA_END_DECLARATIONS

#endif
