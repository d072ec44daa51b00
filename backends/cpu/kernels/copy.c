// A copy may visit its elements in any order. It follows the output's memory, merges what axes it
// can, and goes tile by tile where the input's memory runs another way.
#include "cpu/kernels/copy.h"

#include "cpu/kernels/transpose.h"
#include "kernel/rows.h"

#define PIECE 256       // elements gathered or scattered around one cast
#define SHORT_RUN 8     // elements that are not worth a call of their own
#define TILE_BYTES 256  // of each row of a transposed tile
#define TILE_ROWS 64

typedef struct axis {
  int64_t size;
  int64_t to, from;  // strides in bytes
} axis;

typedef struct plan {
  const hetra_isa *isa;
  hetra_dtype to_dtype, from_dtype;
  int64_t to_size, from_size;
  char *to, *from;
  int32_t rank;               // at least two
  axis axes[HETRA_MAX_RANK];  // innermost first
} plan;

// ---- Runs

static void cast_run(const plan *p, hetra_strip to, hetra_strip from, int64_t count) {
  bool gather = from.step != p->from_size, scatter = to.step != p->to_size;
  int64_t most = gather || scatter ? PIECE : count;
  alignas(64) char gathered[PIECE * sizeof(float)], converted[PIECE * sizeof(float)];
  for (int64_t done = 0; done < count; done += most) {
    int64_t length = hetra_min(most, count - done);
    hetra_strip in = {from.data + done * from.step, from.step};
    hetra_strip out = {to.data + done * to.step, to.step};
    if (gather) hetra_strip_copy((hetra_strip){gathered, p->from_size}, in, length, p->from_size);
    p->isa->cast(p->to_dtype, scatter ? converted : out.data, p->from_dtype,
                 gather ? gathered : in.data, length);
    if (scatter) hetra_strip_copy(out, (hetra_strip){converted, p->to_size}, length, p->to_size);
  }
}

static void repeat_run(const plan *p, char *to, const char *element, int64_t count) {
  uint64_t pattern = 0;
  memcpy(&pattern, element, (size_t)p->to_size);
  for (int64_t bits = 8 * p->to_size; bits < 64; bits *= 2) pattern |= pattern << bits;
  if (pattern == (pattern << 8 | pattern >> 56)) {
    memset(to, *element, (size_t)(count * p->to_size));
  } else {
    p->isa->repeat(to, pattern, count * p->to_size);
  }
}

static void copy_run(const plan *p, hetra_strip to, hetra_strip from, int64_t count) {
  if (p->to_dtype != p->from_dtype) {
    cast_run(p, to, from, count);
  } else if (from.step == 0 && to.step == p->to_size) {
    repeat_run(p, to.data, from.data, count);
  } else {
    hetra_strip_copy(to, from, count, p->to_size);
  }
}

// ---- Planes, which are the two innermost axes

static void copy_tile(const plan *p, char *to, char *from, axis along, axis across) {
  for (int64_t i = 0; i < across.size; i++) {
    copy_run(p, (hetra_strip){to + i * across.to, along.to},
             (hetra_strip){from + i * across.from, along.from}, along.size);
  }
}

static void prefetch_rows(const char *first, int64_t rows, int64_t pitch, int64_t bytes) {
  for (int64_t i = 0; i < rows; i++) {
    for (int64_t j = 0; j < bytes; j += 64) hetra_prefetch((uintptr_t)(first + i * pitch + j));
  }
}

// Through a buffer, so that both sides move whole cache lines, whatever their strides do to the
// cache's sets.
static void transpose_tile(const plan *p, char *to, char *from, axis along, axis across) {
  alignas(64) char buffer[TILE_ROWS * TILE_BYTES];
  // The rows are too short and too far apart for the processor to fetch ahead by itself.
  prefetch_rows(from, along.size, along.from, across.size * p->from_size);
  prefetch_rows(to, across.size, across.to, along.size * p->to_size);
  hetra_transpose((hetra_strip){buffer, TILE_BYTES}, (hetra_strip){from, along.from}, along.size,
                  across.size, p->from_size);
  along.from = p->from_size;
  across.from = TILE_BYTES;
  copy_tile(p, to, buffer, along, across);
}

static void copy_plane(const plan *p, char *to, char *from) {
  axis along = p->axes[0], across = p->axes[1];
  bool crossed = across.from != 0 && hetra_magnitude(across.from) < hetra_magnitude(along.from);
  int64_t length = crossed ? TILE_BYTES / p->from_size : along.size;
  int64_t rows = crossed ? TILE_ROWS : across.size;
  bool transposes = crossed && across.from == p->from_size;
  if (along.size < SHORT_RUN && across.size > along.size) {
    along = p->axes[1], across = p->axes[0];
    length = PIECE, rows = across.size, transposes = false;
  }
  for (int64_t j = 0; j < across.size; j += rows) {
    for (int64_t i = 0; i < along.size; i += length) {
      (transposes ? transpose_tile : copy_tile)(
          p, to + i * along.to + j * across.to, from + i * along.from + j * across.from,
          (axis){hetra_min(length, along.size - i), along.to, along.from},
          (axis){hetra_min(rows, across.size - j), across.to, across.from});
    }
  }
}

// ---- The whole

// Inserts in order of the output's stride, which it makes positive.
static void add_axis(plan *p, axis added) {
  if (added.to < 0) {
    p->to += (added.size - 1) * added.to;
    p->from += (added.size - 1) * added.from;
    added = (axis){added.size, -added.to, -added.from};
  }
  int32_t i = p->rank++;
  for (; i > 0 && p->axes[i - 1].to > added.to; i--) p->axes[i] = p->axes[i - 1];
  p->axes[i] = added;
}

static void merge_axes(plan *p) {
  int32_t kept = 0;
  for (int32_t i = 0; i < p->rank; i++) {
    axis *last = &p->axes[kept ? kept - 1 : 0], next = p->axes[i];
    if (kept && next.to == last->size * last->to && next.from == last->size * last->from) {
      last->size *= next.size;
    } else {
      p->axes[kept++] = next;
    }
  }
  while (kept < 2) p->axes[kept++] = (axis){1, 0, 0};
  p->rank = kept;
}

// If the input is packed more tightly along an outer axis, that one joins the plane.
static void choose_plane(plan *p) {
  int32_t best = 0;
  for (int32_t i = 1; i < p->rank; i++) {
    if (p->axes[i].from && hetra_magnitude(p->axes[i].from) < hetra_magnitude(p->axes[best].from))
      best = i;
  }
  axis chosen = p->axes[best];
  for (; best > 1; best--) p->axes[best] = p->axes[best - 1];
  p->axes[best] = chosen;
}

static void copy_planes(const plan *p) {
  int64_t index[HETRA_MAX_RANK] = {0}, to = 0, from = 0;
  for (int32_t i = 0; i < p->rank;) {
    copy_plane(p, p->to + to, p->from + from);
    for (i = 2; i < p->rank; i++) {
      const axis *outer = &p->axes[i];
      int64_t steps = index[i] + 1 < outer->size ? 1 : -index[i];
      index[i] += steps;
      to += steps * outer->to;
      from += steps * outer->from;
      if (steps > 0) break;
    }
  }
}

void hetra_cpu_copy(const hetra_isa *isa, const hetra_view *input, const hetra_view *output) {
  plan p = {isa,
            output->dtype,
            input->dtype,
            hetra_dtype_size(output->dtype),
            hetra_dtype_size(input->dtype),
            hetra_view_address(output),
            hetra_view_address(input)};
  for (int32_t i = output->rank - 1; i >= 0; i--) {
    if (output->shape[i] == 1) continue;
    add_axis(&p, (axis){output->shape[i], output->strides[i] * p.to_size,
                        input->strides[i] * p.from_size});
  }
  if (p.rank == 0) add_axis(&p, (axis){1, p.to_size, p.from_size});
  merge_axes(&p);
  choose_plane(&p);
  copy_planes(&p);
}

void hetra_cpu_fill(const hetra_isa *isa, uint64_t bits, const hetra_view *output) {
  const hetra_view everywhere = {.data = &bits, .dtype = output->dtype};
  hetra_cpu_copy(isa, &everywhere, output);
}
