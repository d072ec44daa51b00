// What the core asks of devices beyond the public interface.
#ifndef HETRA_RUNTIME_DEVICE_H
#define HETRA_RUNTIME_DEVICE_H

#include "runtime/registry.h"

// The CPU back end's row kernel, with which collectives do their arithmetic on the host.
HETRA_MUST_CHECK hetra_status hetra_host_row_kernel(hetra_row_kernel *kernel);

#endif
