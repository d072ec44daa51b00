// Futures that the core finishes by hand.
#ifndef HETRA_FUTURE_FUTURE_H
#define HETRA_FUTURE_FUTURE_H

#include "base/error.h"
#include "hetra/future.h"

// An unfinished future with no value, recycled if there is one.
HETRA_MUST_CHECK hetra_status hetra_promise_create(hetra_future **future);

// Takes over `failure`, which is NULL for success. The caller holds a reference throughout.
void hetra_promise_finish(hetra_future *future, hetra_failure *failure);

// Sees that at least `count` are ready to be recycled.
HETRA_MUST_CHECK hetra_status hetra_promise_reserve(int32_t count);

// Whether it has finished, well or not.
bool hetra_future_is_done(hetra_future *future);

#endif
