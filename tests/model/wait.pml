// src/base/os/wait.c and the futex under it.
//
// The event count's value is only ever compared with a rank's copy of it, so the model keeps the
// outcome of that comparison instead of the count.

bool sleepers;  // the word's low bit
byte current;   // ranks whose copy of the word is odd and still equals it
byte asleep;    // the kernel's queue

inline eventcount_wake() {
  if
  :: !sleepers
  :: d_step { sleepers -> current = current | BIT(me) };
     if
     :: !HAS(current, me)  // the exchange fails
     :: d_step { HAS(current, me) -> sleepers = false; current = 0 };
#ifdef BUG_WAKES_ONE
        STORE(asleep = asleep & (asleep - 1))
#else
        STORE(asleep = 0)
#endif
     :: atomic { inject_fault(); goto die }
     fi
  fi
}

inline eventcount_notify() {
  if
  :: !sleepers
  :: sleepers -> eventcount_wake()
  fi
}

#ifdef BUG_FUTEX_IGNORES_WORD
#define MAY_SLEEP true
#else
#define MAY_SLEEP HAS(current, me)
#endif

// One round of hetra_wait, which may also return without any: its time can be up at any moment.
//
// A sleep may end early for any reason, such as the end of a slice, but it need not: so a lost
// wake-up is a deadlock. Only a death, which notifies no one, is left for the slice to find.
inline sleep_unless(condition) {
  STORE(drain(me); sleepers = true; current = current | BIT(me));
#ifdef BUG_NO_LOOK_BEFORE_SLEEP
  if
  :: skip ->
#else
  if
  :: d_step { condition -> current = current & ~BIT(me) }
  :: !condition ->
#endif
     if
     :: current = current & ~BIT(me)
     :: d_step { MAY_SLEEP -> asleep = asleep | BIT(me); current = current & ~BIT(me) };
        d_step { !HAS(asleep, me) || exited -> asleep = asleep & ~BIT(me) }
     fi
  fi
}
