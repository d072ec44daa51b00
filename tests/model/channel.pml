// src/comm/sync/step.c on one host: ranks take STEPS steps, and FAULTS may be injected.
// docs/testing.md says what is checked and what is left out. Each BUG_ macro plants a fault.

#include "ranks.pml"
#include "memory.pml"
#include "wait.pml"
#include "health.pml"

byte slots[2 * RANKS];
byte steps[RANKS];  // the last that each rank posted, or 0 once it will not look at the flags again
#define step steps[me]

#if defined(BUG_ONE_SLOT)
#define SLOT(rank, n) slots[2 * (rank)]
#elif RANKS == 2
#define SLOT(rank, n) slots[2 * (((n) + (rank)) % 2)]
#else
#define SLOT(rank, n) slots[2 * (rank) + (n) % 2]
#endif

#define CONTENTS(rank, n) (RANKS * (n) + (rank))
#define FOR_ALL(holds, rank) (holds(rank, 0) && holds(rank, 1) && holds(rank, RANKS - 1))

// The code reads the flags, `reporter` and `has_departure` one at a time. While a rank waits each can
// only come true, as flags_stay_until_seen checks, so that is the same as reading them at once.
#define HAS_POSTED(rank, peer) (peer == rank || FLAG(peer, steps[rank]) == steps[rank])
#define ALL_ARRIVED FOR_ALL(HAS_POSTED, me)

#define IS_INTACT(rank, peer) (peer == rank || SLOT(peer, step) == CONTENTS(peer, step))
#define IS_NOT_NEEDED(rank, peer) (peer == rank || !steps[peer] || FLAG(rank, step) != steps[peer])

inline post() {
#ifndef BUG_POSTS_BEFORE_FILLING
  STORE(SLOT(me, step + 1) = CONTENTS(me, step + 1));
#endif
#ifdef BUG_POSTS_WITHOUT_FENCE
  STORE(step++; store_release(step));
#else
  STORE(step++; CHECK(flags_stay_until_seen, FOR_ALL(IS_NOT_NEEDED, me)); store_seq_cst(step));
#endif
#ifdef BUG_POSTS_BEFORE_FILLING
  STORE(SLOT(me, step) = CONTENTS(me, step));
#endif
  if
  :: !sleepers
  :: sleepers ->
     if
     :: ALL_ARRIVED -> eventcount_wake()
     :: !ALL_ARRIVED
     fi
  fi
}

byte first_blamed;  // by the first rank to return a failure

active [RANKS] proctype rank() {
  byte blamed;
  bool was_troubled;

next_step:
  if
  :: atomic { inject_fault(); goto close }
  :: atomic { inject_fault(); blamed = NAME(me); goto fail }  // hetra_group_abort
  :: atomic { reporter -> goto report }  // a call begins with hetra_channel_status
  :: has_departure -> check_members(); goto fail
  :: post()
  fi;

  // wait_for_peers, and the end of wait_slowly
wait:
  do
  :: ALL_ARRIVED -> goto read
  :: sleep_unless((ALL_ARRIVED || IS_TROUBLED))
  :: was_troubled = exited || IS_TROUBLED; break
  od;

  // wait_slowly
  check_members();
  atomic {
    if
#ifdef BUG_NO_LOOK_BEFORE_BLAME
    :: blamed -> goto fail
#endif
    :: ALL_ARRIVED -> blamed = NOBODY; was_troubled = false; goto read
    :: !ALL_ARRIVED && blamed -> was_troubled = false; goto fail
    :: !ALL_ARRIVED && !blamed
    fi
  };
  atomic {
    if
    :: inject_fault(); blamed = NAME(me); goto fail  // a timeout or an interrupt
    :: reporter -> goto report
    :: !reporter -> CHECK(notices_trouble, !was_troubled); goto wait
    fi
  };

  // Reading takes time, but may be at any time: so whatever could spoil it does in some run.
read:
  atomic {
    CHECK(reads_what_was_posted, FOR_ALL(IS_INTACT, me));
    if
    :: step < STEPS -> goto next_step
    :: else -> finished = finished | BIT(me); step = 0; goto linger
    fi
  };

  // hetra_channel_fail
fail:
  record_failure();
report:
  atomic {
    blamed = record[reporter - 1];
    CHECK(agrees_on_the_failure, !first_blamed || first_blamed == blamed);
    CHECK(blames_a_rank_at_fault, blamed && HAS(at_fault, blamed - 1));
    first_blamed = blamed;
    blamed = NOBODY; step = 0; was_troubled = false
  };

  // A rank need not leave, and then no ring of its own can make up for one that was lost.
linger:
  if
  :: goto end
  :: goto close
  fi;
close:
  leave();
  if
  :: goto end
  :: atomic { inject_fault(); goto die }
  fi;
die:
  atomic {
    drain(me);
    exited = exited | BIT(me);
    current = current & ~BIT(me);
    step = 0; blamed = NOBODY; was_troubled = false
  };
end:
  false
}

// Drains the store buffers, and judges each state in which nothing else can move.
active proctype machine() {
  do
  :: d_step { buffered[0] -> drain(0) }
  :: d_step { buffered[1] -> drain(1) }
  :: d_step { buffered[RANKS - 1] -> drain(RANKS - 1) }
  :: timeout -> break
  od;
  atomic {
    CHECK(sleepers_wake_for_trouble, !(asleep && IS_TROUBLED));
    CHECK(sleepers_wake_for_a_step, !asleep)
  }
}
