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

// An exported function that returns a status.
#define HETRA_CALL HETRA_API HETRA_MUST_CHECK

#endif
