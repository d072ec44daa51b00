// Bootstrapping a group through a key-value store that all ranks reach, such as PyTorch's.
#ifndef HETRA_STORE_H
#define HETRA_STORE_H

#include "hetra/transport.h"

HETRA_BEGIN_DECLARATIONS

// The functions are called only on the thread that is creating the group. Keys begin with "hetra/",
// and values have at most 8 KiB.
typedef struct hetra_store {
  size_t struct_size;
  void *context;

  // Replaces the key's value. A reader sees the old value or the new one, whole.
  hetra_status (*set)(void *context, const char *key, const void *value, size_t size);

  // Does not wait. `*size` comes as the capacity of `value`, and leaves as the whole size of the
  // key's value, or 0 if the key is absent.
  hetra_status (*get)(void *context, const char *key, void *value, size_t *size);

  // Called on every rank if the ranks span hosts, and otherwise on none. It fills in `transport`,
  // which comes zeroed but for its struct_size, rank and size. All ranks of this attempt get the
  // same `session`, and no other attempt does, so it can prefix the transport's own keys. If it is
  // NULL, ranks on several hosts get HETRA_ERROR_NO_TRANSPORT.
  hetra_status (*connect)(void *context, const char *session, hetra_transport *transport);
} hetra_store;

// All ranks call it. Nothing that earlier attempts left in the store matters, whatever their size
// and however they ended. Groups that are created through one store at the same time need different
// names. The store may go when rank 0's call returns.
HETRA_CALL hetra_status hetra_group_create_with_store(const hetra_store *store, int32_t rank,
                                                      int32_t size,
                                                      const hetra_group_options *options,
                                                      hetra_group **group);

HETRA_END_DECLARATIONS

#endif
