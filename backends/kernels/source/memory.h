// Finding and moving elements.

#define DEFINE_CONSTANT(name, value) name = (value),
enum { HETRA_GPU_CONSTANTS(DEFINE_CONSTANT) LANES = HETRA_GPU_LANES };

#ifndef ROLLED
#define ROLLED
#endif

#define EACH_ELEMENT(i, count) ROLLED for (int i = 0; i < (count); i++)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

typedef GLOBAL uint8_t *buffer;

// What an entry point was given, other than its parameters.
typedef struct memory {
  buffer buffers[HETRA_GPU_BUFFERS];
  LOCAL quad *shared;
} memory;

// Elements `step` bytes apart.
typedef struct strip {
  buffer data;
  int64_t offset, step;
} strip;

#define AT(type, from, index) \
  (*(GLOBAL type *)global_at((from).data, (from).offset + (int64_t)(index) * (from).step))

// For a strip that is aligned and has no gaps.
#define QUAD_AT(from, index) (*(GLOBAL quad *)global_at((from).data, (from).offset + 16 * (index)))

INLINE strip strip_of(buffer data, int64_t offset, int64_t step) {
  strip result = {data, offset, step};
  return result;
}

INLINE bool has(uint32_t present, int operand) { return present >> operand & 1; }

// A work-item's run in a box.
typedef struct position {
  int64_t column;
  uint32_t outer[HETRA_GPU_AXES - 1];
  int count;  // of elements; 0 beyond the box
} position;

INLINE position position_of(const hetra_gpu_box *box, uint32_t item) {
  position at = {0, {0, 0, 0}, 0};
  if (item >= box->total) return at;
  uint32_t inner = item;
  if (item >= box->items[0]) {  // so a dense view costs no division
    uint32_t row = item / box->items[0], plane = row / box->items[1];
    inner = item - row * box->items[0];
    at.outer[0] = row - plane * box->items[1];
    at.outer[2] = plane / box->items[2];
    at.outer[1] = plane - at.outer[2] * box->items[2];
  }
  at.column = (int64_t)inner * box->run;
  at.count = (int)(box->length - at.column < box->run ? box->length - at.column : box->run);
  return at;
}

INLINE position own_position(const hetra_gpu_box *box) {
  return position_of(box, group_id() * group_size() + item_id());
}

INLINE int64_t offset_at(const hetra_gpu_layout *layout, position at) {
  return layout->offset + at.column * layout->strides[0] + at.outer[0] * layout->strides[1] +
         at.outer[1] * layout->strides[2] + at.outer[2] * layout->strides[3];
}

INLINE strip strip_at(buffer data, const hetra_gpu_layout *layout, position at) {
  return strip_of(data, offset_at(layout, at), layout->strides[0]);
}

INLINE quad quad_of(uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
  quad result = {x, y, z, w};
  return result;
}

INLINE uint64_t load_element(strip from, int index, int size) {
  if (size == 1) return AT(uint8_t, from, index);
  if (size == 2) return AT(uint16_t, from, index);
  if (size == 4) return AT(uint32_t, from, index);
  return AT(uint64_t, from, index);
}

INLINE void store_element(strip to, int index, int size, uint64_t bits) {
  if (size == 1) AT(uint8_t, to, index) = (uint8_t)bits;
  if (size == 2) AT(uint16_t, to, index) = (uint16_t)bits;
  if (size == 4) AT(uint32_t, to, index) = (uint32_t)bits;
  if (size == 8) AT(uint64_t, to, index) = bits;
}

// LANES elements of 1, 2 or 4 bytes, as they lie in memory with no gaps.
typedef struct chunk {
  uint32_t word[LANES];
} chunk;

INLINE chunk zeros(void) {
  chunk result = {{0, 0, 0, 0, 0, 0, 0, 0}};
  return result;
}

INLINE quad half_of(chunk from, int which) {
  return quad_of(from.word[4 * which], from.word[4 * which + 1], from.word[4 * which + 2],
                 from.word[4 * which + 3]);
}

INLINE chunk chunk_of(quad low, quad high) {
  chunk result = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  return result;
}

// Whether `count` elements are a whole chunk that wide accesses can move.
INLINE bool is_packed(strip at, int size, int count) {
  size_t address = (size_t)global_at(at.data, at.offset);
  return count == LANES && at.step == size && (address & (size == 1 ? 7 : 15)) == 0;
}

INLINE chunk load_packed(strip from, int size) {
  chunk result = zeros();
  if (size == 1) {
    uint64_t bits = AT(uint64_t, from, 0);
    result.word[0] = (uint32_t)bits;
    result.word[1] = (uint32_t)(bits >> 32);
    return result;
  }
  quad low = QUAD_AT(from, 0), high = half_of(result, 1);
  if (size == 4) high = QUAD_AT(from, 1);
  return chunk_of(low, high);
}

INLINE void store_packed(strip to, int size, chunk value) {
  if (size == 1) AT(uint64_t, to, 0) = value.word[0] | (uint64_t)value.word[1] << 32;
  if (size >= 2) QUAD_AT(to, 0) = half_of(value, 0);
  if (size == 4) QUAD_AT(to, 1) = half_of(value, 1);
}

// In loading and storing a chunk, `packed` promises is_packed, and is a constant.

// For sizes 2 and 4. Elements beyond the count are zeros.
INLINE chunk load_chunk(strip from, int size, int count, bool packed) {
  if (packed || is_packed(from, size, count)) return load_packed(from, size);
  chunk result = zeros();
  if (size == 4) {
    EACH (i, LANES) result.word[i] = i < count ? AT(uint32_t, from, i) : 0;
  } else {
    EACH (i, LANES) {
      if (i < count) result.word[i / 2] |= (uint32_t)AT(uint16_t, from, i) << 16 * (i % 2);
    }
  }
  return result;
}

INLINE void store_chunk(strip to, int size, int count, bool packed, chunk value) {
  if (packed || is_packed(to, size, count)) {
    store_packed(to, size, value);
    return;
  }
  // Shifting the chunk down, rather than indexing it, keeps it in registers.
  EACH_ELEMENT (i, count) {
    store_element(to, i, size, value.word[0]);
    EACH (j, LANES - 1) {
      value.word[j] = (uint32_t)((value.word[j] | (uint64_t)value.word[j + 1] << 32) >> 8 * size);
    }
  }
}
