// Rounding a double to a float. A cast would follow the thread's rounding mode, and its flushing of
// subnormals.
#ifndef HETRA_PYTHON_NEAREST_FLOAT_H
#define HETRA_PYTHON_NEAREST_FLOAT_H

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float py_nearest_float(double value) {
  if (isnan(value)) return (float)value;
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint64_t significand = (bits & ((UINT64_C(1) << 52) - 1)) | UINT64_C(1) << 52;
  int64_t binade = (int64_t)(bits >> 52 & 0x7ff) - 1023 + 126;  // 0 for the least normal floats
  int64_t dropped = binade >= 0 ? 29 : binade > -25 ? 29 - binade : 54;
  significand += (UINT64_C(1) << (dropped - 1)) - 1 + (significand >> dropped & 1);
  uint64_t magnitude = (binade > 0 ? (uint64_t)binade << 23 : 0) + (significand >> dropped);
  uint32_t code = (uint32_t)(bits >> 63 << 31 | (magnitude < 0x7f800000 ? magnitude : 0x7f800000));
  float nearest;
  memcpy(&nearest, &code, sizeof nearest);
  return nearest;
}

#endif
