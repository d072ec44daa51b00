#include "cpu/kernels/isa.h"

#include "base/os/config.h"
#include "base/os/error.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
  unsigned a, b, c, d;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) &&
         (c & bit_FMA);
}

static bool has_avx512(void) {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}
#endif

static bool always(void) { return true; }

// Best first.
static const struct {
  const hetra_isa *isa;
  bool (*runs_here)(void);
} variants[] = {
#if defined(__x86_64__)
    {&hetra_isa_avx512, has_avx512},
    {&hetra_isa_avx2, has_avx2},
#elif defined(__aarch64__)
    {&hetra_isa_neon, always},
#endif
    {&hetra_isa_scalar, always},
};

static HETRA_COLD hetra_status choose(const hetra_isa **isa) {
  const char *wanted = hetra_config_text("HETRA_ISA");
  char usable[64] = "";
  for (size_t i = 0; i < HETRA_COUNT_OF(variants); i++) {
    if (!variants[i].runs_here()) continue;
    if (!wanted || hetra_config_is(wanted, variants[i].isa->name)) {
      *isa = variants[i].isa;
      return HETRA_OK;
    }
    hetra_append(usable, sizeof usable, "%s%s", *usable ? ", " : "", variants[i].isa->name);
  }
  return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                    "HETRA_ISA is \"%s\", but this build on this processor has only: %s", wanted,
                    usable);
}

hetra_status hetra_isa_select(const hetra_isa **isa) {
  // Relaxed: it points to a constant, and racing threads choose the same.
  static _Atomic(const hetra_isa *) chosen;
  const hetra_isa *choice = atomic_load_explicit(&chosen, memory_order_relaxed);
  if (HETRA_UNLIKELY(!choice)) {
    HETRA_TRY(choose(&choice));
    atomic_store_explicit(&chosen, choice, memory_order_relaxed);
  }
  *isa = choice;
  return HETRA_OK;
}
