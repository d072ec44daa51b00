// How parts of views stream between ranks: every collective but the barrier and the all-reduce.
//
// Each rank says which part of its input is for each rank, and where in its output each rank's
// elements belong. Elements that several ranks send to one place are combined.
#ifndef HETRA_COMM_CPU_ROUTING_H
#define HETRA_COMM_CPU_ROUTING_H

#include "comm/group/call.h"

// What a view has to do with each rank.
typedef enum hetra_cut {
  HETRA_CUT_NOTHING,   // the view is ignored
  HETRA_CUT_ROOT,      // all of it is for the root, or from it
  HETRA_CUT_EVERYONE,  // all of it is for every rank, or from every rank
  HETRA_CUT_PARTS,     // it has a part for each rank, or from each
} hetra_cut;

typedef struct hetra_side {
  hetra_cut cut;
  const hetra_view *view;
  const int64_t *counts;  // of its parts; NULL if they are equal
} hetra_side;

typedef struct hetra_routing {
  hetra_description description;
  hetra_side input, output;
} hetra_routing;

// Queues a routing that has been checked, and whose views are `operands`.
HETRA_MUST_CHECK hetra_status hetra_routing_submit(hetra_group *group, const hetra_routing *routing,
                                                   const hetra_operands *operands,
                                                   hetra_stream *stream);

#endif
