#include "ops/generator.h"

#include "base/os/fork.h"
#include "base/os/heap.h"
#include "base/os/process.h"
#include "runtime/registry.h"

typedef struct position {
  uint64_t seed, offset;
} position;

// All zeros is a default generator, which has no references to count and no seed yet.
struct hetra_generator {
  hetra_references references;
  hetra_object_lock lock;
  bool counted;
  bool is_chosen;     // the caller gave the seed, so a forked child keeps it
  uint32_t drawn_in;  // otherwise, this_process() of the one that drew it
  position at;
};

static hetra_generator defaults[HETRA_MAX_DEVICE_TYPES][HETRA_MAX_DEVICES];

hetra_status hetra_generator_create(uint64_t seed, hetra_generator **generator) {
  HETRA_REQUIRE(generator);
  hetra_generator *created = HETRA_NEW(hetra_generator);
  if (!created) return HETRA_ERROR_OUT_OF_MEMORY;
  *created =
      (hetra_generator){.references = 1, .counted = true, .is_chosen = true, .at = {seed, 0}};
  *generator = created;
  return HETRA_OK;
}

hetra_status hetra_default_generator(hetra_device device, hetra_generator **generator) {
  HETRA_REQUIRE(generator);
  HETRA_TRY(hetra_device_check(device));
  *generator = &defaults[device.type][device.index];
  return HETRA_OK;
}

hetra_generator *hetra_generator_retain(hetra_generator *generator) {
  if (generator && generator->counted) hetra_reference_add(&generator->references);
  return generator;
}

void hetra_generator_release(hetra_generator *generator) {
  if (generator && generator->counted && hetra_reference_drop(&generator->references)) {
    hetra_heap_free(generator);
  }
}

// ---- Positions and their stored form

// A fork that catches it held does no harm: any seed goes with any offset.
static void lock(hetra_generator *generator) { (void)hetra_object_lock_acquire(&generator->lock); }

static uint32_t this_process(void) { return hetra_fork_generation() + 1; }

static bool has_seed(const hetra_generator *generator) {
  return generator->is_chosen || generator->drawn_in == this_process();
}

// Leaves the generator locked, and with a seed, unless it fails.
static hetra_status lock_seeded(hetra_generator *generator) {
  lock(generator);
  if (has_seed(generator)) return HETRA_OK;
  uint64_t seed;
  hetra_status status = hetra_entropy(&seed, sizeof seed);
  if (status == HETRA_OK) {
    generator->at = (position){seed, 0};
    generator->drawn_in = this_process();
  } else {
    hetra_object_lock_release(&generator->lock);
  }
  return status;
}

static hetra_status get_position(hetra_generator *generator, position *at) {
  HETRA_TRY(lock_seeded(generator));
  *at = generator->at;
  hetra_object_lock_release(&generator->lock);
  return HETRA_OK;
}

static void restart(hetra_generator *generator, uint64_t seed, bool is_chosen) {
  lock(generator);
  generator->at = (position){seed, 0};
  generator->is_chosen = is_chosen;
  generator->drawn_in = this_process();
  hetra_object_lock_release(&generator->lock);
}

// Going back to a state of the present seed, as a checkpoint does, chooses no seed.
static void move_to(hetra_generator *generator, position at) {
  lock(generator);
  if (!has_seed(generator) || at.seed != generator->at.seed) generator->is_chosen = true;
  generator->at = at;
  hetra_object_lock_release(&generator->lock);
}

static hetra_random_state encode(position at) {
  hetra_random_state state;
  for (int i = 0; i < 8; i++) {
    state.bytes[i] = (uint8_t)(at.seed >> 8 * i);
    state.bytes[8 + i] = (uint8_t)(at.offset >> 8 * i);
  }
  return state;
}

static position decode(const hetra_random_state *state) {
  position at = {0, 0};
  for (int i = 0; i < 8; i++) {
    at.seed |= (uint64_t)state->bytes[i] << 8 * i;
    at.offset |= (uint64_t)state->bytes[8 + i] << 8 * i;
  }
  return at;
}

static hetra_status check_state(const hetra_random_state *state) {
  uint64_t offset = decode(state).offset;
  int version = (int)(offset % 4);
  if (version == 0) return HETRA_OK;
  return HETRA_INVALID("the random state's offset is %" PRIu64
                       ", which is not a multiple of 4: the state is damaged, or has format "
                       "version %d and needs a later Hetra",
                       offset, version);
}

hetra_status hetra_generator_take(hetra_generator *generator, int64_t count, hetra_draw *draw) {
  HETRA_TRY(lock_seeded(generator));
  position at = generator->at;
  uint64_t end;
  bool fits = !__builtin_add_overflow(at.offset, ((uint64_t)count + 3) / 4 * 4, &end);
  if (fits) generator->at.offset = end;
  hetra_object_lock_release(&generator->lock);
  if (!fits) {
    return HETRA_FAIL(HETRA_ERROR_OVERFLOW,
                      "the generator's offset is %" PRIu64 ", and %" PRId64
                      " more elements would overflow it; seed it again",
                      at.offset, count);
  }
  draw->seed = at.seed;
  draw->offset = at.offset;
  return HETRA_OK;
}

void hetra_generator_give_back(hetra_generator *generator, int64_t count, const hetra_draw *draw) {
  lock(generator);
  position *at = &generator->at;
  if (at->seed == draw->seed && at->offset == draw->offset + ((uint64_t)count + 3) / 4 * 4) {
    at->offset = draw->offset;
  }
  hetra_object_lock_release(&generator->lock);
}

// ---- One generator

static hetra_status resolve(hetra_generator **generator) {
  return *generator ? HETRA_OK : hetra_default_generator(hetra_current_device(), generator);
}

hetra_status hetra_generator_seed(hetra_generator *generator, uint64_t seed) {
  HETRA_TRY(resolve(&generator));
  restart(generator, seed, true);
  return HETRA_OK;
}

hetra_status hetra_generator_seed_from_entropy(hetra_generator *generator) {
  uint64_t seed;
  HETRA_TRY(hetra_entropy(&seed, sizeof seed));
  HETRA_TRY(resolve(&generator));
  restart(generator, seed, false);
  return HETRA_OK;
}

hetra_status hetra_generator_initial_seed(hetra_generator *generator, uint64_t *seed) {
  HETRA_REQUIRE(seed);
  HETRA_TRY(resolve(&generator));
  position at;
  HETRA_TRY(get_position(generator, &at));
  *seed = at.seed;
  return HETRA_OK;
}

hetra_status hetra_generator_get_state(hetra_generator *generator, hetra_random_state *state) {
  HETRA_REQUIRE(state);
  HETRA_TRY(resolve(&generator));
  position at;
  HETRA_TRY(get_position(generator, &at));
  *state = encode(at);
  return HETRA_OK;
}

hetra_status hetra_generator_set_state(hetra_generator *generator,
                                       const hetra_random_state *state) {
  HETRA_REQUIRE(state);
  HETRA_TRY(check_state(state));
  HETRA_TRY(resolve(&generator));
  move_to(generator, decode(state));
  return HETRA_OK;
}

// ---- All of a back end's

static hetra_status check_type(hetra_device_type type) {
  if (hetra_driver_find(type)) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "no back end has device type %d", type);
}

static hetra_status check_states(hetra_device_type type, int32_t count, const void *states) {
  HETRA_TRY(check_type(type));
  if (count != hetra_device_count(type)) {
    return HETRA_INVALID("count is %d, but the %s back end has %d devices", count,
                         hetra_driver_find(type)->table.name, hetra_device_count(type));
  }
  return states || count == 0 ? HETRA_OK : HETRA_INVALID("states is NULL");
}

static hetra_status restart_all(hetra_device_type type, uint64_t seed, bool is_chosen) {
  HETRA_TRY(check_type(type));
  for (int32_t i = 0; i < hetra_device_count(type); i++)
    restart(&defaults[type][i], seed, is_chosen);
  return HETRA_OK;
}

hetra_status hetra_random_seed_all(hetra_device_type type, uint64_t seed) {
  return restart_all(type, seed, true);
}

hetra_status hetra_random_seed_all_from_entropy(hetra_device_type type) {
  uint64_t seed;
  HETRA_TRY(hetra_entropy(&seed, sizeof seed));
  return restart_all(type, seed, false);
}

hetra_status hetra_random_get_state_all(hetra_device_type type, int32_t count,
                                        hetra_random_state *states) {
  HETRA_TRY(check_states(type, count, states));
  for (int32_t i = 0; i < count; i++) {
    HETRA_TRY(hetra_generator_get_state(&defaults[type][i], &states[i]));
  }
  return HETRA_OK;
}

hetra_status hetra_random_set_state_all(hetra_device_type type, int32_t count,
                                        const hetra_random_state *states) {
  HETRA_TRY(check_states(type, count, states));
  for (int32_t i = 0; i < count; i++) {
    hetra_status status = check_state(&states[i]);
    if (status != HETRA_OK) return HETRA_FAIL(status, "states[%d]: %s", i, hetra_error_message());
  }
  for (int32_t i = 0; i < count; i++) move_to(&defaults[type][i], decode(&states[i]));
  return HETRA_OK;
}
