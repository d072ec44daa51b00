#include "comm/group/team.h"

#include "base/os/heap.h"
#include "comm/sync/health.h"
#include "hetra/team.h"

// Less than this is not worth a thread.
#define BYTES_PER_LANE (INT64_C(32) * 1024)

// How long the built-in team polls after a call. The program's own threads want the CPUs back.
#define IDLE_SPIN (20 * HETRA_MICROSECOND)

// Each change of state hands a member's other fields to the one who makes the next. All accesses
// are sequentially consistent, as event counts require.
typedef enum member_state {
  ABSENT,
  TAKEN,     // a thread has taken this index
  READY,     // until the leader accepts it, or it gives up
  JOINED,    // a built-in member stays so between calls
  WORKING,   // on a lane, until it is JOINED again
  RELEASED,  // until its thread has read the outcome
} member_state;

typedef struct member {
  alignas(HETRA_CACHE_LINE) _Atomic uint32_t state;
  hetra_team_worker worker;
  hetra_failure *failure;  // of its lane, and once released of the call
  hetra_team *team;
  hetra_thread thread;  // if it is built in
} member;

struct hetra_team {
  hetra_eventcount to_leader, to_followers;
  int32_t size;  // of those that have joined, with the leader
  int64_t idle_spin;
  // The work in hand.
  hetra_channel *const *lanes;
  hetra_lane_function function;
  const void *context;
  member members[];
};

static hetra_team *new_team(int32_t capacity) {
  size_t size = sizeof(hetra_team) + (size_t)capacity * sizeof(member);
  hetra_team *team = hetra_heap_allocate(size, alignof(hetra_team));
  for (int32_t i = 0; team && i < capacity; i++) team->members[i].team = team;
  return team;
}

static bool change(member *self, member_state from, member_state to) {
  uint32_t expected = from;
  return atomic_compare_exchange_strong(&self->state, &expected, to);
}

// ---- Working

static bool is_assigned_or_released(void *self) {
  return atomic_load(&((member *)self)->state) > JOINED;
}

// Works on each lane that is assigned until it is released. Only the leader has a deadline.
static void work(member *self, int64_t spin) {
  hetra_team *team = self->team;
  for (;;) {
    hetra_wait(&team->to_followers, is_assigned_or_released, self, spin, HETRA_FOREVER);
    if (atomic_load(&self->state) == RELEASED) return;
    hetra_status status = team->function(team->lanes[self - team->members], team->context);
    if (status != HETRA_OK) self->failure = hetra_failure_capture(status);
    atomic_store(&self->state, JOINED);
    hetra_eventcount_notify(&team->to_leader);
  }
}

static hetra_status take_failure(member *self) {
  hetra_status status = hetra_failure_raise(self->failure);
  hetra_failure_release(self->failure);
  self->failure = NULL;
  return status;
}

static bool is_idle(void *self) { return atomic_load(&((member *)self)->state) != WORKING; }

// A lane ends by itself, with its deadline or the channel's failure. So this wait need only ask the
// interrupt hook.
static hetra_status await_lane(member *worker, hetra_channel *channel, hetra_status so_far) {
  int64_t spin = hetra_channel_spin_among(channel, channel->lanes);
  for (; !hetra_wait(&worker->team->to_leader, is_idle, worker, spin, HETRA_WAIT_SLICE); spin = 0) {
    if (so_far != HETRA_OK) continue;
    so_far = hetra_channel_check_interrupt(channel);
    if (so_far != HETRA_OK) so_far = hetra_channel_fail(channel, so_far);
  }
  if (so_far == HETRA_OK) return take_failure(worker);
  hetra_failure_release(worker->failure);
  worker->failure = NULL;
  return so_far;
}

// Returns how many lanes have a channel, which is fewer than `wanted` if memory is short.
static int32_t open_lanes(hetra_teams *teams, const hetra_channel *channel, int64_t wanted) {
  int32_t count = 1;
  for (; count < hetra_min(wanted, HETRA_MAX_LANES); count++) {
    if (teams->lanes[count]) continue;
    hetra_channel *lane = teams->lanes[count] = HETRA_NEW(hetra_channel);
    if (!lane) break;
    memcpy(lane, channel, offsetof(hetra_channel, own_liveness_pipe));
    lane->lane = count;
    lane->step = 0;  // as its flags are, being untouched
    lane->options.interrupt = NULL;
  }
  return count;
}

// Lowers `lanes` to the least that any rank offers.
static hetra_status agree_on_lanes(hetra_channel *channel, int32_t *lanes) {
  memcpy(hetra_channel_outbox(channel), lanes, sizeof *lanes);
  HETRA_TRY(hetra_channel_exchange(channel));
  for (int32_t rank = 0, theirs; rank < channel->size; rank++) {
    if (rank == channel->rank) continue;
    memcpy(&theirs, hetra_channel_peer_slot(channel, rank), sizeof theirs);
    if (theirs < *lanes) *lanes = theirs;
  }
  return HETRA_OK;
}

hetra_status hetra_team_share(hetra_teams *teams, hetra_team *team, hetra_channel *channel,
                              int64_t bytes, hetra_lane_function function, const void *context) {
  if (!team) team = atomic_load(&teams->built_in);
  int32_t lanes =
      open_lanes(teams, channel, team ? hetra_min(team->size, bytes / BYTES_PER_LANE) : 1);
  HETRA_TRY(agree_on_lanes(channel, &lanes));
  hetra_channel_begin(channel, channel->sequence, channel->call);
  if (!team || lanes == 1) return function(channel, context);

  assert(lanes <= team->size && channel->lanes == 1);
  team->lanes = teams->lanes;
  team->function = function;
  team->context = context;
  channel->lanes = lanes;
  for (int32_t i = 1; i < lanes; i++) {
    teams->lanes[i]->lanes = lanes;
    hetra_channel_begin(teams->lanes[i], channel->sequence, channel->call);
    atomic_store(&team->members[i].state, WORKING);
  }
  hetra_eventcount_notify(&team->to_followers);
  hetra_status status = function(channel, context);
  for (int32_t i = 1; i < lanes; i++) status = await_lane(&team->members[i], channel, status);
  channel->lanes = 1;
  return status;
}

// ---- The caller's own threads

static bool has_gone(void *self) { return atomic_load(&((member *)self)->state) != RELEASED; }

static hetra_status take_index(hetra_teams *teams, hetra_channel *channel, hetra_team_worker who,
                               member **taken) {
  HETRA_TRY(hetra_channel_check_open(channel));
  assert(who.index >= 0 && who.index < who.team_size && who.team_size <= HETRA_MAX_TEAM_SIZE);
  hetra_team *team = atomic_load(&teams->callers);
  if (HETRA_UNLIKELY(!team)) {
    hetra_team *made = new_team(HETRA_MAX_TEAM_SIZE);
    if (!made) {
      hetra_channel_fail(channel, HETRA_ERROR_OUT_OF_MEMORY);
      return HETRA_ERROR_OUT_OF_MEMORY;
    }
    if (atomic_compare_exchange_strong(&teams->callers, &team, made)) {
      team = made;
    } else {
      hetra_heap_free(made);
    }
  }
  // In a pool, another thread may have had this index in the call before, and be on its way out.
  member *self = &team->members[who.index];
  hetra_wait(&team->to_followers, has_gone, self, 0, HETRA_FOREVER);
  if (!change(self, ABSENT, TAKEN)) {
    return HETRA_FAIL(HETRA_ERROR_BUSY,
                      "%s was refused: another thread is member %d of rank %d's team",
                      hetra_describe(who.call).text, who.index, channel->rank);
  }
  self->worker = who;
  *taken = self;
  return HETRA_OK;
}

static void free_index(member *self) {
  atomic_store(&self->state, ABSENT);
  hetra_eventcount_notify(&self->team->to_followers);
}

// Waits for `condition` of the member, as a rank does for a peer. A failure is the group's.
static hetra_status await_member(hetra_channel *channel, hetra_team_worker who, int32_t awaited,
                                 hetra_eventcount *event, hetra_condition condition,
                                 member *subject) {
  int64_t timeout = hetra_channel_timeout(channel), slice = hetra_min(timeout, HETRA_WAIT_SLICE);
  int64_t spin = hetra_min(hetra_channel_spin_among(channel, who.team_size), slice);
  if (hetra_wait(event, condition, subject, spin, slice - spin)) return HETRA_OK;
  int64_t deadline = hetra_awake_time() - slice + timeout;
  do {
    HETRA_TRY(hetra_channel_status(channel));
    hetra_status status = hetra_channel_check_interrupt(channel);
    if (status == HETRA_OK && hetra_awake_time() >= deadline) {
      status = HETRA_FAIL(
          HETRA_ERROR_TIMEOUT,
          "rank %d reached its timeout of %g s waiting for member %d of its team of %d in %s",
          channel->rank, hetra_seconds(timeout), awaited, who.team_size,
          hetra_describe(who.call).text);
    }
    if (status != HETRA_OK) return hetra_channel_fail(channel, status);
  } while (!hetra_wait(event, condition, subject, 0, slice));
  return HETRA_OK;
}

static bool is_ready(void *self) { return atomic_load(&((member *)self)->state) == READY; }
static bool has_joined(void *self) { return !is_ready(self); }

// The name of an operand that the two do not share, or NULL.
static const char *odd_operand(const hetra_operands *ours, const hetra_operands *theirs) {
  int32_t our_count = ours ? ours->count : 0, their_count = theirs ? theirs->count : 0;
  for (int32_t i = 0; i < our_count || i < their_count; i++) {
    if (i >= our_count) return theirs->list[i].name;
    const hetra_operand *own = &ours->list[i];
    if (i >= their_count || strcmp(own->name, theirs->list[i].name) != 0 ||
        !hetra_operands_coincide(own, &theirs->list[i])) {
      return own->name;
    }
  }
  return NULL;
}

// Only the leader's arguments are used, so a member with others would get no result.
static hetra_status compare_calls(int32_t rank, hetra_team_worker leader, hetra_team_worker other) {
  if (other.team_size != leader.team_size ||
      memcmp(other.call, leader.call, sizeof *other.call) != 0) {
    return HETRA_FAIL(
        HETRA_ERROR_MISMATCH,
        "rank %d's team disagrees: member 0 of %d called %s, but member %d of %d called %s", rank,
        leader.team_size, hetra_describe(leader.call).text, other.index, other.team_size,
        hetra_describe(other.call).text);
  }
  const char *odd = odd_operand(leader.operands, other.operands);
  if (!odd && other.options_hash == leader.options_hash) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_MISMATCH,
                    "rank %d's team disagrees: members 0 and %d differ in %s of %s; all must pass "
                    "the same memory and values",
                    rank, other.index, odd ? odd : "the counts, eps, weight bias or scale",
                    hetra_describe(leader.call).text);
}

static hetra_status join_next(hetra_team *team, hetra_channel *channel, hetra_team_worker leader) {
  member *next = &team->members[team->size];
  do {
    HETRA_TRY(await_member(channel, leader, team->size, &team->to_leader, is_ready, next));
  } while (!change(next, READY, JOINED));
  team->size++;
  hetra_status status = compare_calls(channel->rank, leader, next->worker);
  return status == HETRA_OK ? status : hetra_channel_fail(channel, status);
}

hetra_status hetra_team_join(hetra_teams *teams, hetra_channel *channel, hetra_team_worker leader,
                             hetra_team **team) {
  member *self;
  HETRA_TRY(take_index(teams, channel, leader, &self));
  for (self->team->size = 1; self->team->size < leader.team_size;) {
    hetra_status status = join_next(self->team, channel, leader);
    if (status != HETRA_OK) return hetra_team_release(self->team, status);
  }
  *team = self->team;
  return HETRA_OK;
}

static void release_followers(hetra_team *team, hetra_failure *failure) {
  for (int32_t i = 1; i < team->size; i++) {
    team->members[i].failure = hetra_failure_retain(failure);
    atomic_store(&team->members[i].state, RELEASED);
  }
  hetra_eventcount_notify(&team->to_followers);
}

hetra_status hetra_team_release(hetra_team *team, hetra_status outcome) {
  hetra_failure *failure = outcome == HETRA_OK ? NULL : hetra_failure_capture(outcome);
  atomic_store(&team->members[0].state, RELEASED);
  release_followers(team, failure);
  free_index(&team->members[0]);
  hetra_failure_release(failure);
  return outcome;
}

hetra_status hetra_team_follow(hetra_teams *teams, hetra_channel *channel,
                               hetra_team_worker follower) {
  member *self;
  HETRA_TRY(take_index(teams, channel, follower, &self));
  hetra_team *team = self->team;
  atomic_store(&self->state, READY);
  hetra_eventcount_notify(&team->to_leader);
  hetra_status status = await_member(channel, follower, 0, &team->to_followers, has_joined, self);
  // Once it has joined it must stay, whatever it has seen meanwhile.
  if (status == HETRA_OK || !change(self, READY, TAKEN)) {
    work(self, hetra_channel_spin_among(channel, follower.team_size));
    status = take_failure(self);
  }
  free_index(self);
  return status;
}

// ---- The built-in team

static void *run_member(void *self) {
  work(self, ((member *)self)->team->idle_spin);
  return NULL;
}

static void stop_team(hetra_team *team) {
  release_followers(team, NULL);
  for (int32_t i = 1; i < team->size; i++) hetra_thread_join(team->members[i].thread);
  hetra_heap_free(team);
}

hetra_status hetra_team_start(hetra_teams *teams, hetra_channel *channel, int32_t size) {
  HETRA_TRY(hetra_channel_check_open(channel));
  size = (int32_t)hetra_min(size, HETRA_MAX_LANES);
  hetra_team *team = new_team(size), *none = NULL;
  if (!team) return HETRA_ERROR_OUT_OF_MEMORY;
  team->idle_spin = hetra_min(IDLE_SPIN, hetra_channel_spin_among(channel, size));
  hetra_status status = HETRA_OK;
  for (team->size = 1; team->size < size; team->size++) {
    member *next = &team->members[team->size];
    atomic_init(&next->state, JOINED);
    status = hetra_thread_start("hetra-team", run_member, next, &next->thread);
    if (status != HETRA_OK) break;
  }
  if (status == HETRA_OK && !atomic_compare_exchange_strong(&teams->built_in, &none, team)) {
    status = HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "rank %d has started its team already",
                        channel->rank);
  }
  if (status != HETRA_OK) stop_team(team);
  return status;
}

void hetra_teams_destroy(hetra_teams *teams, const hetra_channel *channel) {
  hetra_team *built_in = atomic_load(&teams->built_in);
  if (built_in && !hetra_channel_is_inherited(channel)) {
    stop_team(built_in);
  } else {
    hetra_heap_free(built_in);  // its threads stayed in the parent
  }
  hetra_heap_free(atomic_load(&teams->callers));
  for (int32_t i = 1; i < HETRA_MAX_LANES; i++) hetra_heap_free(teams->lanes[i]);
}
