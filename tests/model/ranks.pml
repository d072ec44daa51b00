// The ranks, and what may befall them. Sets of ranks are masks.

#ifndef RANKS
#define RANKS 3
#endif

// The third step is the first to reuse a slot and a flag.
#ifndef STEPS
#define STEPS 3
#endif

// How many times in a run a rank may die, leave early, abort or time out.
#ifndef MISHAPS
#define MISHAPS 1
#endif

#define me _pid
#define BIT(rank) (1 << (rank))
#define HAS(set, rank) ((set) >> (rank) & 1)
#define NOBODY 0
#define NAME(rank) ((rank) + 1)

byte exited;  // what the lifelines say

// Only the properties read these.
byte mishaps;
byte at_fault;  // had a mishap before finishing the last step
byte finished;

#define MAY_HAVE_MISHAP (mishaps < MISHAPS)

inline have_mishap() {
  MAY_HAVE_MISHAP;
  mishaps++;
  at_fault = at_fault | (BIT(me) & ~finished)
}

// A store, or death instead of it. Loads leave no trace, so that is death at every point.
#define STORE(effect) \
  if \
  :: d_step { effect } \
  :: atomic { have_mishap(); goto die } \
  fi

// spin prints an assertion's text, which thus names the property.
#define CHECK(property, holds) property = (holds); assert(property)

hidden byte reads_what_was_posted, flags_stay_until_seen, sleepers_wake_for_a_step,
            sleepers_wake_for_trouble, notices_trouble, blames_a_rank_at_fault,
            agrees_on_the_failure;
