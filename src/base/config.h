// Settings from the environment. An empty variable counts as unset.
#ifndef HETRA_BASE_CONFIG_H
#define HETRA_BASE_CONFIG_H

#include "base/common.h"

// NULL if unset.
const char *hetra_config_text(const char *name);
// Also NULL if the program has privileges that whoever started it lacks.
const char *hetra_config_trusted_text(const char *name);

// Both leave `value` alone if the variable is unset, and quote it if it is malformed.
HETRA_MUST_CHECK hetra_status hetra_config_integer(const char *name, int32_t lowest,
                                                   int32_t highest, int32_t *value);
// Positive seconds with a point for a decimal mark in any locale, or "none" or "inf" for ever.
HETRA_MUST_CHECK hetra_status hetra_config_duration(const char *name, int64_t *value);

// Reads decimal digits at *text, moving it past them. False if there are none or they overflow.
bool hetra_scan_integer(const char **text, int64_t *value);

#endif
