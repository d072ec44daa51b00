// A fill goes piece by piece, in row-major order: words, then values, then the output's dtype and
// strides, all within the nearest cache.
#include "cpu/kernels/random.h"

#include "kernel/rows.h"

#define PIECE 2048

// Some consecutive elements.
typedef struct piece {
  int64_t first, count;
  int64_t padded;  // the count, in whole grains
} piece;

typedef struct operand {
  hetra_dtype dtype;
  hetra_rows rows;
  bool dense;
} operand;

static void describe(const hetra_view *view, operand *out) {
  out->dtype = view->dtype;
  hetra_rows_init(&out->rows, view, hetra_dtype_size(view->dtype));
  out->dense = hetra_rows_are_dense(&out->rows);
}

// Where to put a piece's packed elements: in their final place, or else in `spare`.
static char *destination(const operand *to, piece at, char *spare) {
  bool direct = to->dense && at.count == at.padded;
  return direct ? to->rows.data + at.first * to->rows.element_size : spare;
}

static void deliver(const operand *to, piece at, const char *packed) {
  if (packed != destination(to, at, NULL)) hetra_rows_write(&to->rows, at.first, at.count, packed);
}

static void make_words(const hetra_isa *isa, const hetra_draw *draw, piece at, char *words) {
  isa->philox(draw->seed, (draw->offset + (uint64_t)at.first) / 4, 0, words, at.padded);
}

static void deliver_f32(const hetra_isa *isa, const operand *to, piece at, const char *values) {
  alignas(64) char spare[PIECE * 4];
  char *packed = destination(to, at, spare);
  isa->cast(to->dtype, packed, HETRA_F32, values, at.padded);
  deliver(to, at, packed);
}

static void fill_floats(const hetra_isa *isa, const hetra_kernel *kernel, const operand *to,
                        piece at) {
  alignas(64) char spare[PIECE * 4];
  char *values = to->dtype == HETRA_F32 ? destination(to, at, spare) : spare;
  make_words(isa, &kernel->with.draw, at, values);
  (kernel->kind == HETRA_KERNEL_UNIFORM ? isa->uniform : isa->normal)(&kernel->with.draw, values,
                                                                      at.padded);
  if (to->dtype == HETRA_F32) {
    deliver(to, at, values);
  } else {
    deliver_f32(isa, to, at, values);
  }
}

#define CONVERT_EACH(type, expression)                                \
  for (int64_t i = 0; i < at.padded; i++) {                           \
    type value = (type)(expression);                                  \
    memcpy(packed + i * (int64_t)sizeof value, &value, sizeof value); \
  }

static void fill_integers(const hetra_isa *isa, const hetra_draw *draw, const operand *to,
                          piece at) {
  alignas(64) uint32_t above[PIECE];
  alignas(64) char spare[PIECE * 8];
  make_words(isa, draw, at, (char *)above);
  isa->integers(draw, (char *)above, at.padded);
  int64_t low = draw->from.integers.low;
  char *packed = destination(to, at, spare);
  switch (to->dtype) {
    case HETRA_F32:
    case HETRA_F16:
    case HETRA_BF16:
    case HETRA_E4M3:
    case HETRA_E5M2:
      packed = spare;
      CONVERT_EACH(float, (int32_t)low + (int32_t)above[i])
      deliver_f32(isa, to, at, packed);
      return;
    case HETRA_F64: CONVERT_EACH(double, low + above[i]) break;
    case HETRA_I64:
    case HETRA_U64: CONVERT_EACH(int64_t, low + above[i]) break;
    case HETRA_I32:
    case HETRA_U32: CONVERT_EACH(uint32_t, low + above[i]) break;
    case HETRA_I16:
    case HETRA_U16: CONVERT_EACH(uint16_t, low + above[i]) break;
    case HETRA_I8:
    case HETRA_U8:
    case HETRA_E2M1X2:
    case HETRA_BOOL: CONVERT_EACH(uint8_t, low + above[i]) break;
  }
  deliver(to, at, packed);
}

// `mask` may be NULL.
static void drop_out(const hetra_isa *isa, const hetra_draw *draw, const operand *from,
                     const operand *to, const operand *mask, piece at) {
  alignas(64) char values[PIECE * 4], widened[PIECE * 4], kept[PIECE];
  const char *input = destination(from, at, values);
  if (input == values) {
    memset(values, 0, (size_t)(at.padded * from->rows.element_size));
    hetra_rows_read(&from->rows, at.first, at.count, values);
  }
  isa->cast(HETRA_F32, widened, from->dtype, input, at.padded);
  make_words(isa, draw, at, values);
  isa->dropout(draw, values, widened, kept, at.padded);
  deliver_f32(isa, to, at, values);
  if (mask) deliver(mask, at, kept);
}

void hetra_cpu_draw(const hetra_isa *isa, const hetra_kernel *kernel) {
  bool is_dropout = kernel->kind == HETRA_KERNEL_DROPOUT;
  bool masked = is_dropout && kernel->dropout.mask;
  operand input, output, mask;
  describe(is_dropout ? kernel->dropout.output : kernel->generate.output, &output);
  if (is_dropout) describe(kernel->dropout.input, &input);
  if (masked) describe(kernel->dropout.mask, &mask);
  int64_t total = output.rows.count * output.rows.length;
  for (piece at = {0}; (at.count = hetra_min(PIECE, total - at.first)) > 0; at.first += at.count) {
    at.padded = hetra_round_up(at.count, HETRA_DRAW_GRAIN);
    if (is_dropout) {
      drop_out(isa, &kernel->with.draw, &input, &output, masked ? &mask : NULL, at);
    } else if (kernel->kind == HETRA_KERNEL_INTEGERS) {
      fill_integers(isa, &kernel->with.draw, &output, at);
    } else {
      fill_floats(isa, kernel, &output, at);
    }
  }
}
