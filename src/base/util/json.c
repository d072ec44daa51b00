#include "base/util/json.h"

// Of the character at `bytes`, or 0 if it is malformed, overlong, a surrogate or past U+10FFFF.
static size_t character_length(const uint8_t *bytes) {
  if (bytes[0] < 0x80) return 1;
  if (bytes[0] < 0xc0 || bytes[0] > 0xf4) return 0;
  size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
  uint32_t code = bytes[0] & (0x7fU >> length);
  for (size_t i = 1; i < length; i++) {
    if ((bytes[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (bytes[i] & 0x3fU);
  }
  static const uint32_t lowest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
  bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < lowest[length] || code > 0x10ffff || is_surrogate ? 0 : length;
}

// Writes the character at *text, moving that past it, and returns the length written.
static size_t escape(const uint8_t **text, char out[6]) {
  uint8_t first = **text;
  size_t length = character_length(*text);
  const void *from = length ? (const void *)*text : "\xef\xbf\xbd";
  *text += length ? length : 1;
  // The short forms matter: Perfetto shows a \u escape as it is written.
  static const char letters[0x80] = {['"'] = '"',  ['\\'] = '\\', ['\b'] = 'b', ['\f'] = 'f',
                                     ['\n'] = 'n', ['\r'] = 'r',  ['\t'] = 't'};
  if (first < sizeof letters && letters[first]) {
    memcpy(out, (char[]){'\\', letters[first]}, 2);
    return 2;
  }
  if (first < 0x20) {
    static const char hex[] = "0123456789abcdef";
    memcpy(out, (char[]){'\\', 'u', '0', '0', hex[first >> 4], hex[first & 15]}, 6);
    return 6;
  }
  memcpy(out, from, length ? length : 3);
  return length ? length : 3;
}

static bool is_plain(uint8_t byte) {
  return byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\';
}

size_t hetra_json_quote(char *out, size_t capacity, const char *text) {
  assert(capacity >= 2);
  size_t used = 0;
  out[used++] = '"';
  for (const uint8_t *next = (const uint8_t *)text; *next && used + 1 < capacity;) {
    if (is_plain(*next)) {
      out[used++] = (char)*next++;
      continue;
    }
    char escaped[6];
    size_t length = escape(&next, escaped);
    if (used + length >= capacity) break;
    memcpy(out + used, escaped, length);
    used += length;
  }
  out[used++] = '"';
  return used;
}
