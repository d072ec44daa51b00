#include "comm/bootstrap/transports.h"

#include <stdio.h>

#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/library.h"
#include "base/util/sized.h"
#include "runtime/drain.h"
#include "runtime/module.h"

static hetra_status load(const char *path, hetra_transport_connect *connect) {
  hetra_entry_point entry;
  HETRA_TRY(hetra_library_open(path, "hetra_transport_module", &entry));
  const char *its_library = NULL;
  *connect = ((hetra_transport_entry)entry)(&its_library);
  return hetra_module_check_binding(its_library);
}

static bool is_named(const char *path, const char *name) {
  const char *own = strchr(strrchr(path, '/'), '-') + 1;
  char stem[HETRA_PATH_SIZE];
  snprintf(stem, sizeof stem, "%.*s", (int)(strlen(own) - strlen(".so")), own);
  return name && hetra_config_is(name, stem);
}

typedef struct search_state {
  const hetra_transport_request *request;
  hetra_transport *transport;
  const char *preferred;
  bool tries_preferred;  // or the rest
  hetra_status status;
  char refusals[HETRA_MESSAGE_SIZE], last_error[HETRA_MESSAGE_SIZE];
} search_state;

static void try_module(const char *path, void *context) {
  search_state *s = context;
  if (s->status != HETRA_ERROR_NO_TRANSPORT || is_named(path, s->preferred) != s->tries_preferred) {
    return;
  }
  hetra_transport_connect connect;
  *s->transport = (hetra_transport){sizeof(hetra_transport)};
  if (load(path, &connect) == HETRA_OK) s->status = connect(s->request, s->transport);
  snprintf(s->last_error, sizeof s->last_error, "%s", hetra_error_message());
  hetra_append(s->refusals, sizeof s->refusals, "\n  %s: %s", path, s->last_error);
}

hetra_status hetra_transports_connect(hetra_transport_request *request,
                                      hetra_transport *transport) {
  request->struct_size = sizeof *request;
  const char *chosen = hetra_config_text("HETRA_TRANSPORT");
  // The transport named after the launcher is tried first, so that the other MPI is not even
  // loaded.
  search_state s = {request, transport, chosen ? chosen : hetra_launcher_name(), true,
                    HETRA_ERROR_NO_TRANSPORT};
  hetra_status search = hetra_modules_list_transports(try_module, &s);
  if (s.status == HETRA_ERROR_NO_TRANSPORT) HETRA_TRY(search);
  s.tries_preferred = false;
  if (!chosen && s.status == HETRA_ERROR_NO_TRANSPORT)
    search = hetra_modules_list_transports(try_module, &s);
  if (s.status == HETRA_OK) {
    // Queued calls need the transport, which may have just arranged to end at exit. If this fails,
    // they fail then, and say so.
    static atomic_bool drains_first;
    hetra_ignore(hetra_drain_at_exit(&drains_first));
    return HETRA_OK;
  }
  if (s.status != HETRA_ERROR_NO_TRANSPORT) return HETRA_FAIL(s.status, "%s", s.last_error);
  HETRA_TRY(search);
  if (*s.refusals) return HETRA_FAIL(s.status, "no transport suits this process:%s", s.refusals);
  if (chosen) {
    return HETRA_FAIL(s.status, "HETRA_TRANSPORT is \"%s\", and there is no module transport-%s.so",
                      chosen, chosen);
  }
  return HETRA_FAIL(s.status, "no transport is installed; one is built where CMake finds an MPI");
}

typedef struct listing {
  int32_t skip;
  hetra_transport_info info;
} listing;

static void examine(const char *path, void *context) {
  listing *c = context;
  if (c->skip-- != 0) return;
  hetra_transport_connect connect;
  hetra_append(c->info.path, sizeof c->info.path, "%s", path);
  c->info.status = load(path, &connect);
  if (c->info.status != HETRA_OK) {
    hetra_append(c->info.reason, sizeof c->info.reason, "%s", hetra_error_message());
  }
}

hetra_status hetra_transport_get_info(int32_t index, hetra_transport_info *info) {
  listing c = {index};
  HETRA_TRY(hetra_modules_list_transports(examine, &c));
  if (index < 0 || c.skip >= 0) {
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no transport %d; there are %d", index,
                      index - c.skip);
  }
  return HETRA_SIZED_WRITE(hetra_transport_info, reason, &c.info, info);
}
