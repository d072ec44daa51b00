// Memory that two ranks share and that belongs to neither library: a barrier, so that all
// arms start alike, and a measure of what the cores themselves can do.
#ifndef BENCH_PACE_H
#define BENCH_PACE_H

#include <stdbool.h>
#include <stddef.h>

bool pace_open(int rank);

// Returns when the other rank has called it too.
void pace_meet(void);

// Nanoseconds for a flag to reach the other core just now.
double pace_flag_exchange(void);

// Microseconds for each core to take that many bytes from the other's cache, with no copy and no
// flags. Of a long message only the start is timed.
double pace_moving(size_t bytes);

double pace_now(void);  // microseconds

#endif
