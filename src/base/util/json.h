// Writing JSON.
#ifndef HETRA_BASE_UTIL_JSON_H
#define HETRA_BASE_UTIL_JSON_H

#include "base/common.h"

// Writes `text` as a JSON string, with its quotes and no terminator, and returns the length. Each
// byte that is not part of valid UTF-8 becomes U+FFFD. It is cut between characters to fit
// `capacity`, which is at least 2; six times the text's length plus two is always enough.
size_t hetra_json_quote(char *out, size_t capacity, const char *text);

#endif
