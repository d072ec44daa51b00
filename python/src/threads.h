// The GIL: letting it go for a wait, and getting it on the library's threads.
#ifndef HETRA_PYTHON_THREADS_H
#define HETRA_PYTHON_THREADS_H

#include "binding.h"

// ---- Without the GIL (threads.c)

// Makes a call that may block, and raises if it fails: `if (!PY_UNLOCKED(hetra_barrier(...)))`.
// The call's arguments are worked out without the GIL too.
#define PY_UNLOCKED(call) (py_unlock(), py_relock(call))
void py_unlock(void);
bool py_relock(hetra_status status);

// The interrupt hook for hetra_group_options, which runs Python's signal handlers. If one raises
// inside PY_UNLOCKED, so does the call. Elsewhere the exception stays set, and the next
// py_was_interrupted on the thread says so. Neither needs the GIL.
bool py_interrupt(void *unused);
bool py_was_interrupted(void);

// ---- Callbacks

typedef struct py_entry {
  bool was_unlocked;
  PyGILState_STATE state;
} py_entry;

// Takes the GIL on any thread. Fails, and must not be left, once the interpreter is exiting.
hetra_status py_enter(py_entry *entry);
void py_leave(py_entry entry);

// Like py_enter, for a short callback that is made under a lock. An exiting interpreter ends other
// threads where they stand, so it waits for these first, and then lets only its own thread in.
hetra_status py_enter_under_lock(py_entry *entry);
void py_leave_under_lock(py_entry entry);

// References that keep objects alive for queued work. Any thread may release them without the GIL.
typedef struct py_keepalive {
  struct py_keepalive *next;
  int32_t count;
  PyObject *objects[];
} py_keepalive;

// Adds a reference to each object.
py_keepalive *py_keepalive_create(int32_t count, PyObject *const *objects);

// Needs no GIL, and fits as a tensor's deleter. The references go at the next py_collect, which
// follows every PY_UNLOCKED and which the interpreter is asked for.
void py_keepalive_release(void *pointer);
void py_collect(void);

// ---- Waits that Ctrl-C interrupts, leaving the work alone (wait.c)

bool py_wait_stream(hetra_stream *stream);
bool py_wait_event(hetra_event *event);
bool py_wait_tensor(hetra_tensor *tensor);  // the work on its memory, and on its current stream
bool py_wait_future(hetra_future *future, double timeout_seconds);  // from 0 to infinity

// As hetra_stream_wait_event and hetra_stream_wait_stream, which block if `stream` is inline.
bool py_stream_wait_event(hetra_stream *stream, hetra_event *event);
bool py_stream_wait_stream(hetra_stream *stream, hetra_stream *other);

// Any other call that blocks. It may run on another thread and outlive the wait, so it works on a
// copy of the argument, and `task.finish` lets go of what that holds.
bool py_wait_task(hetra_task task, void *argument, size_t size);

// Whether the stream runs work in the calling thread. Needs no GIL.
bool py_stream_is_inline(hetra_stream *stream);

#endif
