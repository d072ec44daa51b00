// The halves of the outbox alternate, and nothing more is needed to protect a window's: a rank
// fills one again only after the next round's meeting, which its peers reach once they have read
// it.
#include "comm/device/relay.h"

#include "comm/device/calls.h"
#include "comm/device/conduit.h"
#include "comm/device/pieces.h"
#include "comm/device/window.h"
#include "comm/health.h"
#include "hetra/copy.h"
#include "memory/pinned.h"
#include "ops/launch.h"

#define ALIGNMENT 256
// Of an inbox. A round costs tens of microseconds, which these hide at their way's speed.
#define STAGED_BYTES (INT64_C(4) << 20)
#define TRANSPORT_BYTES (INT64_C(32) << 20)
#define SMALL_GAP 4096  // bytes that cost less to copy than a copy costs to queue

// ---- Tasks

static void release_fabric(const hetra_call *call) {
  hetra_fabric_release(((const hetra_meeting_task *)call)->fabric);
}

static hetra_status fetch(const hetra_view *view, char *pinned, hetra_stream *stream) {
  hetra_view copy = hetra_view_dense(pinned, view->dtype, view->rank, view->shape);
  return hetra_copy(view, &copy, stream);
}

// A captured graph is replayed with no host code, so there only the scalars are compared.
static hetra_status fetch_parameters(hetra_relay *relay, hetra_meeting_task *task) {
  const hetra_norm *norm = &relay->sharded->norm;
  const hetra_checked_quant *quant = &relay->sharded->quant;
  int64_t size = hetra_dtype_size(norm->gamma->dtype), length = relay->description.columns;
  task->compares = true;
  task->parameters = (hetra_norm_parameters){.eps = norm->eps,
                                             .weight_bias = norm->weight_bias,
                                             .scale_factor = quant->options.scale_value};
  if (relay->capturing) return HETRA_OK;
  char *pinned = relay->parameters.data, *gamma = pinned + ALIGNMENT;
  task->parameters.gamma = (hetra_strip){gamma, size};
  task->parameters.length = length;
  task->parameters.element_size = size;
  HETRA_TRY(fetch(norm->gamma, gamma, relay->stream));
  if (!quant->options.format || !quant->scale_factor) return HETRA_OK;
  task->scale_factor = relay->parameters.data;
  return fetch(quant->scale_factor, pinned, relay->stream);
}

static hetra_status queue_task(hetra_relay *relay, hetra_meeting_task *task, bool has_more,
                               hetra_stream *stream) {
  if (relay->sharded && !relay->sequence) HETRA_TRY(fetch_parameters(relay, task));
  task->call = (hetra_call){relay->group,   relay->description,          task->call.body,
                            release_fabric, .sequence = relay->sequence, .has_more = has_more};
  task->fabric = hetra_fabric_retain(relay->fabric);
  hetra_status status = hetra_call_queue_part(&task->call, sizeof *task, stream);
  if (task->call.release) release_fabric(&task->call);  // it was refused before it was queued
  relay->sequence = task->call.sequence;
  return status;
}

// A graph's replay runs no host code, so a captured call agrees once, now.
static hetra_status open_call(hetra_relay *relay, const hetra_traffic *whole) {
  hetra_meeting_task task = {.call.body = hetra_meet_to_open};
  if (whole) task.traffic = *whole;
  hetra_stream *stream = relay->stream;
  if (relay->capturing) HETRA_TRY(hetra_host_stream(hetra_current_device(), &stream));
  return queue_task(relay, &task, !relay->capturing, stream);
}

// ---- Beginning

static int64_t largest_cell(const hetra_relay *relay, bool divides) {
  int64_t bytes = relay->window ? relay->window->half_bytes / (divides ? relay->size : 1)
                  : relay->way == HETRA_BY_TRANSPORT ? TRANSPORT_BYTES / relay->size
                                                     : STAGED_BYTES / relay->size;
  return bytes / ALIGNMENT * ALIGNMENT;
}

static hetra_status prepare_capture(hetra_relay *relay) {
  if (relay->size == 1) return HETRA_OK;
  hetra_fabric *fabric = relay->fabric;
  relay->way = HETRA_BY_TRANSPORT;
  hetra_status status = HETRA_OK;
  if (!fabric || fabric->way == HETRA_BY_STAGING) {
    status = HETRA_FAIL(HETRA_ERROR_UNSUPPORTED, "%s", fabric ? fabric->fallback : "it is staged");
  } else if (!fabric->conduit) {
    status = hetra_conduit_open(fabric, NULL, &fabric->conduit);
  }
  if (status == HETRA_OK) return HETRA_OK;
  return HETRA_FAIL(status, "only a device transport can carry %s in a captured graph: %s",
                    hetra_describe(&relay->description).text, hetra_error_message());
}

// A unit that is too large for a window is staged.
static hetra_status choose_way(hetra_relay *relay, const hetra_relay_plan *plan) {
  relay->way = HETRA_BY_STAGING;
  if (relay->capturing) return prepare_capture(relay);
  if (!relay->fabric) return HETRA_OK;
  relay->window = relay->fabric->window;
  if (relay->window && plan->unit > largest_cell(relay, plan->divides)) {
    relay->window = NULL;
  } else {
    relay->way = relay->fabric->way;
  }
  return HETRA_OK;
}

static void cut(hetra_relay *relay, const hetra_relay_plan *plan) {
  int64_t units = hetra_max(largest_cell(relay, plan->divides) / plan->unit, 1);
  int64_t needed = hetra_max(hetra_divide_up(plan->longest, plan->unit), 1);
  relay->piece = (plan->whole ? units : hetra_min(units, needed)) * plan->unit;
  relay->pieces = hetra_max(hetra_divide_up(plan->longest, relay->piece), 1);
  relay->rounds_left = relay->pieces * plan->rounds_per_piece;
  relay->cell = hetra_round_up(relay->piece, ALIGNMENT);
  relay->half_bytes =
      relay->window ? relay->window->half_bytes : relay->cell * (plan->divides ? relay->size : 1);
}

static hetra_status find_memory(hetra_relay *relay) {
  if (relay->sharded && !relay->capturing) {
    int64_t gamma_bytes = relay->description.columns * (int64_t)sizeof(float);
    HETRA_TRY(
        hetra_allocate_for_staging(ALIGNMENT + gamma_bytes, relay->stream, &relay->parameters));
  }
  if (relay->window) {
    relay->base = (hetra_term){relay->window->buffers[relay->rank], relay->window->room_bytes};
    relay->half = relay->window->half;
    return hetra_stream_wait_event(relay->stream, relay->window->used);
  }
  int64_t inbox = relay->size > 1 ? relay->size * relay->cell : 0;
  hetra_allocator *allocator;
  HETRA_TRY(hetra_device_allocator(relay->stream->device, &allocator));
  HETRA_TRY(
      hetra_allocate(allocator, 2 * relay->half_bytes + inbox, relay->stream, &relay->scratch));
  relay->base = (hetra_term){relay->scratch.data, relay->scratch.offset};
  if (relay->way != HETRA_BY_STAGING || !inbox) return HETRA_OK;
  return hetra_allocate_for_staging(relay->half_bytes + inbox, relay->stream, &relay->pinned);
}

hetra_status hetra_relay_begin(hetra_relay *relay, hetra_group *group, hetra_fabric *fabric,
                               const hetra_relay_plan *plan, hetra_stream *stream) {
  HETRA_TRY(hetra_check_device_ranks(group));
  *relay = (hetra_relay){.stream = stream,
                         .rank = group->channel.rank,
                         .size = group->channel.size,
                         .group = group,
                         .fabric = fabric,
                         .description = plan->description,
                         .sharded = plan->sharded,
                         .capturing = hetra_stream_capture(stream) != 0};
  HETRA_TRY(choose_way(relay, plan));
  relay->description.traits |= hetra_way_traits(relay->way);
  relay->closes = !relay->capturing && (plan->whole || relay->way == HETRA_BY_TRANSPORT);
  cut(relay, plan);
  HETRA_TRY(hetra_call_claim(group, &relay->description));
  hetra_status status = find_memory(relay);
  if (status == HETRA_OK && (relay->closes || relay->capturing)) {
    status = open_call(relay, plan->whole);
  }
  return status == HETRA_OK ? HETRA_OK : hetra_relay_end(relay, status);
}

// ---- Rounds

hetra_term hetra_relay_outbox(const hetra_relay *relay, int32_t rank) {
  return hetra_term_at(relay->base, relay->half * relay->half_bytes + rank * relay->cell);
}

static hetra_term inbox(const hetra_relay *relay, int32_t rank) {
  return hetra_term_at(relay->base, 2 * relay->half_bytes + rank * relay->cell);
}

bool hetra_relay_lends(const hetra_relay *relay) {
  return relay->window && relay->window->room_bytes &&
         hetra_has_kernel(relay->stream, HETRA_KERNEL_REDUCE);
}

bool hetra_relay_can_lend(const hetra_relay *relay, const hetra_view *view) {
  return view->data == relay->base.data && view->offset % 16 == 0 && hetra_view_is_dense(view);
}

static hetra_status copy_bytes(const hetra_relay *relay, hetra_term device, char *host,
                               int64_t bytes, bool to_host) {
  hetra_view near = hetra_packed_view(device, relay->stream->device, HETRA_U8, 1, &bytes);
  hetra_view far = hetra_view_1d(host, HETRA_U8, bytes);
  return to_host ? hetra_copy(&near, &far, relay->stream) : hetra_copy(&far, &near, relay->stream);
}

// Copies so many bytes of each peer's cell, and joins the copies that nearly touch.
static hetra_status copy_cells(const hetra_relay *relay, hetra_term device, char *host,
                               const int64_t *bytes, bool to_host) {
  int64_t begin = 0, end = 0;
  for (int32_t rank = 0; rank <= relay->size; rank++) {
    if (rank < relay->size && (rank == relay->rank || !bytes[rank])) continue;
    int64_t at = rank * relay->cell;
    if (end > begin && (rank == relay->size || at - end > SMALL_GAP)) {
      HETRA_TRY(
          copy_bytes(relay, hetra_term_at(device, begin), host + begin, end - begin, to_host));
      begin = end;
    }
    if (end == begin) begin = at;
    if (rank < relay->size) end = at + bytes[rank];
  }
  return HETRA_OK;
}

static hetra_status meet(hetra_relay *relay, hetra_meeting_task *task) {
  task->call.body = hetra_meet_to_pass;
  return queue_task(relay, task, relay->rounds_left || relay->closes, relay->stream);
}

static hetra_status pass_through_host(hetra_relay *relay, const hetra_round *round) {
  hetra_meeting_task task = {
      .traffic = round->traffic, .cell = relay->cell, .divided = round->divided};
  if (relay->size == 1) return relay->capturing ? HETRA_OK : meet(relay, &task);
  task.outgoing = relay->pinned.data;
  task.incoming = task.outgoing + relay->half_bytes;
  hetra_term outbox = hetra_relay_outbox(relay, 0);
  int64_t shared = 0;
  for (int32_t peer = 0; peer < relay->size; peer++) {
    if (peer != relay->rank) shared = hetra_max(shared, round->traffic.sends[peer]);
  }
  HETRA_TRY(round->divided ? copy_cells(relay, outbox, task.outgoing, round->traffic.sends, true)
                           : copy_bytes(relay, outbox, task.outgoing, shared, true));
  HETRA_TRY(meet(relay, &task));
  return copy_cells(relay, inbox(relay, 0), task.incoming, round->traffic.receives, false);
}

static hetra_status pass_through_conduit(const hetra_relay *relay, const hetra_round *round) {
  hetra_device_span sends[HETRA_MAX_DEVICE_RANKS], receives[HETRA_MAX_DEVICE_RANKS];
  for (int32_t rank = 0; rank < relay->size; rank++) {
    hetra_term from = hetra_relay_outbox(relay, round->divided ? rank : 0), to = inbox(relay, rank);
    bool own = rank == relay->rank;
    sends[rank] = (hetra_device_span){from.data, from.offset, own ? 0 : round->traffic.sends[rank]};
    receives[rank] =
        (hetra_device_span){to.data, to.offset, own ? 0 : round->traffic.receives[rank]};
  }
  return hetra_conduit_exchange(relay->fabric->conduit, relay->stream, sends, receives);
}

// Only the meeting learns who lends what, so it leaves the offsets where a kernel can read them.
static hetra_status borrow(hetra_relay *relay, hetra_round *round, int64_t into_window) {
  hetra_meeting_task task = {.loan = round->lent ? round->lent->offset : -1,
                             .into_loan = round->into_loan,
                             .into_window = into_window,
                             .shifts = relay->window->shifts};
  HETRA_TRY(meet(relay, &task));
  hetra_term shifts = hetra_term_at(relay->base, 2 * relay->half_bytes);
  round->shifts =
      hetra_packed_view(shifts, relay->stream->device, HETRA_I64, 1, &(int64_t){relay->size});
  return copy_bytes(relay, shifts, (char *)task.shifts, relay->size * (int64_t)sizeof(int64_t),
                    false);
}

hetra_status hetra_relay_exchange(hetra_relay *relay, hetra_round *round) {
  hetra_term own = hetra_relay_outbox(relay, round->divided ? relay->rank : 0);
  for (int32_t rank = 0; rank < relay->size; rank++) {
    round->terms[rank] = relay->window         ? (hetra_term){relay->window->buffers[rank],
                                                      round->has_loans ? 0 : own.offset}
                         : rank == relay->rank ? own
                                               : inbox(relay, rank);
  }
  relay->rounds_left--;
  if (relay->window) {
    HETRA_TRY(round->has_loans ? borrow(relay, round, own.offset)
                               : meet(relay, &(hetra_meeting_task){0}));
  } else {
    HETRA_TRY(relay->way == HETRA_BY_STAGING ? pass_through_host(relay, round)
                                             : pass_through_conduit(relay, round));
  }
  relay->half ^= 1;
  return HETRA_OK;
}

// ---- Ending

// Ranks that took different numbers of rounds have met after their last reads, and start afresh.
static hetra_status finish(hetra_relay *relay) {
  hetra_meeting_task task = {.call.body = hetra_meet_to_close};
  if (relay->closes) HETRA_TRY(queue_task(relay, &task, false, relay->stream));
  if (relay->window) relay->window->half = relay->closes ? 0 : relay->half;
  return HETRA_OK;
}

// The window is freed after its event, so work that the event cannot follow is waited for now.
static void outlast_queued_work(const hetra_relay *relay) {
  hetra_messages_mute();
  if (hetra_event_record(relay->window->used, relay->stream) != HETRA_OK) {
    hetra_ignore(hetra_stream_synchronize(relay->stream));
  }
  hetra_messages_unmute();
}

hetra_status hetra_relay_end(hetra_relay *relay, hetra_status status) {
  if (status == HETRA_OK) status = finish(relay);
  if (relay->window && status == HETRA_OK) {
    status = hetra_event_record(relay->window->used, relay->stream);
  }
  if (status != HETRA_OK && relay->sequence) {
    hetra_call_abandon(&(hetra_call){relay->group, relay->description});
  }
  if (status != HETRA_OK && relay->window) outlast_queued_work(relay);
  hetra_call_unclaim(relay->group);
  hetra_free(&relay->scratch);
  hetra_free(&relay->pinned);
  hetra_free(&relay->parameters);
  return status;
}
