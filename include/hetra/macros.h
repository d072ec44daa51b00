// Linkage and attributes shared by the public headers.
#ifndef HETRA_MACROS_H
#define HETRA_MACROS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define HETRA_BEGIN_DECLARATIONS extern "C" {
#define HETRA_END_DECLARATIONS }
#else
#define HETRA_BEGIN_DECLARATIONS
#define HETRA_END_DECLARATIONS
#endif

// Calling through the GOT saves a jump, which is a good part of the cost of a guard.
#if __has_attribute(noplt)
#define HETRA_API __attribute__((visibility("default"), noplt))
#else
#define HETRA_API __attribute__((visibility("default")))
#endif
#define HETRA_MUST_CHECK __attribute__((warn_unused_result))
#define HETRA_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// Goes before a declaration that still works but has a successor, so that each use draws a warning:
//   HETRA_DEPRECATED("0.2", "use hetra_copy") HETRA_CALL hetra_status hetra_move(...);
// A program silences them by defining HETRA_ALLOW_DEPRECATED.
#ifdef HETRA_ALLOW_DEPRECATED
#define HETRA_DEPRECATED(since, advice)
#else
#define HETRA_DEPRECATED(since, advice) \
  __attribute__((deprecated("since Hetra " since ": " advice)))
#endif

// An exported function that returns a status.
#define HETRA_CALL HETRA_API HETRA_MUST_CHECK

#endif
