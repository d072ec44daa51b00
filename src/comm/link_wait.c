// The ways to keep a link moving, which no thread of its own does.
#include "comm/pipes.h"

// A transport has no bell, so a wait naps for a fraction of the time for which nothing has moved.
#define NAP_DIVISOR 8
#define SHORTEST_NAP (10 * HETRA_MICROSECOND)
#define LONGEST_NAP (2 * HETRA_MILLISECOND)
// A poll looks at a receive from each rank, so in a large group the longest nap grows with it.
#define NAP_PER_RANK (40 * HETRA_MICROSECOND)

void hetra_link_nudge(hetra_link *link) {
  hetra_saved_message saved;
  hetra_message_save(&saved);
  hetra_ignore(hetra_link_poll(link));
  hetra_message_restore(&saved);
}

typedef struct vigil {
  hetra_link *link;
  hetra_condition condition;
  void *context;
} vigil;

static bool is_over(void *context) {
  const vigil *v = context;
  return hetra_link_poll(v->link) != HETRA_OK || v->condition(v->context);
}

static int64_t moved_at(const hetra_link *link) {
  return atomic_load_explicit(&link->moved_at, memory_order_relaxed);
}

bool hetra_link_wait(hetra_link *link, hetra_eventcount *bell, hetra_condition condition,
                     void *context, int64_t since, int64_t spin, int64_t limit) {
  vigil v = {link, condition, context};
  int64_t longest = hetra_max(LONGEST_NAP, link->transport.size * NAP_PER_RANK);
  for (int64_t now = hetra_awake_time(), end = now + spin + limit; now <= end;
       now = hetra_awake_time()) {
    int64_t quiet = hetra_max(hetra_now() - hetra_max(since, moved_at(link)), 0);
    int64_t nap = hetra_min(hetra_max(quiet / NAP_DIVISOR, SHORTEST_NAP), longest);
    if (hetra_wait(bell, is_over, &v, spin - quiet, nap)) break;
  }
  return condition(context);
}

typedef struct outflow {
  hetra_link *link;
  uint64_t route;
} outflow;

static bool has_drained(void *context) {
  const outflow *flow = context;
  return !hetra_link_is_sending(flow->link, flow->route);
}

void hetra_link_flush(hetra_link *link, uint64_t route) {
  hetra_saved_message saved;
  hetra_message_save(&saved);
  hetra_ignore(hetra_link_poll(link));
  hetra_link_wait(link, &(hetra_eventcount){0}, has_drained, &(outflow){link, route}, hetra_now(),
                  0, HETRA_WAIT_SLICE);
  hetra_message_restore(&saved);
}
