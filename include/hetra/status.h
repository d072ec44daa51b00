// Errors. A fallible call returns a status and, unless that is HETRA_OK, leaves a message for the
// calling thread. Outputs are set only on success.
#ifndef HETRA_STATUS_H
#define HETRA_STATUS_H

#include "hetra/macros.h"

HETRA_BEGIN_DECLARATIONS

typedef enum hetra_status {
  HETRA_OK = 0,
  HETRA_ERROR_INVALID_ARGUMENT = 1,
  HETRA_ERROR_OVERFLOW = 2,  // a size does not fit in 63 bits
  HETRA_ERROR_OUT_OF_MEMORY = 3,
  HETRA_ERROR_UNSUPPORTED = 4,
  HETRA_ERROR_NOT_FOUND = 5,
  HETRA_ERROR_INVALID_STATE = 6,  // closed, not yet recorded, or inherited through fork
  HETRA_ERROR_BUSY = 7,           // another thread or job holds what the call needs
  HETRA_ERROR_SYSTEM = 8,         // the operating system or a driver refused
  HETRA_ERROR_INCOMPATIBLE = 9,   // versions that cannot work together
  HETRA_ERROR_TIMEOUT = 10,
  HETRA_ERROR_INTERRUPTED = 11,   // a rank's interrupt hook asked to stop
  HETRA_ERROR_ABORTED = 12,       // a rank aborted the group, or the caller's own work gave up
  HETRA_ERROR_PEER_DIED = 13,     // a rank's process ended while it was a member
  HETRA_ERROR_PEER_LEFT = 14,     // a rank closed its group while others still needed it
  HETRA_ERROR_MISMATCH = 15,      // ranks disagree on a call or on their group
  HETRA_ERROR_NO_TRANSPORT = 16,  // ranks share no memory
} hetra_status;

// In place of a number of seconds: wait for as long as it takes.
#define HETRA_NO_TIMEOUT (-1.0)

// A few static words for `status`, such as "invalid argument".
HETRA_API const char *hetra_status_name(hetra_status status);

// What went wrong in this thread's last failed call. Never NULL; valid until the thread next calls
// into Hetra.
HETRA_API const char *hetra_error_message(void);

// Sets this thread's message and returns `status`: how a host function or a back end reports a
// failure. The arguments may include hetra_error_message().
HETRA_CALL hetra_status hetra_fail(hetra_status status, const char *format, ...) HETRA_PRINTF(2);

// Returns from the enclosing function if `call` fails.
#define HETRA_TRY(call)                                          \
  do {                                                           \
    hetra_status hetra_try_status_ = (call);                     \
    if (hetra_try_status_ != HETRA_OK) return hetra_try_status_; \
  } while (0)

HETRA_END_DECLARATIONS

#endif
