// Choosing a way. Every step of it ends in a vote, so the ranks take each turn together.
#include "comm/device/fabric.h"

#include "base/os/heap.h"
#include "comm/device/calls.h"
#include "comm/device/conduit.h"
#include "comm/device/window.h"
#include "comm/health.h"
#include "hetra/copy.h"
#include "hetra/memory.h"
#include "kernel/packed_kernel.h"

static_assert(HETRA_MAX_DEVICE_RANKS <= HETRA_MAX_TERMS, "a device may have no kernels");

// ---- Votes

typedef struct ballot {
  hetra_status status;
  char reason[200];
  char bytes[HETRA_BALLOT_BYTES];
} ballot;

typedef struct poll {
  hetra_call call;
  ballot mine;
  size_t size;
  char *all;
  ballot *first_refusal;
} poll;

static hetra_status run_poll(hetra_channel *channel, const hetra_call *call) {
  const poll *p = (const poll *)call;
  memcpy(hetra_channel_outbox(channel), &p->mine, sizeof p->mine);
  hetra_channel_address(channel, HETRA_EVERY_PEER, 0, sizeof p->mine);
  HETRA_TRY(hetra_channel_exchange(channel));
  for (int32_t rank = channel->size - 1; rank >= 0; rank--) {
    const ballot *theirs =
        rank == channel->rank ? &p->mine : (const ballot *)hetra_channel_inbox(channel, rank);
    if (p->size) memcpy(p->all + (size_t)rank * p->size, theirs->bytes, p->size);
    if (theirs->status != HETRA_OK) *p->first_refusal = *theirs;
  }
  return HETRA_OK;
}

hetra_status hetra_fabric_vote(const hetra_fabric *fabric, hetra_status status, const void *mine,
                               size_t size, void *all) {
  ballot refusal = {HETRA_OK};
  poll p = {{fabric->group,
             {.collective = HETRA_COLLECTIVE_FABRIC, .traits = hetra_way_traits(fabric->way)},
             .body = run_poll},
            {status},
            size,
            all,
            &refusal};
  if (status != HETRA_OK) {
    hetra_append(p.mine.reason, sizeof p.mine.reason, "on rank %d, %s", fabric->group->channel.rank,
                 hetra_error_message());
  }
  if (size) memcpy(p.mine.bytes, mine, size);
  hetra_stream *stream;
  HETRA_TRY(hetra_host_stream(hetra_current_device(), &stream));
  HETRA_TRY(hetra_call_submit(&p.call, sizeof p, NULL, stream));
  return refusal.status == HETRA_OK ? HETRA_OK : HETRA_FAIL(refusal.status, "%s", refusal.reason);
}

// ---- The known-answer check. A driver can say that a peer is reachable and then read zeros.

#define KNOWN_WORDS 16
#define KNOWN_PASSES 2  // one for each half of a window

static uint32_t known_word(int32_t rank, int pass, int index) {
  return UINT32_C(0x9e3779b9) * (uint32_t)((rank * KNOWN_PASSES + pass) * KNOWN_WORDS + index + 1);
}

// Gathers the ranks' words in `memory`, and then in `words`.
static hetra_status gather_known(hetra_fabric *fabric, const hetra_allocation *memory, int pass,
                                 uint32_t *words, hetra_stream *stream) {
  const hetra_channel *channel = &fabric->group->channel;
  for (int i = 0; i < KNOWN_WORDS; i++) words[i] = known_word(channel->rank, pass, i);
  hetra_view host = hetra_view_1d(words, HETRA_U32, KNOWN_WORDS * (int64_t)channel->size);
  hetra_view whole = host, part;
  whole.data = memory->data;
  whole.offset = memory->offset;
  whole.device = fabric->device;
  HETRA_TRY(hetra_view_slice(&whole, 0, 0, KNOWN_WORDS, 1, &part));
  hetra_routing routing = {hetra_description_of(HETRA_COLLECTIVE_ALL_GATHER, &part),
                           {HETRA_CUT_EVERYONE, &part},
                           {HETRA_CUT_PARTS, &whole}};
  HETRA_TRY(hetra_copy(&host, &whole, stream));
  HETRA_TRY(hetra_device_route(fabric->group, fabric, &routing, stream));
  return hetra_copy(&whole, &host, stream);
}

static hetra_status compare_known(const uint32_t *words, int32_t ranks, int pass) {
  for (int i = 0; i < KNOWN_WORDS * ranks; i++) {
    if (words[i] == known_word(i / KNOWN_WORDS, pass, i % KNOWN_WORDS)) continue;
    return HETRA_FAIL(HETRA_ERROR_SYSTEM, "known data from rank %d arrived wrong", i / KNOWN_WORDS);
  }
  return HETRA_OK;
}

// A rank that cannot even make the calls fails the group, since its peers are in them.
static hetra_status check_known(hetra_fabric *fabric, hetra_stream *stream) {
  uint32_t words[KNOWN_WORDS * HETRA_MAX_DEVICE_RANKS] = {0};
  hetra_allocator *allocator;
  hetra_allocation memory = {0};
  hetra_status status = hetra_device_allocator(fabric->device, &allocator), verdict = HETRA_OK;
  if (status == HETRA_OK) status = hetra_allocate(allocator, sizeof words, stream, &memory);
  for (int pass = 0; status == HETRA_OK && pass < KNOWN_PASSES; pass++) {
    status = gather_known(fabric, &memory, pass, words, stream);
    hetra_status ended = hetra_stream_synchronize(stream);
    if (status == HETRA_OK) status = ended;
    if (status == HETRA_OK && verdict == HETRA_OK) {
      verdict = compare_known(words, fabric->group->channel.size, pass);
    }
  }
  hetra_free(&memory);
  if (status != HETRA_OK) return hetra_channel_fail(&fabric->group->channel, status);
  return hetra_fabric_vote(fabric, verdict, NULL, 0, NULL);
}

static hetra_status prove(hetra_fabric *fabric) {
  hetra_stream *stream = NULL;
  hetra_status status = hetra_driver_of(fabric->device)->table.stream_create
                            ? hetra_stream_create(fabric->device, 0, &stream)
                            : hetra_default_stream(fabric->device, &stream);
  status = hetra_fabric_vote(fabric, status, NULL, 0, NULL);
  if (status == HETRA_OK) status = check_known(fabric, stream);
  hetra_stream_release(stream);
  return status;
}

// ---- Opening

static void close_ways(hetra_fabric *fabric) {
  hetra_window_close(fabric->window);
  hetra_conduit_close(fabric->conduit);
  fabric->window = NULL;
  fabric->conduit = NULL;
}

static hetra_status try_way(hetra_fabric *fabric, hetra_way way,
                            const hetra_fabric_wishes *wishes) {
  fabric->way = way;
  if (way == HETRA_BY_PEER_MEMORY) {
    fabric->name = hetra_driver_of(fabric->device)->table.peer_memory;
    HETRA_TRY(hetra_window_open(fabric, wishes->capacity, &fabric->window));
  } else {
    fabric->name = "a device transport";
    HETRA_TRY(hetra_conduit_open(fabric, wishes->name, &fabric->conduit));
    fabric->name = hetra_conduit_name(fabric->conduit);
  }
  return wishes->capturing ? HETRA_OK : prove(fabric);
}

static bool is_named(const char *name, const char *way) {
  return name && way && strcmp(name, way) == 0;
}

static hetra_status choose(hetra_fabric *fabric, const hetra_fabric_wishes *wishes) {
  const hetra_backend *table = &hetra_driver_of(fabric->device)->table;
  bool by_memory = is_named(wishes->name, table->peer_memory);
  bool worth_trying[] = {
      [HETRA_BY_PEER_MEMORY] = wishes->name ? by_memory : table->peer_memory && !wishes->capturing,
      [HETRA_BY_TRANSPORT] = wishes->name ? !by_memory : table->device_transport != NULL};
  for (hetra_way way = HETRA_BY_PEER_MEMORY; way <= HETRA_BY_TRANSPORT; way++) {
    if (!worth_trying[way]) continue;
    hetra_status status = try_way(fabric, way, wishes);
    if (status == HETRA_OK) return HETRA_OK;
    hetra_append(fabric->fallback, sizeof fabric->fallback, "%s%s cannot be used: %s",
                 *fabric->fallback ? "; " : "", wishes->name ? wishes->name : fabric->name,
                 hetra_error_message());
    close_ways(fabric);
    hetra_messages_mute();
    bool is_broken = hetra_channel_check_open(&fabric->group->channel) != HETRA_OK;
    hetra_messages_unmute();
    if (is_broken) return status;
    if (wishes->name) return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED, "%s", fabric->fallback);
  }
  fabric->way = HETRA_BY_STAGING;
  fabric->name = HETRA_STAGED;
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (*fabric->fallback && fabric->group->channel.rank == 0) {
    hetra_warn_once(&warned, "collectives on %s are staged through the host; %s",
                    hetra_device_label(fabric->device).text, fabric->fallback);
  }
  return HETRA_OK;
}

bool hetra_fabric_has_choice(hetra_device device) {
  const hetra_backend *table = &hetra_driver_of(device)->table;
  return table->peer_memory || table->device_transport;
}

hetra_status hetra_fabric_open(hetra_group *group, hetra_device device,
                               const hetra_fabric_wishes *wishes, hetra_fabric **fabric) {
  *fabric = NULL;
  if (wishes->name ? is_named(wishes->name, HETRA_STAGED) : !hetra_fabric_has_choice(device)) {
    return HETRA_OK;
  }
  if (!hetra_fabric_has_choice(device)) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED, "backend is \"%s\", but %s has only \"%s\"",
                      wishes->name, hetra_device_label(device).text, HETRA_STAGED);
  }
  HETRA_TRY(hetra_check_device_ranks(group));
  hetra_stream *started;
  hetra_fabric blank = {.references = 1, .group = group, .device = device}, *opened = NULL;
  hetra_status status = hetra_default_stream(device, &started);
  if (status == HETRA_OK && !(opened = HETRA_NEW(hetra_fabric))) status = HETRA_ERROR_OUT_OF_MEMORY;
  // A rank that has failed votes all the same, or its peers would wait for it.
  status = hetra_fabric_vote(&blank, status, NULL, 0, NULL);
  if (!opened) return status;
  *opened = blank;
  opened->serial = atomic_load(&group->finished);
  if (status == HETRA_OK) status = choose(opened, wishes);
  if (status == HETRA_OK) {
    *fabric = opened;
  } else {
    hetra_fabric_release(opened);
  }
  return status;
}

hetra_fabric *hetra_fabric_retain(hetra_fabric *fabric) {
  if (fabric) hetra_reference_add(&fabric->references);
  return fabric;
}

void hetra_fabric_release(hetra_fabric *fabric) {
  if (!fabric || !hetra_reference_drop(&fabric->references)) return;
  // A forked child has neither the threads nor the driver.
  if (!hetra_channel_is_inherited(&fabric->group->channel)) close_ways(fabric);
  hetra_heap_free(fabric);
}

// ---- Slots

hetra_fabric *hetra_fabric_peek(hetra_fabric_slot *slot) {
  hetra_object_lock_acquire(&slot->lock);
  hetra_fabric *fabric = hetra_fabric_retain(slot->fabric);
  hetra_object_lock_release(&slot->lock);
  return fabric;
}

void hetra_fabric_vacate(hetra_fabric_slot *slot) {
  hetra_object_lock_acquire(&slot->lock);
  hetra_fabric *fabric = slot->fabric;
  slot->fabric = NULL;
  slot->vacated = true;
  hetra_object_lock_release(&slot->lock);
  hetra_fabric_release(fabric);
}

// With the lock, which it lets go of while the ranks meet.
static hetra_status fill(hetra_fabric_slot *slot, hetra_group *group, hetra_device device,
                         const hetra_fabric_wishes *wishes, hetra_fabric **fabric) {
  if (slot->vacated) return HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "the workspace has been closed");
  if (slot->opening) {
    return HETRA_FAIL(HETRA_ERROR_BUSY, "another thread of rank %d is inside a call on this group",
                      group->channel.rank);
  }
  slot->opening = true;
  hetra_object_lock_release(&slot->lock);
  hetra_status status = hetra_fabric_open(group, device, wishes, fabric);
  hetra_object_lock_acquire(&slot->lock);
  slot->opening = false;
  slot->opened = status == HETRA_OK && !slot->vacated;
  if (slot->opened) slot->fabric = hetra_fabric_retain(*fabric);
  return status;
}

hetra_status hetra_fabric_acquire(hetra_fabric_slot *slot, hetra_group *group, hetra_device device,
                                  const hetra_fabric_wishes *wishes, hetra_fabric **fabric) {
  hetra_status status = HETRA_OK;
  hetra_object_lock_acquire(&slot->lock);
  if (slot->opened && !slot->vacated) {
    *fabric = hetra_fabric_retain(slot->fabric);
  } else {
    status = fill(slot, group, device, wishes, fabric);
  }
  hetra_object_lock_release(&slot->lock);
  return status;
}
