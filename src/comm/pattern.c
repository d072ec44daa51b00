#include "comm/pattern.h"

#include "base/util/sized.h"

#define NO HETRA_USE_IGNORED
#define MAY HETRA_USE_OPTIONAL
#define MUST HETRA_USE_REQUIRED

// clang-format off
static const hetra_pattern_info presets[] = {
  // output norm  residual norm_out quant format                   moe   map   weights addend
  {0, MUST},
  {0, NO,   MUST, MUST,    MUST},
  {0, NO,   MUST, MUST,    NO,      MUST, HETRA_QUANT_FP8_STATIC},
  {0, NO,   MUST, MUST,    NO,      MUST, HETRA_QUANT_NVFP4},
  {0, NO,   MUST, MUST,    MUST,    MUST, HETRA_QUANT_FP8_STATIC},
  {0, NO,   MUST, MUST,    MUST,    MUST, HETRA_QUANT_NVFP4},
  {0, MAY,  MUST, MAY,     MUST,    MAY,  HETRA_QUANT_NVFP4,       MUST, NO,   MUST,   MUST},
  {0, NO,   MUST, MUST,    MUST,    MAY,  HETRA_QUANT_NVFP4,       MUST, MUST, MAY,    MAY},
  {0, NO,   MUST, MUST,    NO,      MUST, HETRA_QUANT_FP8_GROUP},
  {0, NO,   MUST, MUST,    MUST,    MUST, HETRA_QUANT_FP8_GROUP},
  {0, NO,   MUST, MUST,    NO,      MUST, HETRA_QUANT_FP8_DYNAMIC},
  {0, NO,   MUST, MUST,    MUST,    MUST, HETRA_QUANT_FP8_DYNAMIC},
};
// clang-format on

static hetra_status check_known(hetra_pattern pattern) {
  if ((uint32_t)pattern < HETRA_COUNT_OF(presets)) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED,
                    "pattern %d is not one that this library has; it has 0 to %zu", pattern,
                    HETRA_COUNT_OF(presets) - 1);
}

hetra_status hetra_pattern_get_info(hetra_pattern pattern, hetra_pattern_info *info) {
  HETRA_TRY(check_known(pattern));
  return HETRA_SIZED_WRITE(hetra_pattern_info, addend, &presets[pattern], info);
}

static HETRA_COLD hetra_status lacks(hetra_pattern pattern, const char *name) {
  return HETRA_INVALID("%s is missing, and pattern %d needs it", name, pattern);
}

// For a pointer `name` in `options`, which the preset has a use for.
#define APPLY(options, name)                                                             \
  do {                                                                                   \
    if (presets[pattern].name == NO) (options)->name = NULL;                             \
    if (presets[pattern].name == MUST && !(options)->name) return lacks(pattern, #name); \
  } while (0)

static hetra_status apply_to_norm(hetra_pattern pattern, hetra_fusion *fusion, hetra_norm *norm) {
  APPLY(fusion, norm);
  if (!fusion->norm) return HETRA_OK;
  HETRA_TRY(HETRA_SIZED_READ(hetra_norm, weight_bias, fusion->norm, norm));
  norm->struct_size = sizeof *norm;
  fusion->norm = norm;
  APPLY(norm, residual_out);
  APPLY(norm, norm_out);
  return HETRA_OK;
}

static hetra_status apply_to_moe(hetra_pattern pattern, hetra_fusion *fusion, hetra_moe *moe) {
  APPLY(fusion, moe);
  if (!fusion->moe) return HETRA_OK;
  HETRA_TRY(HETRA_SIZED_READ(hetra_moe, addend, fusion->moe, moe));
  moe->struct_size = sizeof *moe;
  fusion->moe = moe;
  APPLY(moe, index_map);
  APPLY(moe, weights);
  APPLY(moe, addend);
  return HETRA_OK;
}

static hetra_status apply_to_quant(hetra_pattern pattern, hetra_fusion *fusion,
                                   hetra_quant *quant) {
  APPLY(fusion, quant);
  if (!fusion->quant) return HETRA_OK;
  HETRA_TRY(HETRA_SIZED_READ(hetra_quant, group_size, fusion->quant, quant));
  quant->struct_size = sizeof *quant;
  quant->format = presets[pattern].format;
  bool wanted = presets[pattern].quant == MUST || quant->quant_out || quant->scale_out;
  fusion->quant = wanted ? quant : NULL;
  return HETRA_OK;
}

hetra_status hetra_pattern_apply(hetra_pattern pattern, hetra_fusion *fusion,
                                 hetra_stages *stages) {
  HETRA_TRY(check_known(pattern));
  APPLY(fusion, output);
  HETRA_TRY(apply_to_moe(pattern, fusion, &stages->moe));
  HETRA_TRY(apply_to_norm(pattern, fusion, &stages->norm));
  return apply_to_quant(pattern, fusion, &stages->quant);
}

hetra_pattern hetra_pattern_nearest(const hetra_moe *moe, hetra_quant_format format,
                                    bool norm_out) {
  if (moe) {
    return moe->index_map ? HETRA_PATTERN_MOE_FINALIZE_RESIDUAL_RMS_NORM
                          : HETRA_PATTERN_MOE_REDUCTION_RESIDUAL_RMS_NORM;
  }
  hetra_pattern pattern = HETRA_PATTERN_RESIDUAL_RMS_NORM;
  while (presets[pattern].format != format || (presets[pattern].norm_out == MUST) != norm_out) {
    pattern++;
  }
  return pattern;
}
