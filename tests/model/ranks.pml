// The ranks, and what may be injected. Sets of ranks are masks.

#ifndef RANKS
#define RANKS 3
#endif

// The third step is the first to reuse a slot and a flag.
#ifndef STEPS
#define STEPS 3
#endif

// How many times in a run a rank may die, leave early, abort or time out.
#ifndef FAULTS
#define FAULTS 1
#endif

#define me _pid
#define BIT(rank) (1 << (rank))
#define HAS(set, rank) ((set) >> (rank) & 1)
#define NOBODY 0
#define NAME(rank) ((rank) + 1)

byte exited;  // what the liveness pipes say

// Only the properties read these.
byte faults;
byte at_fault;  // had a fault before finishing the last step
byte finished;

#define MAY_FAULT (faults < FAULTS)

inline inject_fault() {
  MAY_FAULT;
  faults++;
  at_fault = at_fault | (BIT(me) & ~finished)
}

// A store, or death instead of it. Loads leave no trace, so that is death at every point.
#define STORE(effect) \
  if \
  :: d_step { effect } \
  :: atomic { inject_fault(); goto die } \
  fi

// spin prints an assertion's text, which thus names the property.
#define CHECK(property, holds) property = (holds); assert(property)

hidden byte reads_what_was_posted, flags_stay_until_seen, sleepers_wake_for_a_step,
            sleepers_wake_for_trouble, notices_trouble, blames_a_rank_at_fault,
            agrees_on_the_failure;
