// Memory sets the pace of a transpose, so the 16-byte vectors that every processor has are enough.
#include "cpu/kernels/transpose.h"

#include "kernel/rows.h"

#define WIDTH 16

typedef uint8_t bytes __attribute__((vector_size(WIDTH)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bytes){__VA_ARGS__})
#endif

// Where byte i comes from when elements are taken from each vector in turn, from byte `start` on.
#define SOURCE(i, size, start) \
  ((start) + (i) / (size) % 2 * WIDTH + (i) / (2 * (size)) * (size) + (i) % (size))
#define FOUR_SOURCES(i, ...)                                                      \
  SOURCE(i, __VA_ARGS__), SOURCE(i + 1, __VA_ARGS__), SOURCE(i + 2, __VA_ARGS__), \
      SOURCE(i + 3, __VA_ARGS__)
#define ZIP(a, b, ...)                                                      \
  SHUFFLE(a, b, FOUR_SOURCES(0, __VA_ARGS__), FOUR_SOURCES(4, __VA_ARGS__), \
          FOUR_SOURCES(8, __VA_ARGS__), FOUR_SOURCES(12, __VA_ARGS__))
#define ZIP_ELEMENTS(a, b, size, start) \
  ((size) == 1   ? ZIP(a, b, 1, start)  \
   : (size) == 2 ? ZIP(a, b, 2, start)  \
   : (size) == 4 ? ZIP(a, b, 4, start)  \
                 : ZIP(a, b, 8, start))

#define EACH(i, count) _Pragma("GCC unroll 16") for (int64_t i = 0; i < (count); i++)

// Zipping the first half of the rows with the second, log2(side) times, transposes them.
HETRA_INLINE void transpose_square(hetra_strip to, hetra_strip from, int64_t size) {
  int64_t side = WIDTH / size;
  bytes row[WIDTH], zipped[WIDTH];
  EACH (i, side) memcpy(&row[i], from.data + i * from.step, WIDTH);
  EACH (pass, __builtin_ctzll((uint64_t)side)) {
    EACH (i, side / 2) {
      zipped[2 * i] = ZIP_ELEMENTS(row[i], row[i + side / 2], size, 0);
      zipped[2 * i + 1] = ZIP_ELEMENTS(row[i], row[i + side / 2], size, WIDTH / 2);
    }
    EACH (i, side) row[i] = zipped[i];
  }
  EACH (i, side) memcpy(to.data + i * to.step, &row[i], WIDTH);
}

HETRA_INLINE hetra_strip corner(hetra_strip matrix, int64_t row, int64_t column, int64_t size) {
  return (hetra_strip){matrix.data + row * matrix.step + column * size, matrix.step};
}

HETRA_INLINE void transpose(hetra_strip to, hetra_strip from, int64_t rows, int64_t columns,
                            int64_t size) {
  int64_t side = WIDTH / size, whole_rows = rows / side * side, whole = columns / side * side;
  for (int64_t i = 0; i < whole_rows; i += side) {
    for (int64_t j = 0; j < whole; j += side) {
      transpose_square(corner(to, j, i, size), corner(from, i, j, size), size);
    }
  }
  for (int64_t i = whole_rows; i < rows; i++) {
    hetra_strip_copy(corner(to, 0, i, size), (hetra_strip){from.data + i * from.step, size}, whole,
                     size);
  }
  for (int64_t j = whole; j < columns; j++) {
    hetra_strip_copy((hetra_strip){to.data + j * to.step, size}, corner(from, 0, j, size), rows,
                     size);
  }
}

void hetra_transpose(hetra_strip to, hetra_strip from, int64_t rows, int64_t columns,
                     int64_t element_size) {
  switch (element_size) {
    case 1: transpose(to, from, rows, columns, 1); break;
    case 2: transpose(to, from, rows, columns, 2); break;
    case 4: transpose(to, from, rows, columns, 4); break;
    default: transpose(to, from, rows, columns, 8); break;
  }
}
