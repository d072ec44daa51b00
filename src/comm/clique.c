// Ranks wait for each other, so each runs on a stream of its own, tied to the caller's by events.
#include "hetra/clique.h"

#include "base/os/heap.h"
#include "base/util/sized.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/collectives.h"
#include "comm/fused.h"

typedef struct clique_rank {
  hetra_device device;
  hetra_group *group;
  hetra_workspace *workspace;
  hetra_stream *stream;
  hetra_event *event;
  // During a call. A plain all-reduce has only the description and the operands.
  hetra_stream *callers;
  hetra_fused call;
} clique_rank;

struct hetra_clique {
  atomic_bool calling;
  int32_t size;
  clique_rank ranks[];
};

// ---- Bootstrap, which blocks, and so takes a thread for each rank

typedef enum verdict { UNDECIDED, GO, CANCELLED } verdict;

typedef struct creation {
  hetra_clique *clique;
  hetra_group_id id;
  hetra_group_options group_options;
  hetra_workspace_options workspace_options;
  _Atomic verdict verdict;  // no rank starts to wait before all have a thread
  hetra_eventcount event;
  _Atomic int32_t next_rank;
  atomic_bool has_failed;
  hetra_failure *failures[HETRA_MAX_HOST_RANKS];  // by rank
} creation;

// A rank that is out of descriptors or memory may have no way to tell the others in the bootstrap.
static bool is_cancelled(void *context) {
  const creation *plan = context;
  const hetra_group_options *given = &plan->group_options;
  return atomic_load(&plan->has_failed) ||
         (given->interrupt && given->interrupt(given->interrupt_context));
}

static hetra_status create_rank(creation *plan, int32_t rank) {
  clique_rank *self = &plan->clique->ranks[rank];
  hetra_group_options local = plan->group_options;
  local.struct_size = sizeof local;
  local.interrupt = is_cancelled;
  local.interrupt_context = plan;
  HETRA_TRY(hetra_group_create_with_id(&plan->id, rank, plan->clique->size, &local, &self->group));
  self->group->channel.options.interrupt = plan->group_options.interrupt;
  self->group->channel.options.interrupt_context = plan->group_options.interrupt_context;
  hetra_workspace_options options = plan->workspace_options;
  options.device = &self->device;
  return hetra_workspace_create(self->group, &options, &self->workspace);
}

static bool is_decided(void *plan) {
  return atomic_load(&((creation *)plan)->verdict) != UNDECIDED;
}

static void *run_creator(void *argument) {
  creation *plan = argument;
  hetra_wait(&plan->event, is_decided, plan, 0, HETRA_FOREVER);
  if (atomic_load(&plan->verdict) == CANCELLED) return NULL;
  int32_t rank = atomic_fetch_add(&plan->next_rank, 1);
  hetra_status status = create_rank(plan, rank);
  if (status == HETRA_OK) return NULL;
  plan->failures[rank] = hetra_failure_capture(status);
  atomic_store(&plan->has_failed, true);
  hetra_group_close(plan->clique->ranks[rank].group);
  return NULL;
}

// Ranks that find a peer gone, or refusing, may fail before the one that knows why.
static hetra_status raise_cause(const creation *plan) {
  hetra_status status = HETRA_OK;
  for (int32_t rank = 0; rank < plan->clique->size; rank++) {
    hetra_failure *failure = plan->failures[rank];
    bool knows_cause = status != HETRA_OK && status != HETRA_ERROR_PEER_LEFT &&
                       status != HETRA_ERROR_PEER_DIED && status != HETRA_ERROR_MISMATCH &&
                       status != HETRA_ERROR_INTERRUPTED;
    if (failure && !knows_cause) status = hetra_failure_raise(failure);
    hetra_failure_release(failure);
  }
  return status;
}

static hetra_status create_ranks(creation *plan) {
  HETRA_TRY(hetra_group_id_create(&plan->id));
  hetra_thread threads[HETRA_MAX_HOST_RANKS];
  hetra_status status = HETRA_OK;
  int32_t started = 0;
  while (status == HETRA_OK && started + 1 < plan->clique->size) {
    status = hetra_thread_start("hetra-clique", run_creator, plan, &threads[started]);
    started += status == HETRA_OK;
  }
  atomic_store(&plan->verdict, status == HETRA_OK ? GO : CANCELLED);
  hetra_eventcount_notify(&plan->event);
  run_creator(plan);
  while (started > 0) hetra_thread_join(threads[--started]);
  return status == HETRA_OK ? raise_cause(plan) : status;
}

static hetra_status equip(hetra_clique *clique, const hetra_device *devices) {
  for (int32_t rank = 0; rank < clique->size; rank++) {
    clique_rank *self = &clique->ranks[rank];
    self->device = devices[rank];
    HETRA_TRY(hetra_stream_create(self->device, 0, &self->stream));
    HETRA_TRY(hetra_event_create(0, &self->event));
  }
  return HETRA_OK;
}

hetra_status hetra_clique_create(int32_t size, const hetra_device *devices,
                                 const hetra_group_options *group_options,
                                 const hetra_workspace_options *workspace_options,
                                 hetra_clique **clique) {
  HETRA_REQUIRE(devices);
  HETRA_REQUIRE(clique);
  if (size < 1 || size > HETRA_MAX_HOST_RANKS) {
    return HETRA_INVALID("size is %d; a clique has from 1 to %d ranks", size, HETRA_MAX_HOST_RANKS);
  }
  creation plan = {0};
  HETRA_TRY(hetra_group_options_read(group_options, &plan.group_options));
  if (workspace_options) {
    HETRA_TRY(HETRA_SIZED_READ(hetra_workspace_options, backend, workspace_options,
                               &plan.workspace_options));
  }
  plan.workspace_options.struct_size = sizeof plan.workspace_options;
  plan.clique = hetra_heap_allocate(sizeof(hetra_clique) + (size_t)size * sizeof(clique_rank),
                                    alignof(hetra_clique));
  if (!plan.clique) return HETRA_ERROR_OUT_OF_MEMORY;
  plan.clique->size = size;
  hetra_status status = equip(plan.clique, devices);
  if (status == HETRA_OK) status = create_ranks(&plan);
  if (status == HETRA_OK) {
    *clique = plan.clique;
  } else {
    hetra_clique_destroy(plan.clique);
  }
  return status;
}

void hetra_clique_destroy(hetra_clique *clique) {
  for (int32_t rank = 0; clique && rank < clique->size; rank++) {
    clique_rank *self = &clique->ranks[rank];
    hetra_workspace_release(self->workspace);
    hetra_group_release(self->group);
    hetra_event_release(self->event);
    hetra_stream_release(self->stream);
  }
  hetra_heap_free(clique);
}

hetra_group *hetra_clique_group(const hetra_clique *clique, int32_t rank) {
  return clique && rank >= 0 && rank < clique->size ? clique->ranks[rank].group : NULL;
}

hetra_workspace *hetra_clique_workspace(const hetra_clique *clique, int32_t rank) {
  return hetra_clique_group(clique, rank) ? clique->ranks[rank].workspace : NULL;
}

// ---- Calling

// A fused call if there are fusions.
typedef struct request {
  const hetra_fusion *const *fusions;
  const hetra_view *inputs, *outputs;
  hetra_operator combiner;
  hetra_stream *const *streams;
} request;

static hetra_status check_rank(clique_rank *self, const request *r, int32_t rank) {
  hetra_fused *call = &self->call;
  HETRA_TRY(r->fusions ? hetra_fused_check(self->workspace, r->fusions[rank], call)
                       : hetra_check_all_reduce(self->group, &r->inputs[rank], &r->outputs[rank],
                                                r->combiner, &call->operands, &call->description));
  hetra_device device = call->operands.list[0].view->device;
  if (!hetra_device_equal(device, self->device)) {
    return HETRA_INVALID("input is on %s but the rank is on %s", hetra_device_label(device).text,
                         hetra_device_label(self->device).text);
  }
  self->callers = r->streams ? r->streams[rank] : NULL;
  return hetra_stream_resolve_on(device, &self->callers);
}

static hetra_status check(hetra_clique *clique, const request *r) {
  const hetra_description *first = &clique->ranks[0].call.description;
  for (int32_t rank = 0; rank < clique->size; rank++) {
    const hetra_fused *call = &clique->ranks[rank].call;
    hetra_status status = check_rank(&clique->ranks[rank], r, rank);
    if (status != HETRA_OK) return HETRA_FAIL(status, "rank %d: %s", rank, hetra_error_message());
    if (memcmp(&call->description, first, sizeof *first) != 0) {
      return HETRA_INVALID("rank %d's call is %s, but rank 0's is %s", rank,
                           hetra_describe(&call->description).text, hetra_describe(first).text);
    }
    for (int32_t other = 0; other < rank; other++) {
      status = hetra_operands_check_apart(&call->operands, &clique->ranks[other].call.operands);
      if (status == HETRA_OK) continue;
      return HETRA_FAIL(status, "rank %d's %s of rank %d; each rank needs outputs of its own", rank,
                        hetra_error_message(), other);
    }
  }
  return HETRA_OK;
}

static hetra_status submit(clique_rank *self, const request *r, int32_t rank,
                           hetra_stream *stream) {
  if (r->fusions) return hetra_all_reduce_fused(self->workspace, r->fusions[rank], stream);
  return hetra_all_reduce(self->group, &r->inputs[rank], &r->outputs[rank], r->combiner, stream);
}

static hetra_status tie(hetra_event *event, hetra_stream *earlier, hetra_stream *later) {
  HETRA_TRY(hetra_event_record(event, earlier));
  return hetra_stream_wait_event(later, event);
}

// The ranks from `first` on use their own streams. Rank 0 may run in the calling thread instead.
static hetra_status start(hetra_clique *clique, const request *r, int32_t first) {
  for (int32_t rank = first; rank < clique->size; rank++) {
    clique_rank *self = &clique->ranks[rank];
    HETRA_TRY(tie(self->event, self->callers, self->stream));
    HETRA_TRY(submit(self, r, rank, self->stream));
  }
  if (first == 0) return HETRA_OK;
  hetra_stream *inline_stream;
  HETRA_TRY(hetra_default_stream(clique->ranks[0].device, &inline_stream));
  return submit(clique->ranks, r, 0, inline_stream);
}

static hetra_status rejoin(clique_rank *self) {
  if (self->callers->is_inline) return hetra_stream_synchronize(self->stream);
  if (tie(self->event, self->stream, self->callers) == HETRA_OK) return HETRA_OK;
  return hetra_stream_synchronize(self->stream);  // the caller has no other way to wait for it
}

static hetra_status run(hetra_clique *clique, const request *r) {
  int32_t first = clique->ranks[0].callers->is_inline;
  hetra_status status = start(clique, r, first);
  hetra_failure *failure = status == HETRA_OK ? NULL : hetra_failure_capture(status);
  if (failure) hetra_group_abort(clique->ranks[0].group, hetra_error_message());
  // Even after a failure: the ranks that started may still be using the caller's memory.
  for (int32_t rank = first; rank < clique->size; rank++) {
    status = rejoin(&clique->ranks[rank]);
    if (status != HETRA_OK && !failure) failure = hetra_failure_capture(status);
  }
  status = hetra_failure_raise(failure);
  hetra_failure_release(failure);
  return status;
}

static hetra_status call_all(hetra_clique *clique, const request *r) {
  // This acquire, and the release below, hand the ranks from one caller to the next.
  if (atomic_exchange_explicit(&clique->calling, true, memory_order_acquire)) {
    return HETRA_FAIL(HETRA_ERROR_BUSY, "another thread is inside a call on this clique");
  }
  hetra_status status = check(clique, r);
  if (status == HETRA_OK) status = run(clique, r);
  atomic_store_explicit(&clique->calling, false, memory_order_release);
  return status;
}

hetra_status hetra_clique_all_reduce(hetra_clique *clique, const hetra_view *inputs,
                                     const hetra_view *outputs, hetra_operator combiner,
                                     hetra_stream *const *streams) {
  HETRA_REQUIRE(clique);
  HETRA_REQUIRE(inputs);
  HETRA_REQUIRE(outputs);
  return call_all(clique, &(request){NULL, inputs, outputs, combiner, streams});
}

hetra_status hetra_clique_all_reduce_fused(hetra_clique *clique, const hetra_fusion *const *fusions,
                                           hetra_stream *const *streams) {
  HETRA_REQUIRE(clique);
  HETRA_REQUIRE(fusions);
  return call_all(clique, &(request){fusions, .streams = streams});
}
