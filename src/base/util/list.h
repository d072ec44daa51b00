// Circular lists whose nodes lie inside their items. A list's head is a node of its own.
#ifndef HETRA_BASE_UTIL_LIST_H
#define HETRA_BASE_UTIL_LIST_H

#include "base/common.h"

typedef struct hetra_list {
  struct hetra_list *next, *previous;
} hetra_list;

// The item of `type` whose `member` is at `pointer`.
#define HETRA_CONTAINER_OF(pointer, type, member) \
  ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

static inline void hetra_list_init(hetra_list *list) { list->next = list->previous = list; }

static inline bool hetra_list_is_empty(const hetra_list *list) { return list->next == list; }

static inline void hetra_list_append(hetra_list *list, hetra_list *node) {
  *node = (hetra_list){list, list->previous};
  list->previous->next = node;
  list->previous = node;
}

// Leaves the node as an empty list, so it may be repeated.
static inline void hetra_list_remove(hetra_list *node) {
  assert(node->previous->next == node && node->next->previous == node);
  node->previous->next = node->next;
  node->next->previous = node->previous;
  hetra_list_init(node);
}

#endif
