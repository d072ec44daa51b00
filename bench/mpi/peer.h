// MPI's all-reduce at its best.
#ifndef BENCH_PEER_H
#define BENCH_PEER_H

#include <hetra/hetra.h>

void peer_open(void);

// In place if `input` is `output`. The dtype is f32 or bf16.
void peer_all_reduce(const void *input, void *output, int64_t count, hetra_dtype dtype);

#endif
