// The built-in back end.
#ifndef HETRA_CPU_BACKEND_H
#define HETRA_CPU_BACKEND_H

#include "hetra/backend.h"

extern const hetra_backend hetra_cpu_backend;

#endif
