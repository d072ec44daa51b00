// Choosing a method. Every stage ends in a status all-gather, so all ranks take the same branch.
#include "comm/device/comm.h"

#include "base/os/heap.h"
#include "comm/device/calls.h"
#include "comm/device/transport_comm.h"
#include "comm/device/window.h"
#include "comm/sync/health.h"
#include "hetra/copy.h"
#include "hetra/memory.h"
#include "kernel/packed_kernel.h"

static_assert(HETRA_MAX_DEVICE_RANKS <= HETRA_MAX_TERMS, "a device may have no kernels");

// ---- The status all-gather

typedef struct status_entry {
  hetra_status status;
  char reason[200];
  char bytes[HETRA_GATHER_STATUS_BYTES];
} status_entry;

typedef struct status_gather {
  hetra_call call;
  status_entry mine;
  size_t size;
  char *all;
  status_entry *first_failure;
} status_gather;

static hetra_status run_status_gather(hetra_channel *channel, const hetra_call *call) {
  const status_gather *p = (const status_gather *)call;
  memcpy(hetra_channel_outbox(channel), &p->mine, sizeof p->mine);
  hetra_channel_publish(channel, HETRA_EVERY_PEER, 0, sizeof p->mine);
  HETRA_TRY(hetra_channel_exchange(channel));
  for (int32_t rank = channel->size - 1; rank >= 0; rank--) {
    const status_entry *theirs = rank == channel->rank
                                     ? &p->mine
                                     : (const status_entry *)hetra_channel_peer_slot(channel, rank);
    if (p->size) memcpy(p->all + (size_t)rank * p->size, theirs->bytes, p->size);
    if (theirs->status != HETRA_OK) *p->first_failure = *theirs;
  }
  return HETRA_OK;
}

hetra_status hetra_device_comm_gather_status(const hetra_device_comm *comm, hetra_status status,
                                             const void *mine, size_t size, void *all) {
  status_entry failure = {HETRA_OK};
  status_gather p = {
      {comm->group,
       {.collective = HETRA_COLLECTIVE_DEVICE_SETUP, .traits = hetra_method_traits(comm->method)},
       .body = run_status_gather},
      {status},
      size,
      all,
      &failure};
  if (status != HETRA_OK) {
    hetra_append(p.mine.reason, sizeof p.mine.reason, "on rank %d, %s", comm->group->channel.rank,
                 hetra_error_message());
  }
  assert(size <= sizeof p.mine.bytes);
  if (size) memcpy(p.mine.bytes, mine, size);
  hetra_stream *stream;
  HETRA_TRY(hetra_host_stream(hetra_current_device(), &stream));
  HETRA_TRY(hetra_call_submit(&p.call, sizeof p, NULL, stream));
  return failure.status == HETRA_OK ? HETRA_OK : HETRA_FAIL(failure.status, "%s", failure.reason);
}

// ---- The known-answer check. A driver can say that a peer is reachable and then read zeros.

#define KNOWN_WORDS 16
#define KNOWN_PASSES 2  // one for each half of a window

static uint32_t known_word(int32_t rank, int pass, int index) {
  return UINT32_C(0x9e3779b9) * (uint32_t)((rank * KNOWN_PASSES + pass) * KNOWN_WORDS + index + 1);
}

// Gathers the ranks' words in `memory`, and then in `words`.
static hetra_status gather_known(hetra_device_comm *comm, const hetra_allocation *memory, int pass,
                                 uint32_t *words, hetra_stream *stream) {
  const hetra_channel *channel = &comm->group->channel;
  for (int i = 0; i < KNOWN_WORDS; i++) words[i] = known_word(channel->rank, pass, i);
  hetra_view host = hetra_view_1d(words, HETRA_U32, KNOWN_WORDS * (int64_t)channel->size);
  hetra_view whole = host, part;
  whole.data = memory->data;
  whole.offset = memory->offset;
  whole.device = comm->device;
  HETRA_TRY(hetra_view_slice(&whole, 0, 0, KNOWN_WORDS, 1, &part));
  hetra_routing routing = {hetra_description_of(HETRA_COLLECTIVE_ALL_GATHER, &part),
                           {HETRA_CUT_EVERYONE, &part},
                           {HETRA_CUT_PARTS, &whole}};
  HETRA_TRY(hetra_copy(&host, &whole, stream));
  HETRA_TRY(hetra_device_route(comm->group, comm, &routing, stream));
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
static hetra_status check_known(hetra_device_comm *comm, hetra_stream *stream) {
  uint32_t words[KNOWN_WORDS * HETRA_MAX_DEVICE_RANKS] = {0};
  hetra_allocator *allocator;
  hetra_allocation memory = {0};
  hetra_status status = hetra_device_allocator(comm->device, &allocator), verdict = HETRA_OK;
  if (status == HETRA_OK) status = hetra_allocate(allocator, sizeof words, stream, &memory);
  for (int pass = 0; status == HETRA_OK && pass < KNOWN_PASSES; pass++) {
    status = gather_known(comm, &memory, pass, words, stream);
    hetra_status ended = hetra_stream_synchronize(stream);
    if (status == HETRA_OK) status = ended;
    if (status == HETRA_OK && verdict == HETRA_OK) {
      verdict = compare_known(words, comm->group->channel.size, pass);
    }
  }
  hetra_free(&memory);
  if (status != HETRA_OK) return hetra_channel_fail(&comm->group->channel, status);
  return hetra_device_comm_gather_status(comm, verdict, NULL, 0, NULL);
}

static hetra_status self_test(hetra_device_comm *comm) {
  hetra_stream *stream = NULL;
  hetra_status status = hetra_driver_of(comm->device)->table.stream_create
                            ? hetra_stream_create(comm->device, 0, &stream)
                            : hetra_default_stream(comm->device, &stream);
  status = hetra_device_comm_gather_status(comm, status, NULL, 0, NULL);
  if (status == HETRA_OK) status = check_known(comm, stream);
  hetra_stream_release(stream);
  return status;
}

// ---- Opening

static void close_methods(hetra_device_comm *comm) {
  hetra_window_close(comm->window);
  hetra_transport_comm_close(comm->transport_comm);
  comm->window = NULL;
  comm->transport_comm = NULL;
}

static hetra_status try_method(hetra_device_comm *comm, hetra_method method,
                               const hetra_device_comm_options *options) {
  comm->method = method;
  if (method == HETRA_BY_PEER_MEMORY) {
    comm->name = hetra_driver_of(comm->device)->table.peer_memory;
    HETRA_TRY(hetra_window_open(comm, options->capacity, &comm->window));
  } else {
    comm->name = "a device transport";
    HETRA_TRY(hetra_transport_comm_open(comm, options->name, &comm->transport_comm));
    comm->name = hetra_transport_comm_name(comm->transport_comm);
  }
  return options->capturing ? HETRA_OK : self_test(comm);
}

static bool is_named(const char *name, const char *method) {
  return name && method && strcmp(name, method) == 0;
}

static hetra_status choose(hetra_device_comm *comm, const hetra_device_comm_options *options) {
  const hetra_backend *table = &hetra_driver_of(comm->device)->table;
  bool by_memory = is_named(options->name, table->peer_memory);
  bool worth_trying[] = {
      [HETRA_BY_PEER_MEMORY] =
          options->name ? by_memory : table->peer_memory && !options->capturing,
      [HETRA_BY_TRANSPORT] = options->name ? !by_memory : table->device_transport != NULL};
  for (hetra_method method = HETRA_BY_PEER_MEMORY; method <= HETRA_BY_TRANSPORT; method++) {
    if (!worth_trying[method]) continue;
    hetra_status status = try_method(comm, method, options);
    if (status == HETRA_OK) return HETRA_OK;
    hetra_append(comm->fallback, sizeof comm->fallback, "%s%s cannot be used: %s",
                 *comm->fallback ? "; " : "", options->name ? options->name : comm->name,
                 hetra_error_message());
    close_methods(comm);
    hetra_messages_mute();
    bool is_broken = hetra_channel_check_open(&comm->group->channel) != HETRA_OK;
    hetra_messages_unmute();
    if (is_broken) return status;
    if (options->name) return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED, "%s", comm->fallback);
  }
  comm->method = HETRA_BY_STAGING;
  comm->name = HETRA_STAGED;
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (*comm->fallback && comm->group->channel.rank == 0) {
    hetra_warn_once(&warned, "collectives on %s are staged through the host; %s",
                    hetra_device_label(comm->device).text, comm->fallback);
  }
  return HETRA_OK;
}

bool hetra_device_comm_has_choice(hetra_device device) {
  const hetra_backend *table = &hetra_driver_of(device)->table;
  return table->peer_memory || table->device_transport;
}

// Collective, and blocks, unless there is no choice or staging is asked for: `comm` is then NULL.
static hetra_status open_comm(hetra_group *group, hetra_device device,
                              const hetra_device_comm_options *options, hetra_device_comm **comm) {
  *comm = NULL;
  if (options->name ? is_named(options->name, HETRA_STAGED)
                    : !hetra_device_comm_has_choice(device)) {
    return HETRA_OK;
  }
  if (!hetra_device_comm_has_choice(device)) {
    return HETRA_FAIL(HETRA_ERROR_UNSUPPORTED, "backend is \"%s\", but %s has only \"%s\"",
                      options->name, hetra_device_label(device).text, HETRA_STAGED);
  }
  HETRA_TRY(hetra_check_device_ranks(group));
  hetra_stream *started;
  hetra_device_comm blank = {.references = 1, .group = group, .device = device}, *opened = NULL;
  hetra_status status = hetra_default_stream(device, &started);
  if (status == HETRA_OK && !(opened = HETRA_NEW(hetra_device_comm)))
    status = HETRA_ERROR_OUT_OF_MEMORY;
  // A rank that has failed still joins the all-gather, or its peers would wait for it.
  status = hetra_device_comm_gather_status(&blank, status, NULL, 0, NULL);
  if (!opened) return status;
  *opened = blank;
  opened->serial = atomic_load(&group->finished);
  if (status == HETRA_OK) status = choose(opened, options);
  if (status == HETRA_OK) {
    *comm = opened;
  } else {
    hetra_device_comm_release(opened);
  }
  return status;
}

hetra_device_comm *hetra_device_comm_retain(hetra_device_comm *comm) {
  if (comm) hetra_reference_add(&comm->references);
  return comm;
}

void hetra_device_comm_release(hetra_device_comm *comm) {
  if (!comm || !hetra_reference_drop(&comm->references)) return;
  // A forked child has neither the threads nor the driver.
  if (!hetra_channel_is_inherited(&comm->group->channel)) close_methods(comm);
  hetra_heap_free(comm);
}

// ---- Slots

hetra_device_comm *hetra_device_comm_peek(hetra_device_comm_slot *slot) {
  hetra_object_lock_acquire(&slot->lock);
  hetra_device_comm *comm = hetra_device_comm_retain(slot->comm);
  hetra_object_lock_release(&slot->lock);
  return comm;
}

void hetra_device_comm_slot_close(hetra_device_comm_slot *slot) {
  hetra_object_lock_acquire(&slot->lock);
  hetra_device_comm *comm = slot->comm;
  slot->comm = NULL;
  slot->closed = true;
  hetra_object_lock_release(&slot->lock);
  hetra_device_comm_release(comm);
}

// Called with the slot locked. It unlocks while the communicator opens, which is collective.
static hetra_status fill(hetra_device_comm_slot *slot, hetra_group *group, hetra_device device,
                         const hetra_device_comm_options *options, hetra_device_comm **comm) {
  if (slot->closed) return HETRA_FAIL(HETRA_ERROR_INVALID_STATE, "the workspace has been closed");
  if (slot->opening) {
    return HETRA_FAIL(HETRA_ERROR_BUSY, "another thread of rank %d is inside a call on this group",
                      group->channel.rank);
  }
  slot->opening = true;
  hetra_object_lock_release(&slot->lock);
  hetra_status status = open_comm(group, device, options, comm);
  hetra_object_lock_acquire(&slot->lock);
  slot->opening = false;
  slot->opened = status == HETRA_OK && !slot->closed;
  slot->release = hetra_device_comm_release;
  if (slot->opened) slot->comm = hetra_device_comm_retain(*comm);
  return status;
}

hetra_status hetra_device_comm_acquire(hetra_device_comm_slot *slot, hetra_group *group,
                                       hetra_device device,
                                       const hetra_device_comm_options *options,
                                       hetra_device_comm **comm) {
  hetra_status status = HETRA_OK;
  hetra_object_lock_acquire(&slot->lock);
  if (slot->opened && !slot->closed) {
    *comm = hetra_device_comm_retain(slot->comm);
  } else {
    status = fill(slot, group, device, options, comm);
  }
  hetra_object_lock_release(&slot->lock);
  return status;
}
