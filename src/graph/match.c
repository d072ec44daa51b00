// Pairs each send with its receive, and each collective with its counterparts on the other ranks.
#include <stdlib.h>

#include "base/os/heap.h"
#include "graph/world.h"

static hetra_status differ(const hetra_vertex *a, const hetra_vertex *b) {
  return HETRA_FAIL(
      HETRA_ERROR_MISMATCH,
      "node \"%s\" of rank %d is %s, but it meets node \"%s\" of rank %d, which is %s", a->name,
      a->rank, hetra_describe(&a->call).text, b->name, b->rank, hetra_describe(&b->call).text);
}

// The rank's next collective from `*cursor` on, or -1.
static int32_t next_collective(const hetra_world *world, int32_t rank, int32_t *cursor) {
  while (*cursor < world->first[rank + 1]) {
    hetra_collective collective = world->vertices[(*cursor)++].call.collective;
    if (collective && !hetra_is_message(collective)) return *cursor - 1;
  }
  return -1;
}

static hetra_status match_collectives(hetra_world *world, int32_t rank) {
  for (int32_t ours = world->first[0], theirs = world->first[rank];;) {
    int32_t model = next_collective(world, 0, &ours), other = next_collective(world, rank, &theirs);
    if (model < 0 && other < 0) return HETRA_OK;
    if (model < 0 || other < 0) {
      const hetra_vertex *alone = &world->vertices[hetra_max(model, other)];
      return HETRA_FAIL(
          HETRA_ERROR_MISMATCH,
          "node \"%s\" of rank %d is %s, but rank %d has no collective left to meet it",
          alone->name, alone->rank, hetra_describe(&alone->call).text, model < 0 ? 0 : rank);
    }
    const hetra_vertex *a = &world->vertices[other], *b = &world->vertices[model];
    if (memcmp(&a->call, &b->call, sizeof a->call) != 0) return differ(a, b);
    world->merged[other] = model;
  }
}

typedef struct envelope {
  int32_t from, to, tag;
  int32_t vertex;
} envelope;

static int by_address(const envelope *a, const envelope *b) {
  if (a->from != b->from) return a->from - b->from;
  return a->to != b->to ? a->to - b->to : (a->tag > b->tag) - (a->tag < b->tag);
}

static int by_address_and_age(const void *left, const void *right) {
  const envelope *a = left, *b = right;
  int order = by_address(a, b);
  return order ? order : a->vertex - b->vertex;
}

static int32_t collect(const hetra_world *world, hetra_collective kind, envelope *envelopes) {
  int32_t count = 0;
  for (int32_t i = 0; i < world->first[world->ranks]; i++) {
    const hetra_vertex *v = &world->vertices[i];
    if (v->call.collective != kind) continue;
    envelopes[count++] = kind == HETRA_COLLECTIVE_SEND
                             ? (envelope){v->rank, v->call.root, v->tag, i}
                             : (envelope){v->call.root, v->rank, v->tag, i};
  }
  qsort(envelopes, (size_t)count, sizeof *envelopes, by_address_and_age);
  return count;
}

static hetra_status match_messages(hetra_world *world, envelope *sends) {
  int32_t send_count = collect(world, HETRA_COLLECTIVE_SEND, sends);
  envelope *receives = sends + send_count;
  int32_t receive_count = collect(world, HETRA_COLLECTIVE_RECEIVE, receives);
  for (int32_t i = 0; i < send_count || i < receive_count; i++) {
    int order = i == send_count ? 1 : i == receive_count ? -1 : by_address(&sends[i], &receives[i]);
    if (order != 0) {
      const hetra_vertex *alone = &world->vertices[(order < 0 ? sends : receives)[i].vertex];
      return HETRA_FAIL(
          HETRA_ERROR_MISMATCH,
          "node \"%s\" of rank %d is %s with tag %d, but rank %d has no %s left to meet it",
          alone->name, alone->rank, hetra_describe(&alone->call).text, alone->tag, alone->call.root,
          order < 0 ? "receive" : "send");
    }
    const hetra_vertex *send = &world->vertices[sends[i].vertex],
                       *receive = &world->vertices[receives[i].vertex];
    if (!hetra_same_data(&send->call, &receive->call)) return differ(send, receive);
    world->merged[receives[i].vertex] = sends[i].vertex;
  }
  return HETRA_OK;
}

hetra_status hetra_world_match(hetra_world *world) {
  int32_t total = world->first[world->ranks];
  for (int32_t i = 0; i < total; i++) world->merged[i] = i;
  for (int32_t rank = 1; rank < world->ranks; rank++) HETRA_TRY(match_collectives(world, rank));
  envelope *envelopes = HETRA_NEW_ARRAY(envelope, total);
  if (!envelopes) return HETRA_ERROR_OUT_OF_MEMORY;
  hetra_status status = match_messages(world, envelopes);
  hetra_heap_free(envelopes);
  return status;
}
