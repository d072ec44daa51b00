// Device memory with a twin on the host, which holds what the device ought to.
#ifndef HETRA_CLI_CHECK_DATA_H
#define HETRA_CLI_CHECK_DATA_H

#include "check/work.h"

typedef struct layout {
  const char *name;
  int32_t rank;
  int64_t shape[HETRA_MAX_RANK], strides[HETRA_MAX_RANK];
  bool aligned;  // the first element, to 16 bytes; otherwise to no more than it must be
} layout;

// Ways to lay out one shape, which is no multiple of any vector's width. The first is dense.
enum { LAYOUTS = 5, ROW_LENGTH = 67 };
extern const layout layouts[LAYOUTS];
layout line_of(int64_t length);

// Ways to lay out rows of any length. The first two let a kernel use its widest accesses, if the
// length does.
enum { ROW_LAYOUTS = 5 };
layout rows_of(int which, int64_t count, int64_t length);

enum { WIDE_FLOATS = 3, FLOATS = 5 };
extern const hetra_dtype floats[FLOATS];  // f32, f16, bf16, then the two of 8 bits

// Each view lies inside a larger buffer, all of which is compared.
typedef struct twin {
  hetra_view device, host;
  hetra_view device_buffer, host_buffer;
  hetra_tensor *tensor;
  int64_t count;
} twin;

typedef enum side { DEVICE, HOST } side;

// NULL for a twin that is zeros.
const hetra_view *view_on(const twin *both, side where);
hetra_stream *stream_on(const twin *both, side where);

// A new stream if the back end has them, so that work has a chance to run out of order.
hetra_stream *work_stream(hetra_device device);
// Where the CPU works out what to expect.
hetra_stream *host_stream(void);

hetra_allocator *allocator_of(hetra_device device);
void expect_statistic(hetra_device device, const char *key, int64_t expected);

bool holds_dtype(hetra_device device, hetra_dtype dtype);

#define FOR_WIDE_FLOATS(dtype, device)                              \
  for (hetra_dtype dtype = HETRA_F32; dtype <= HETRA_BF16; dtype++) \
    if (holds_dtype(device, dtype))

// A twin's two sides hold the same random bytes. A twin of numbers has values from -4 to 4 in its
// view.
twin new_twin(hetra_device device, hetra_dtype dtype, layout shape);
twin new_twin_of_numbers(hetra_device device, hetra_dtype dtype, layout shape);

// Starts this thread's random numbers afresh.
void seed_twins(int32_t seed);

// For a twin of f32, f16 or bf16 numbers with this many rows of at least 48. One keeps its numbers;
// the others get a NaN, an infinity, zeros of both signs, subnormals or values that round as ties.
enum { SPECIAL_ROWS = 6 };
void plant_special_values(const twin *both);

// Makes the device's buffer the same as the host's.
void upload(const twin *both);
// A new buffer with the device's bytes, once the work stream has passed.
char *download(const twin *both);

// Every element of the two buffers has the same bits.
void expect_same(const twin *both);
// Each pair of elements is NaN on both sides, or differs by at most `tolerance` * (1 + |the
// host's|).
void expect_close(const twin *both, double tolerance);
// As a norm's outputs must be: within one unit of a 16-bit dtype, or 2e-6 relative in f32. The host
// then takes the device's values, from which whatever follows must have been made.
void expect_near_and_adopt(const twin *both);

// Element `index`, in row-major order, of a view on the host.
void *element_at(const hetra_view *view, int64_t index);

// Row-major order makes the elements of two such views correspond.
void copy_plainly(const hetra_view *input, const hetra_view *output, int64_t count);

// Plain conversions for the five floats. Encoding rounds to nearest even, and gives false for a
// value that is not finite or rounds to beyond the dtype's largest.
double decode(hetra_dtype dtype, const void *element);
bool encode(hetra_dtype dtype, double value, void *element);

#endif
