#include "json.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

// The length of the well-formed UTF-8 character of several bytes at `text`, or 0.
static int wide_character_length(const unsigned char *text) {
  static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
  if (*text < 0xc0 || *text >= 0xf8) return 0;
  int length = 2 + (*text >= 0xe0) + (*text >= 0xf0);
  uint32_t code = *text & (0x7fU >> length);
  for (int i = 1; i < length; i++) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3fU);
  }
  bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= least[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

void print_json_string(const char *before, const char *value) {
  printf("%s\"", before);
  for (const unsigned char *at = (const unsigned char *)value; at && *at; at++) {
    int length = wide_character_length(at);
    if (length) {
      fwrite(at, 1, (size_t)length, stdout);
      at += length - 1;
    } else if (*at < ' ' || *at >= 0x80) {
      printf("\\u%04x", *at < ' ' ? *at : 0xfffdU);
    } else {
      printf("%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
    }
  }
  putchar('"');
}

void print_json_member(const char *before, const char *key, const char *value) {
  print_json_string(before, key);
  print_json_string(": ", value);
}
