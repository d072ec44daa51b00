// Settings from the environment. Blanks around a value, such as the carriage return of a file that
// was saved on Windows, are no part of it, and a variable with no value counts as unset.
#ifndef HETRA_BASE_OS_CONFIG_H
#define HETRA_BASE_OS_CONFIG_H

#include "base/os/clock.h"

// NULL if unset. It may end in blanks.
const char *hetra_config_text(const char *name);
// Like hetra_config_text, but NULL in a set-user-ID or otherwise privileged program.
const char *hetra_config_trusted_text(const char *name);

// The length of a variable's text without the blanks at its end.
int hetra_config_length(const char *text);
// Whether a variable's text is `word`, in any case.
bool hetra_config_is(const char *text, const char *word);

// Each parser leaves `value` alone if the variable is unset, and quotes it if it is malformed.
HETRA_MUST_CHECK hetra_status hetra_config_integer(const char *name, int32_t lowest,
                                                   int32_t highest, int32_t *value);
// Positive seconds with a point for a decimal mark in any locale, or "none" or "inf" for ever.
HETRA_MUST_CHECK hetra_status hetra_config_duration(const char *name, int64_t *value);

// The default of HETRA_TIMEOUT.
#define HETRA_DEFAULT_TIMEOUT (600 * HETRA_SECOND)

// Reads decimal digits at *text, moving it past them. False if there are none or they overflow.
bool hetra_scan_integer(const char **text, int64_t *value);

#endif
