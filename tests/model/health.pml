// src/comm/sync/health.c. A failure is the name of the rank that it blames.

byte reporter;
byte record[RANKS];
byte left;

#define IS_TROUBLED (reporter || has_departure)
#define DEPARTED (has_departure * left)

#ifdef BUG_IGNORES_DEATHS
#define DEAD 0
#else
#define DEAD (exited & ~DEPARTED)
#endif

inline leave() {
  STORE(left = left | BIT(me));
#ifdef BUG_LEAVES_WITHOUT_FENCE
  STORE(store_release(DEPARTURE));
#else
  STORE(store_seq_cst(DEPARTURE));
#endif
#ifndef BUG_LEAVES_QUIETLY
  eventcount_notify()
#endif
}

// The code takes the first that it comes across, which may be any.
inline blame_one_of(ranks) {
  atomic {
    if
    :: HAS(ranks, 0) -> blamed = NAME(0)
    :: HAS(ranks, 1) -> blamed = NAME(1)
    :: HAS(ranks, 2) -> blamed = NAME(2)
    :: else
    fi
  }
}

inline check_members() {
  blame_one_of(DEAD);
  blame_one_of(!blamed * DEPARTED)
}

#ifdef BUG_LAST_FAILURE_WINS
#define CLAIM reporter = NAME(me)
#else
#define CLAIM reporter = (reporter -> reporter : NAME(me))
#endif

inline record_failure() {
#ifdef BUG_CLAIMS_BEFORE_RECORDING
  STORE(CLAIM);
  STORE(record[me] = blamed; blamed = NOBODY);
#else
  STORE(record[me] = blamed; blamed = NOBODY);
  STORE(CLAIM);
#endif
#ifndef BUG_FAILS_QUIETLY
  eventcount_notify()
#endif
}
