// Futures: a value, and the knowledge of when it is ready.
//
// Any queued work can give one, collectives included:
//
//   HETRA_TRY(hetra_all_reduce_fused(workspace, &step, stream));
//   HETRA_TRY(hetra_future_record(result, stream, &future));
//
// A future finishes once, well or with the status and message of what failed before it. Any thread
// may use it, any number of times, and releasing it cancels nothing. Its value is a tensor or NULL;
// wherever that is an output it is borrowed from the future, and the pointer to it may be NULL.
#ifndef HETRA_FUTURE_H
#define HETRA_FUTURE_H

#include "hetra/tensor.h"

HETRA_BEGIN_DECLARATIONS

typedef struct hetra_future hetra_future;

// A future that has finished already. It keeps a reference to `value`; the caller owns the future.
HETRA_CALL hetra_status hetra_future_resolved(hetra_tensor *value, hetra_future **future);
// Like hetra_future_resolved, but finishes with the work queued so far on `stream`. Does not block.
HETRA_CALL hetra_status hetra_future_record(hetra_tensor *value, hetra_stream *stream,
                                            hetra_future **future);

// Retain and release accept NULL.
HETRA_API hetra_future *hetra_future_retain(hetra_future *future);
HETRA_API void hetra_future_release(hetra_future *future);

// Makes `stream`, on any device, wait for the future, and keeps the value's memory for it. Blocks
// only if `stream` is inline. A failure that is known by the return is returned; a later one is
// inherited by the stream.
HETRA_CALL hetra_status hetra_future_wait(hetra_future *future, hetra_stream *stream,
                                          hetra_tensor **value);

// Blocks the host. If `timeout_seconds`, which may be HETRA_NO_TIMEOUT, pass first, it fails with
// HETRA_ERROR_TIMEOUT and the future carries on.
HETRA_CALL hetra_status hetra_future_synchronize(hetra_future *future, double timeout_seconds,
                                                 hetra_tensor **value);

// Does not block. Fails if the future has.
HETRA_CALL hetra_status hetra_future_query(hetra_future *future, bool *done);

// With a failure, hetra_error_message() has its message. A callback must not wait for a stream.
typedef void (*hetra_future_callback)(void *context, hetra_status outcome, hetra_tensor *value);

// Callbacks run once each, in the order of adding, on the thread that finishes the future; or here
// and now if it has finished.
HETRA_CALL hetra_status hetra_future_on_completion(hetra_future *future,
                                                   hetra_future_callback callback, void *context);

// A table keeps futures by id, so that they and their events go at a known time. It only drops its
// own reference: whoever has another can still wait. Any thread may use it.
typedef struct hetra_future_table hetra_future_table;

HETRA_CALL hetra_status hetra_future_table_create(hetra_future_table **table);

// Drops all of its futures. Accepts NULL.
HETRA_API void hetra_future_table_destroy(hetra_future_table *table);

// Keeps a reference to the future, and drops any other that had the id.
HETRA_CALL hetra_status hetra_future_table_add(hetra_future_table *table, int64_t id,
                                               hetra_future *future);

// Removes a future and gives the caller its reference. Fails with HETRA_ERROR_NOT_FOUND.
HETRA_CALL hetra_status hetra_future_table_take(hetra_future_table *table, int64_t id,
                                                hetra_future **future);

// Removes a future and makes `stream` wait for it. Here the caller owns a reference to the value.
// If the wait cannot be arranged, the future stays.
HETRA_CALL hetra_status hetra_future_table_wait(hetra_future_table *table, int64_t id,
                                                hetra_stream *stream, hetra_tensor **value);

// Remove, clear and count accept a NULL table, and remove accepts an id that is not there.
HETRA_API void hetra_future_table_remove(hetra_future_table *table, int64_t id);
HETRA_API void hetra_future_table_clear(hetra_future_table *table);
HETRA_API int64_t hetra_future_table_count(hetra_future_table *table);

HETRA_END_DECLARATIONS

#endif
