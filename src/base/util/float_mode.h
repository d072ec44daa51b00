// Our arithmetic rounds to nearest and keeps subnormals, whatever mode the caller has set.
#ifndef HETRA_BASE_UTIL_FLOAT_MODE_H
#define HETRA_BASE_UTIL_FLOAT_MODE_H

#include "base/common.h"

#if defined(__x86_64__)
#define FLOAT_MODE_BITS 0xffc0  // MXCSR without its sticky exception flags
#define FLOAT_MODE_IEEE 0x1f80
static inline uint64_t float_mode_get(void) { return __builtin_ia32_stmxcsr(); }
static inline void float_mode_set(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define FLOAT_MODE_BITS UINT64_MAX  // FPCR
#define FLOAT_MODE_IEEE 0
static inline uint64_t float_mode_get(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void float_mode_set(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "Hetra runs on x86-64 and aarch64"
#endif

// Reading the mode is cheap and writing it is not. `call` must be to a function that is not
// inlined, or the compiler may move its arithmetic across the switch.
#define WITH_IEEE_MODE(call)                                       \
  do {                                                             \
    uint64_t callers = float_mode_get();                           \
    bool differs = (callers & FLOAT_MODE_BITS) != FLOAT_MODE_IEEE; \
    if (HETRA_UNLIKELY(differs)) float_mode_set(FLOAT_MODE_IEEE);  \
    call;                                                          \
    if (HETRA_UNLIKELY(differs)) float_mode_set(callers);          \
  } while (0)

#endif
