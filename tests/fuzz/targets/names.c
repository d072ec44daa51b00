// The names of devices and dtypes, and any name on its way into a timeline's JSON.
#include <jansson.h>

#include "base/util/json.h"
#include "fuzz/target.h"

static hetra_status run_device(char *text) {
  hetra_device device = {-1, -1}, again;
  hetra_status status = hetra_device_parse(text, &device);
  uint64_t index = 0, last = (uint64_t)hetra_device_count(HETRA_DEVICE_CPU) - 1;
  bool is_cpu = strcmp(text, "cpu") == 0 ||
                (strncmp(text, "cpu:", 4) == 0 && is_decimal(text + 4, 0, last, &index));
  assert_int_equal(device.type == HETRA_DEVICE_CPU, is_cpu);
  if (is_cpu) assert_int_equal(device.index, index);
  if (status != HETRA_OK) {
    assert_true(device.type == -1 && device.index == -1);
    return status;
  }
  assert_ok(hetra_device_parse(hetra_device_label(device).text, &again));
  assert_true(hetra_device_equal(again, device));
  return HETRA_OK;
}

static hetra_status run_dtype(char *text) {
  hetra_dtype dtype, again;
  HETRA_TRY(hetra_dtype_parse(text, &dtype));
  assert_true(hetra_dtype_size(dtype) > 0);
  assert_ok(hetra_dtype_parse(hetra_dtype_name(dtype), &again));
  assert_int_equal(again, dtype);
  return HETRA_OK;
}

static json_t *quote_and_read_back(const char *text, size_t capacity) {
  char *quoted = allocate(capacity, 1);
  size_t length = hetra_json_quote(quoted, capacity, text);
  json_t *read = json_loadb(quoted, length, JSON_DECODE_ANY, NULL);
  assert_that(json_is_string(read), "jansson refuses %.*s", (int)length, quoted);
  free(quoted);
  return read;
}

static hetra_status run_json(char *text) {
  json_t *whole = quote_and_read_back(text, 6 * strlen(text) + 2);
  json_t *cut = quote_and_read_back(text, strlen(text) / 2 + 2);
  json_t *original = json_string(text);  // NULL unless it is UTF-8
  assert_true(original ? json_equal(whole, original)
                       : strstr(json_string_value(whole), "\xef\xbf\xbd") != NULL);
  assert_true(strncmp(json_string_value(whole), json_string_value(cut), json_string_length(cut)) ==
              0);
  json_decref(original);
  json_decref(cut);
  json_decref(whole);
  return HETRA_OK;
}

const fuzz_target device_target = {"device", run_device};
const fuzz_target dtype_target = {"dtype", run_dtype};
const fuzz_target json_target = {"json", run_json};
