// The back-end table's slot for kernels.
#ifndef HETRA_CPU_LAUNCH_H
#define HETRA_CPU_LAUNCH_H

#include "hetra/kernel.h"

hetra_status hetra_cpu_kernel_launch(void *stream, const hetra_kernel *kernel);

#endif
