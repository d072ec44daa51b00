#include "base/os/config.h"

#include <locale.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/os/error.h"

#define BLANKS " \t\r\n"

const char *hetra_config_text(const char *name) {
  const char *text = getenv(name);
  if (text) text += strspn(text, BLANKS);
  return text && *text ? text : NULL;
}

const char *hetra_config_trusted_text(const char *name) {
  return secure_getenv(name) ? hetra_config_text(name) : NULL;
}

int hetra_config_length(const char *text) {
  size_t length = strlen(text);
  while (length > 0 && strchr(BLANKS, text[length - 1])) length--;
  return (int)length;
}

// Not tolower, whose letters depend on the locale.
static int lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

bool hetra_config_is(const char *text, const char *word) {
  for (; *word; text++, word++) {
    if (lower(*text) != lower(*word)) return false;
  }
  return hetra_config_length(text) == 0;
}

bool hetra_scan_integer(const char **text, int64_t *value) {
  const char *digit = *text;
  int64_t number = 0;
  for (; *digit >= '0' && *digit <= '9'; digit++) {
    if (!hetra_multiply(number, 10, &number) || !hetra_add(number, *digit - '0', &number)) {
      return false;
    }
  }
  if (digit == *text) return false;
  *text = digit;
  *value = number;
  return true;
}

hetra_status hetra_config_integer(const char *name, int32_t lowest, int32_t highest,
                                  int32_t *value) {
  const char *text = hetra_config_text(name), *end = text;
  if (!text) return HETRA_OK;
  int64_t number;
  if (!hetra_scan_integer(&end, &number) || hetra_config_length(end) || number < lowest ||
      number > highest) {
    return HETRA_INVALID("%s is \"%s\"; it must be a whole number from %d to %d", name, text,
                         lowest, highest);
  }
  *value = (int32_t)number;
  return HETRA_OK;
}

hetra_status hetra_config_duration(const char *name, int64_t *value) {
  const char *text = hetra_config_text(name);
  if (!text) return HETRA_OK;
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
  if (!plain) return HETRA_FAIL_ERRNO("cannot read %s", name);
  char *end;
  double seconds = strtod_l(hetra_config_is(text, "none") ? "inf" : text, &end, plain);
  freelocale(plain);
  if (hetra_config_length(end) || !(seconds > 0)) {
    return HETRA_INVALID("%s is \"%s\"; it must be a positive number of seconds, or \"none\"", name,
                         text);
  }
  *value = hetra_duration(seconds);
  return HETRA_OK;
}
