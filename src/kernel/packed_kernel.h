// A kernel with copies of all that it points to, so that it can travel by value as a task's
// argument.
#ifndef HETRA_KERNEL_PACKED_KERNEL_H
#define HETRA_KERNEL_PACKED_KERNEL_H

#include "base/common.h"
#include "hetra/kernel.h"

// One for each rank of a host.
#define HETRA_MAX_TERMS 64

typedef struct hetra_packed_kernel {
  hetra_kernel kernel;  // whose own pointers only say which are present
  hetra_view views[HETRA_MAX_KERNEL_OPERANDS];
  hetra_term terms[HETRA_MAX_TERMS];
} hetra_packed_kernel;

static_assert(sizeof(hetra_packed_kernel) < HETRA_MAX_TASK_ARGUMENT, "it travels by value");

// Fills `packed`, and returns how many of its first bytes are in use.
static inline size_t hetra_kernel_pack(const hetra_kernel *kernel, hetra_packed_kernel *packed) {
  assert(kernel->term_count <= HETRA_MAX_TERMS);
  packed->kernel = *kernel;
  size_t used = 0;
  for (size_t i = 0; i < HETRA_MAX_KERNEL_OPERANDS; i++) {
    if (!kernel->operands[i]) continue;
    packed->views[i] = *kernel->operands[i];
    used = i + 1;
  }
  for (int32_t i = 0; i < kernel->term_count; i++) packed->terms[i] = kernel->terms[i];
  return kernel->term_count ? sizeof *packed
                            : offsetof(hetra_packed_kernel, views) + used * sizeof(hetra_view);
}

// Points the kernel at its copies, wherever they have come to lie.
static inline const hetra_kernel *hetra_kernel_unpack(hetra_packed_kernel *packed) {
  hetra_kernel *kernel = &packed->kernel;
  for (int i = 0; i < HETRA_MAX_KERNEL_OPERANDS; i++) {
    if (kernel->operands[i]) kernel->operands[i] = &packed->views[i];
  }
  if (kernel->term_count) kernel->terms = packed->terms;
  return kernel;
}

#endif
