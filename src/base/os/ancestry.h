// The processes that this one descends from. A shortage that hides an answer is noted, for
// hetra_shortage_report.
#ifndef HETRA_BASE_OS_ANCESTRY_H
#define HETRA_BASE_OS_ANCESTRY_H

#include "base/common.h"

// The parent of a process, or 0 if that cannot be seen from here.
int32_t hetra_parent_of(int32_t process);

// Differs between processes that have one id, in different namespaces or at different times.
uint64_t hetra_process_identity(int32_t process);

// Whether a process was started with the value that this one has for a variable, which must be set.
// False if it may not be asked.
bool hetra_process_shares_variable(int32_t process, const char *name);

#endif
