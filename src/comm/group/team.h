// The threads of a rank that share a call. Member 0 leads: it alone submits the call, and when its
// turn comes it hands the other lanes to the members that have joined.
#ifndef HETRA_COMM_GROUP_TEAM_H
#define HETRA_COMM_GROUP_TEAM_H

#include "comm/sync/step.h"
#include "tensor/operands.h"

typedef struct hetra_team hetra_team;

// What a group keeps for its teams. All zeros to begin with.
typedef struct hetra_teams {
  _Atomic(hetra_team *) callers, built_in;
  hetra_channel *lanes[HETRA_MAX_LANES];  // from 1 on; they belong to the call whose turn it is
} hetra_teams;

void hetra_teams_destroy(hetra_teams *teams, const hetra_channel *channel);

// One of the caller's threads: its place in the team, and the call as it made it.
typedef struct hetra_team_worker {
  int32_t index, team_size;
  const hetra_description *call;
  const hetra_operands *operands;  // may be NULL
  uint64_t options_hash;
} hetra_team_worker;

// For member 0: waits for the others to join. After success, release them with the call's outcome,
// which hetra_team_release returns.
HETRA_MUST_CHECK hetra_status hetra_team_join(hetra_teams *teams, hetra_channel *channel,
                                              hetra_team_worker leader, hetra_team **team);
hetra_status hetra_team_release(hetra_team *team, hetra_status outcome);

// For the other members: works on the lane that the leader assigns, if any, and returns the call's
// outcome.
HETRA_MUST_CHECK hetra_status hetra_team_follow(hetra_teams *teams, hetra_channel *channel,
                                                hetra_team_worker follower);

HETRA_MUST_CHECK hetra_status hetra_team_start(hetra_teams *teams, hetra_channel *channel,
                                               int32_t size);

// A lane's work. If it fails it must fail the channel, so that the other lanes end.
typedef hetra_status (*hetra_lane_function)(hetra_channel *lane, const void *context);

// The fewest bytes that are worth the step in which the ranks compare their teams.
#define HETRA_TEAM_BYTES (HETRA_SLOT_BYTES + 1)

// Runs the call that `channel` has begun, which moves `bytes`, in as many lanes as suit all ranks.
// `team` is the caller's; NULL means the built-in one, if there is one.
HETRA_MUST_CHECK hetra_status hetra_team_share(hetra_teams *teams, hetra_team *team,
                                               hetra_channel *channel, int64_t bytes,
                                               hetra_lane_function function, const void *context);

#endif
