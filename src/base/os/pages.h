// Private memory straight from the kernel.
#ifndef HETRA_BASE_OS_PAGES_H
#define HETRA_BASE_OS_PAGES_H

#include "base/common.h"

// More than one huge page's worth is aligned for huge pages, and asks for them.
HETRA_MUST_CHECK hetra_status hetra_pages_allocate(int64_t size, void **memory);
void hetra_pages_free(void *memory, int64_t size);

// Asks that pages not yet touched come from a NUMA node. A refusal is only worth one warning.
void hetra_pages_prefer_node(void *memory, int64_t size, int32_t node);

// Whether the program runs under AddressSanitizer, however this library was built. Only then may
// memory be poisoned, which makes any access to it a reported error.
bool hetra_pages_can_poison(void);
void hetra_pages_poison(void *memory, int64_t size);
void hetra_pages_unpoison(void *memory, int64_t size);

#endif
