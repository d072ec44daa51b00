// The portable kernels, in a form that compilers vectorise, and the choice among all of them.
#include "kernels.h"

#define LANES 16  // independent sums, since a compiler may not reorder a single one

SPECIALISED float dot(hetra_dtype dtype, const matrix *m, int64_t row, const float *in) {
  int64_t first = row * m->columns, c = 0;
  float lanes[LANES] = {0}, sum = 0;
  for (; c + LANES <= m->columns; c += LANES) {
    for (int64_t i = 0; i < LANES; i++) {
      lanes[i] += load_element(dtype, m->data, first + c + i) * in[c + i];
    }
  }
  for (int64_t i = 0; i < LANES; i++) sum += lanes[i];
  for (; c < m->columns; c++) sum += load_element(dtype, m->data, first + c) * in[c];
  return sum;
}

SPECIALISED void multiply_as(hetra_dtype dtype, const matrix *m, const float *in, int64_t count,
                             float *out) {
  for (int64_t r = 0; r < m->rows; r++) {
    for (int64_t v = 0; v < count; v++)
      out[v * m->rows + r] = dot(dtype, m, r, in + v * m->columns);
  }
}

static void multiply(const matrix *m, const float *in, int64_t count, float *out) {
  switch (m->dtype) {
    case HETRA_BF16: multiply_as(HETRA_BF16, m, in, count, out); break;
    case HETRA_F16: multiply_as(HETRA_F16, m, in, count, out); break;
    default: multiply_as(HETRA_F32, m, in, count, out);
  }
}

static void mix_rows(const matrix *m, const float *in, float *out) {
  const float *row = m->data;
  for (int64_t c = 0; c < m->columns; c++) out[c] = 0;
  for (int64_t r = 0; r < m->rows; r++, row += m->columns) {
    float share = in[r];
    for (int64_t c = 0; c < m->columns; c++) out[c] += share * row[c];
  }
}

hetra_status kernels_choose(const kernels **chosen) {
  static const kernels portable = {"portable", multiply, mix_rows};
  const char *isa;
  HETRA_TRY(hetra_cpu_isa(&isa));
  const kernels *fast = strcmp(isa, "scalar") == 0 ? NULL : kernels_avx2();
  *chosen = fast ? fast : &portable;
  return HETRA_OK;
}
