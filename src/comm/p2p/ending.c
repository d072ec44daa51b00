// How requests end, and how an endpoint fails.
#include "comm/p2p/endpoint.h"
#include "comm/sync/health.h"

// The requests that this thread has ended, and whose `finish` it has yet to call.
static HETRA_THREAD_LOCAL struct {
  hetra_request *first, *last;
  bool is_finishing;
} ended;

static void finish_later(hetra_request *request) {
  request->next_to_finish = NULL;
  *(ended.first ? &ended.last->next_to_finish : &ended.first) = request;
  ended.last = request;
}

void hetra_requests_finish(void) {
  bool was_finishing = ended.is_finishing;
  ended.is_finishing = true;
  for (hetra_request *request; (request = ended.first);) {
    ended.first = request->next_to_finish;
    request->finish(request);
  }
  ended.is_finishing = was_finishing;
}

void hetra_requests_finish_soon(void) {
  if (!ended.is_finishing) hetra_requests_finish();
}

void hetra_endpoint_wake_thread(hetra_endpoint *self) {
  self->is_parked = false;
  atomic_store(&self->has_work, true);
  hetra_eventcount_notify(&self->inbox->background);
}

void hetra_p2p_wake(hetra_endpoint *self) { hetra_eventcount_notify(&self->inbox->waiters); }

void hetra_request_end(hetra_endpoint *self, hetra_request *request, hetra_failure *failure) {
  assert(hetra_lock_is_held(&self->lock) && !hetra_list_is_empty(&request->pending));
  if (request->is_in_table) hetra_match_remove(&self->table, &request->entry);
  hetra_list_remove(&request->entry.queue);
  hetra_list_remove(&request->pending);
  request->failure = failure;
  if (!request->finish) {
    atomic_fetch_sub(request->outstanding, 1);
    hetra_p2p_wake(self);
    return;
  }
  self->unwaited--;
  if (request->finishes_in_background) {
    hetra_list_append(&self->handed_over, &request->pending);
    hetra_endpoint_wake_thread(self);
  } else {
    finish_later(request);
  }
}

void hetra_request_end_for_leaving(hetra_endpoint *self, hetra_request *request, int32_t rank) {
  hetra_set_message("rank %d has left the group, so rank %d cannot finish its %s with tag %d", rank,
                    self->channel->rank, hetra_describe(&request->what).text, request->what.tag);
  hetra_request_end(self, request, hetra_failure_capture(HETRA_ERROR_PEER_LEFT));
}

bool hetra_endpoint_take_handed_over(hetra_endpoint *self) {
  while (!hetra_list_is_empty(&self->handed_over)) {
    hetra_list *node = self->handed_over.next;
    hetra_list_remove(node);
    finish_later(HETRA_CONTAINER_OF(node, hetra_request, pending));
  }
  return ended.first;
}

void hetra_endpoint_check_group(hetra_endpoint *self) {
  if (self->failure) return;
  hetra_status status = hetra_channel_check_messages(self->channel);
  if (status != HETRA_OK) self->failure = hetra_failure_capture(status);
}

void hetra_endpoint_fail(hetra_endpoint *self, hetra_status status) {
  hetra_failure *own = hetra_failure_capture(status);
  hetra_endpoint_check_group(self);  // a group that this rank has closed must not be failed
  if (!self->failure) hetra_channel_fail(self->channel, status);
  hetra_endpoint_check_group(self);
  if (!self->failure) self->failure = hetra_failure_retain(own);
  hetra_failure_release(own);
}
