// The words that a rank stores just before it looks for sleepers. Such a store waits in the rank's
// store buffer, where later loads overtake it, until a fence or for as long as memory pleases.

byte flags[2 * RANKS];
bool has_departure;

#ifdef BUG_ONE_FLAG
#define FLAG(rank, step) flags[2 * (rank)]
#else
#define FLAG(rank, step) flags[2 * (rank) + (step) % 2]
#endif

#define DEPARTURE 255
byte buffered[RANKS];  // nothing, a step for the rank's flag, or DEPARTURE

inline drain(rank) {
  if
  :: buffered[rank] == DEPARTURE -> has_departure = true
  :: buffered[rank] && buffered[rank] != DEPARTURE -> FLAG(rank, buffered[rank]) = buffered[rank]
  :: else
  fi;
  buffered[rank] = 0
}

inline store_release(value) {
  drain(me);
  buffered[me] = value
}

inline store_seq_cst(value) {
  store_release(value);
  drain(me)
}
