// Lays the intermediates out in one arena. Two share a buffer if the lanes and events, as they
// stand, finish every use of one before the other is written; no event is added to make it so.
#include "base/os/heap.h"
#include "graph/dag.h"

// How many spare buffers a value chooses among, which keeps packing linear.
#define CANDIDATES 64

typedef struct lifetime {
  int32_t last_use[HETRA_LANES];  // a place, or -1
  int32_t uses_left;
  struct buffer *buffer;
} lifetime;

typedef struct buffer {
  int64_t bytes, offset;
  const lifetime *occupant;
  struct buffer *next;  // among the spares
} buffer;

// A queue of the buffers whose occupants have no use later in the sequence.
typedef struct spares {
  buffer *first, *last;
  int32_t count;
} spares;

static void push(spares *queue, buffer *spare) {
  *(queue->count++ ? &queue->last->next : &queue->first) = spare;
  queue->last = spare;
}

static buffer *pop(spares *queue) {
  assert(queue->count > 0);
  buffer *first = queue->first;
  queue->first = first->next;
  queue->count--;
  return first;
}

static void note_uses(const hetra_dag_node *node, const hetra_value *values, lifetime *lives) {
  for (int i = 0; i < HETRA_MAX_NODE_VALUES; i++) {
    if (!values[i]) continue;
    lives[values[i] - 1].last_use[node->lane] = node->place;
    lives[values[i] - 1].uses_left++;
  }
}

static void pass_uses(const hetra_value *values, lifetime *lives, spares *queue) {
  for (int i = 0; i < HETRA_MAX_NODE_VALUES; i++) {
    lifetime *life = values[i] ? &lives[values[i] - 1] : NULL;
    if (life && --life->uses_left == 0 && life->buffer) push(queue, life->buffer);
  }
}

static bool is_vacant(const buffer *candidate, const hetra_dag_node *writer) {
  const int32_t *last_use = candidate->occupant->last_use;
  return last_use[writer->lane] < writer->place && last_use[1 - writer->lane] <= writer->knows;
}

// Takes the smallest vacant buffer that is large enough, or else the largest, to be grown; or NULL.
// Buffers that are passed over go to the back of the queue.
static buffer *choose(spares *queue, const hetra_dag_node *writer, int64_t bytes) {
  buffer *best = NULL;
  for (int64_t left = hetra_min(queue->count, CANDIDATES); left > 0; left--) {
    buffer *next = pop(queue);
    bool better =
        is_vacant(next, writer) &&
        (!best || (best->bytes < bytes ? next->bytes > best->bytes
                                       : next->bytes >= bytes && next->bytes < best->bytes));
    buffer *rejected = better ? best : next;
    if (better) best = next;
    if (rejected) push(queue, rejected);
  }
  return best;
}

static hetra_status pack(hetra_dag *dag, lifetime *lives, buffer *buffers) {
  for (int64_t i = 0; i < dag->value_count; i++) lives[i] = (lifetime){{-1, -1}};
  for (int64_t i = 0; i < dag->node_count; i++) {
    const hetra_dag_node *node = &dag->nodes[dag->sequence[i]];
    note_uses(node, node->spec.inputs, lives);
    note_uses(node, node->spec.outputs, lives);
  }
  int32_t count = 0;
  spares queue = {0};
  for (int64_t i = 0; i < dag->node_count; i++) {
    const hetra_dag_node *node = &dag->nodes[dag->sequence[i]];
    for (int k = 0; k < HETRA_MAX_NODE_VALUES; k++) {
      const hetra_dag_value *value = hetra_dag_value_of(dag, node->spec.outputs[k]);
      if (!value || value->role != HETRA_VALUE_INTERMEDIATE) continue;
      lifetime *life = &lives[value - dag->values];
      life->buffer = choose(&queue, node, value->bytes);
      if (!life->buffer) life->buffer = &buffers[count++];
      life->buffer->bytes = hetra_max(life->buffer->bytes, value->bytes);
      life->buffer->occupant = life;
    }
    pass_uses(node->spec.inputs, lives, &queue);
    pass_uses(node->spec.outputs, lives, &queue);
  }
  // Whole cache lines, since the two lanes write neighbouring buffers from different cores.
  for (int32_t i = 0; i < count; i++) {
    buffers[i].offset = dag->arena_bytes;
    if (!hetra_add(dag->arena_bytes + (HETRA_CACHE_LINE - 1), buffers[i].bytes,
                   &dag->arena_bytes)) {
      return HETRA_FAIL(HETRA_ERROR_OVERFLOW,
                        "the graph's intermediates overflow 63 bits together");
    }
    dag->arena_bytes -= dag->arena_bytes % HETRA_CACHE_LINE;
  }
  for (int64_t i = 0; i < dag->value_count; i++) {
    if (lives[i].buffer) dag->values[i].offset = lives[i].buffer->offset;
  }
  return HETRA_OK;
}

hetra_status hetra_dag_pack(hetra_dag *dag) {
  lifetime *lives = HETRA_NEW_ARRAY(lifetime, dag->value_count);
  buffer *buffers = HETRA_NEW_ARRAY(buffer, dag->value_count);
  hetra_status status = lives && buffers ? pack(dag, lives, buffers) : HETRA_ERROR_OUT_OF_MEMORY;
  hetra_heap_free(buffers);
  hetra_heap_free(lives);
  return status;
}
