// The collectives inside the core.
#ifndef HETRA_COMM_COLLECTIVES_H
#define HETRA_COMM_COLLECTIVES_H

#include "comm/group/call.h"
#include "hetra/collectives.h"

// Checks the arguments of hetra_all_reduce and describes the call, without making it.
HETRA_MUST_CHECK hetra_status hetra_check_all_reduce(
    const hetra_group *group, const hetra_view *input, const hetra_view *output,
    hetra_operator combiner, hetra_operands *operands, hetra_description *description);

#endif
