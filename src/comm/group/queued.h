// A group's unfinished work that no caller is waiting in: calls on asynchronous streams, sends that
// give a future, and runs of graphs. hetra_group_synchronize and the process's exit wait for it.
#ifndef HETRA_COMM_GROUP_QUEUED_H
#define HETRA_COMM_GROUP_QUEUED_H

#include "comm/group/group.h"
#include "runtime/drain.h"

// The work holds a reference to the group from the first call to the second, which takes a
// failure with this thread's message.
hetra_drain_epoch hetra_group_begin_work(hetra_group *group);
void hetra_group_end_work(hetra_group *group, hetra_drain_epoch epoch, hetra_status outcome);

#endif
