// Cliques: all the ranks of a group in one process, made and driven by one thread.
#ifndef HETRA_CLIQUE_H
#define HETRA_CLIQUE_H

#include "hetra/fusion.h"
#include "hetra/operator.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_clique hetra_clique;

// Creates a group with rank i on `devices[i]`, which need not differ, and a workspace for each
// rank. The workspace's `device` is ignored, and either options may be NULL. Blocks until that is
// done.
HETRA_CALL hetra_status hetra_clique_create(int32_t size, const hetra_device *devices,
                                            const hetra_group_options *group_options,
                                            const hetra_workspace_options *workspace_options,
                                            hetra_clique **clique);

// Does not wait, and calls already queued still run. Accepts NULL.
HETRA_API void hetra_clique_destroy(hetra_clique *clique);

// Borrowed from the clique; NULL if there is no such rank. Any other collective can be made on
// these, given a stream for each rank that is neither inline nor another rank's.
HETRA_API hetra_group *hetra_clique_group(const hetra_clique *clique, int32_t rank);
HETRA_API hetra_workspace *hetra_clique_workspace(const hetra_clique *clique, int32_t rank);

// A clique's collectives make every rank's call, and each array has an entry for each rank. A
// rank's part runs in the order of its stream, which other ranks may share; so it blocks if that is
// the inline one. A NULL stream, or NULL for all, is the current one of the rank's device.
//
// If any rank's argument is refused, the ranks' calls differ, or an output overlaps another rank's
// operands, none is made. A call made while another thread is inside one is refused with
// HETRA_ERROR_BUSY.
HETRA_CALL hetra_status hetra_clique_all_reduce(hetra_clique *clique, const hetra_view *inputs,
                                                const hetra_view *outputs, hetra_operator combiner,
                                                hetra_stream *const *streams);
HETRA_CALL hetra_status hetra_clique_all_reduce_fused(hetra_clique *clique,
                                                      const hetra_fusion *const *fusions,
                                                      hetra_stream *const *streams);

HETRA_END_DECLARATIONS

#endif
