// The plain bytes that a program keeps or sends: a random state, a group's id, an event's handle.
#include "comm/bootstrap/identity.h"
#include "fuzz/target.h"

typedef struct words {
  uint64_t at[16];
} words;

#define WORD(i) FIELD(words, "word" #i, at[i])
static const field fields[] = {WORD(0), WORD(1), WORD(2), WORD(3), WORD(4),  WORD(5),
                               WORD(6), WORD(7), WORD(8), WORD(9), WORD(15), {0}};

// Sets the 64-bit words that `text` names. Returns whether that changed them.
static bool edit(void *bytes, size_t size, const char *text) {
  words edited = {0};
  memcpy(&edited, bytes, size);
  set_fields(&edited, fields, text);
  bool changed = memcmp(bytes, &edited, size) != 0;
  memcpy(bytes, &edited, size);
  return changed;
}

static hetra_status draw(hetra_generator *generator, float *values, int64_t count) {
  hetra_view view = hetra_view_1d(values, HETRA_F32, count);
  return hetra_random_uniform(generator, 0, 1, &view, NULL);
}

// A draw, and the same in two halves with the state saved and restored in between.
static hetra_status draw_twice(hetra_generator *generator, const hetra_random_state *start) {
  float whole[16], halves[16];
  hetra_random_state middle;
  HETRA_TRY(draw(generator, whole, 16));
  assert_ok(hetra_generator_set_state(generator, start));
  assert_ok(draw(generator, halves, 8));
  assert_ok(hetra_generator_get_state(generator, &middle));
  assert_ok(hetra_generator_seed(generator, 1));
  assert_ok(hetra_generator_set_state(generator, &middle));
  assert_ok(draw(generator, halves + 8, 8));
  assert_memory_equal(whole, halves, sizeof whole);
  return HETRA_OK;
}

static hetra_status run_random_state(char *text) {
  hetra_generator *generator = NULL;
  hetra_random_state before, given, after;
  assert_ok(hetra_generator_create(7, &generator));
  assert_ok(hetra_generator_get_state(generator, &before));
  given = before;
  edit(&given, sizeof given, text);
  hetra_status status = hetra_generator_set_state(generator, &given);
  assert_ok(hetra_generator_get_state(generator, &after));
  assert_memory_equal(&after, status == HETRA_OK ? &given : &before, sizeof after);
  if (status == HETRA_OK) status = draw_twice(generator, &given);
  hetra_generator_release(generator);
  return status;
}

// An id that has been damaged would send its rank to wait where nobody else comes.
static hetra_status run_group_id(char *text) {
  hetra_group_id id;
  hetra_address address;
  assert_ok(strstr(text, "named") ? hetra_group_id_from_name("job", &id)
                                  : hetra_group_id_create(&id));
  bool changed = edit(&id, sizeof id, text);
  hetra_status status = hetra_address_from_id(&id, &address);
  assert_int_equal(status != HETRA_OK, changed);
  return status;
}

static hetra_status run_event_handle(char *text) {
  hetra_event *event = NULL, *opened = NULL;
  hetra_event_handle handle;
  assert_ok(hetra_event_create(HETRA_EVENT_INTERPROCESS, &event));
  assert_ok(hetra_event_export(event, &handle));
  bool changed = edit(&handle, sizeof handle, text);
  hetra_status status = hetra_event_import(hetra_cpu(0), &handle, &opened);
  assert_true((status != HETRA_OK) == changed && (opened == NULL) == changed);
  hetra_event_release(opened);
  hetra_event_release(event);
  return status;
}

const fuzz_target random_state_target = {"random_state", run_random_state, fields};
const fuzz_target group_id_target = {"group_id", run_group_id, fields};
const fuzz_target event_handle_target = {"event_handle", run_event_handle, fields};
