// Who and where this process is.
#ifndef HETRA_BASE_OS_PROCESS_H
#define HETRA_BASE_OS_PROCESS_H

#include "base/common.h"

HETRA_MUST_CHECK hetra_status hetra_entropy(void *bytes, size_t size);

// FNV-1a, continued from `hash`. It names things; it does not resist attack.
#define HETRA_HASH_START UINT64_C(0xcbf29ce484222325)
uint64_t hetra_hash(uint64_t hash, const void *bytes, size_t size);

int32_t hetra_process_id(void);
int32_t hetra_parent_process_id(void);
uint32_t hetra_user_id(void);

// Differs between processes even where their ids, seen from different namespaces, do not.
uint64_t hetra_process_token(void);

// Equal for processes that can reach each other's abstract sockets: the same running kernel and the
// same network namespace.
HETRA_MUST_CHECK hetra_status hetra_host_token(uint64_t *token);

// Calls `function` with the exit status when the process exits, before those given earlier.
HETRA_MUST_CHECK hetra_status hetra_at_exit(void (*function)(int status, void *unused));

#endif
