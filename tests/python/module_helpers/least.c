// The least that registers: a back end with no devices. Each macro below varies or breaks it.
#include <hetra/backend.h>
#include <stdio.h>

#ifndef NAME
#define NAME "least"
#endif
#ifndef SPOIL  // a statement that changes `table`
#define SPOIL
#endif

static int32_t no_devices(void) { return 0; }
static void never_called(void) {}

// As a later header would have it, with a slot that this library does not know.
static struct {
  hetra_backend known;
  void (*later)(void);
} newer = {.later = never_called};
#define table newer.known

#ifdef NEEDS  // a function that is not there
void NEEDS(void);
HETRA_API void use_it(void);
void use_it(void) { NEEDS(); }
#endif

__attribute__((constructor(101))) static void fill_table(void) {
  void *slot = (void *)never_called;
  table = (hetra_backend){.struct_size = sizeof table,
                          .abi = HETRA_BACKEND_ABI,
                          .name = NAME,
                          .version = "1",
                          .communication_library = "none",
                          .device_count = no_devices,
                          .device_properties = slot,
                          .device_start = slot,
                          .device_synchronize = slot,
                          .allocate = slot,
                          .free = slot,
                          .copy = slot,
                          .stream_submit = slot,
                          .stream_query = slot,
                          .stream_synchronize = slot};
  SPOIL;
  fputs("loaded " NAME "\n", stderr);
}

#if defined(LINKED)
HETRA_BACKEND_LINKED(table);
#elif defined(NO_TABLE)
const hetra_backend *hetra_backend_module(const char **library) {
  *library = hetra_version();
  return NULL;
}
#elif !defined(NO_ENTRY)
HETRA_BACKEND_MODULE(table);
#endif
