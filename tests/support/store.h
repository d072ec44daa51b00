// A key-value store in memory, for ranks that are threads or forked processes.
#ifndef HETRA_TESTS_STORE_H
#define HETRA_TESTS_STORE_H

#include "hetra/store.h"

// It has no `connect`, and lasts as long as the test.
hetra_store store_create(void);

// Replaces every value with `size` copies of a byte.
void store_overwrite(const hetra_store *store, uint8_t byte, size_t size);

// While it is closed, every call fails with HETRA_ERROR_SYSTEM.
void store_set_closed(const hetra_store *store, bool is_closed);

#endif
