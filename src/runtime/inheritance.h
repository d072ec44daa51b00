// What a forked child inherits of the back ends.
#ifndef HETRA_RUNTIME_INHERITANCE_H
#define HETRA_RUNTIME_INHERITANCE_H

// Call it before taking a driver's lock. May be repeated.
void hetra_drivers_prepare_for_fork(void);

#endif
