// The rule for a copy's arguments, which graphs apply before there is any memory.
#ifndef HETRA_OPS_COPY_H
#define HETRA_OPS_COPY_H

#include "hetra/copy.h"

// The shapes are equal, and there is a cast between the dtypes.
HETRA_MUST_CHECK hetra_status hetra_check_copy(const hetra_view *input, const hetra_view *output);

#endif
