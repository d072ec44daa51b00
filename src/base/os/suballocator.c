#include "base/os/suballocator.h"

#include "base/os/fork.h"

static hetra_lock lock;

static void lock_allocators(void) {
  static hetra_fork_hook hook = {HETRA_FORK_BASE, &lock};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&lock);
}

// A hash of the offset stands in for a treap's random priority.
static uint64_t priority(const hetra_suballocation *range) {
  const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
  uint64_t bits = (uint64_t)range->offset * golden_ratio;
  return (bits ^ bits >> 32) * golden_ratio;
}

static int64_t end_of(const hetra_suballocation *range) { return range->offset + range->size; }

// The widest gap among a node and one of its subtrees.
static int64_t widest_before(const hetra_suballocation *range) {
  return range->left ? hetra_max(range->left->widest_gap, range->offset - range->left->end) : 0;
}

static int64_t widest_after(const hetra_suballocation *range) {
  return range->right ? hetra_max(range->right->widest_gap, range->right->begin - end_of(range))
                      : 0;
}

static hetra_suballocation *node(hetra_suballocation *left, hetra_suballocation *range,
                                 hetra_suballocation *right) {
  range->left = left;
  range->right = right;
  range->begin = left ? left->begin : range->offset;
  range->end = right ? right->end : end_of(range);
  range->widest_gap = hetra_max(widest_before(range), widest_after(range));
  return range;
}

// NOLINTBEGIN(misc-no-recursion): the depth is logarithmic

// All of `low` lies before all of `high`.
static hetra_suballocation *join(hetra_suballocation *low, hetra_suballocation *high) {
  if (!low || !high) return low ? low : high;
  assert(low->end <= high->begin);
  return priority(low) > priority(high) ? node(low->left, low, join(low->right, high))
                                        : node(join(low, high->left), high, high->right);
}

typedef struct halves {
  hetra_suballocation *low, *high;
} halves;

// Into the ranges before `offset` and those after it. One that begins there is left out.
static halves split(hetra_suballocation *tree, int64_t offset) {
  if (!tree) return (halves){NULL, NULL};
  if (tree->offset == offset) return (halves){tree->left, tree->right};
  halves parts = split(tree->offset < offset ? tree->right : tree->left, offset);
  return tree->offset < offset ? (halves){node(tree->left, tree, parts.low), parts.high}
                               : (halves){parts.low, node(parts.high, tree, tree->right)};
}

// NOLINTEND(misc-no-recursion)

static int64_t first_gap(const hetra_suballocation *tree, int64_t size) {
  if (!tree || tree->begin >= size) return 0;
  if (tree->widest_gap < size) return tree->end;
  for (;;) {
    if (widest_before(tree) >= size) {
      if (tree->left->widest_gap < size) return tree->left->end;
      tree = tree->left;
    } else {
      if (tree->right->begin - end_of(tree) >= size) return end_of(tree);
      tree = tree->right;
    }
  }
}

bool hetra_suballocate(hetra_suballocator *allocator, int64_t capacity, hetra_suballocation *range,
                       int64_t *used) {
  assert(range->size > 0);
  lock_allocators();
  *used = allocator->used;
  range->offset = first_gap(allocator->root, range->size);
  bool fits = range->size <= capacity - range->offset;
  if (fits) {
    halves others = split(allocator->root, range->offset);
    allocator->root = join(join(others.low, node(NULL, range, NULL)), others.high);
    allocator->used += range->size;
  }
  hetra_lock_release(&lock);
  return fits;
}

void hetra_suballocation_free(hetra_suballocator *allocator, hetra_suballocation *range) {
  lock_allocators();
  halves others = split(allocator->root, range->offset);
  allocator->root = join(others.low, others.high);
  allocator->used -= range->size;
  assert(allocator->used >= 0 && (allocator->used == 0) == !allocator->root);
  hetra_lock_release(&lock);
}
