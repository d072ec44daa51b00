// A meeting point for two ranks that belongs to neither library, so that both arms start alike.
#ifndef BENCH_PACE_H
#define BENCH_PACE_H

#include <stdbool.h>

bool pace_open(int rank);

// Returns when the other rank has called it too.
void pace_meet(void);

// Nanoseconds for a flag to reach the other core just now.
double pace_flag_exchange(void);

double pace_now(void);  // microseconds

#endif
