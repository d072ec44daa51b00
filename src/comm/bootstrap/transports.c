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

typedef struct quest {
  const hetra_transport_request *request;
  hetra_transport *transport;
  const char *favourite;
  bool tries_favourite;  // or the rest
  hetra_status status;
  char refusals[HETRA_MESSAGE_SIZE], verdict[HETRA_MESSAGE_SIZE];
} quest;

static void ask(const char *path, void *context) {
  quest *q = context;
  if (q->status != HETRA_ERROR_NO_TRANSPORT || is_named(path, q->favourite) != q->tries_favourite) {
    return;
  }
  hetra_transport_connect connect;
  *q->transport = (hetra_transport){sizeof(hetra_transport)};
  if (load(path, &connect) == HETRA_OK) q->status = connect(q->request, q->transport);
  snprintf(q->verdict, sizeof q->verdict, "%s", hetra_error_message());
  hetra_append(q->refusals, sizeof q->refusals, "\n  %s: %s", path, q->verdict);
}

hetra_status hetra_transports_connect(hetra_transport_request *request,
                                      hetra_transport *transport) {
  request->struct_size = sizeof *request;
  const char *chosen = hetra_config_text("HETRA_TRANSPORT");
  // The launcher's namesake goes first, so that the other MPI is not even loaded.
  quest q = {request, transport, chosen ? chosen : hetra_launcher_name(), true,
             HETRA_ERROR_NO_TRANSPORT};
  hetra_status search = hetra_modules_list_transports(ask, &q);
  if (q.status == HETRA_ERROR_NO_TRANSPORT) HETRA_TRY(search);
  q.tries_favourite = false;
  if (!chosen && q.status == HETRA_ERROR_NO_TRANSPORT)
    search = hetra_modules_list_transports(ask, &q);
  if (q.status == HETRA_OK) {
    // Queued calls need the transport, which may have just arranged to end at exit. If this fails,
    // they fail then, and say so.
    static atomic_bool drains_first;
    hetra_ignore(hetra_drain_at_exit(&drains_first));
    return HETRA_OK;
  }
  if (q.status != HETRA_ERROR_NO_TRANSPORT) return HETRA_FAIL(q.status, "%s", q.verdict);
  HETRA_TRY(search);
  if (*q.refusals) return HETRA_FAIL(q.status, "no transport suits this process:%s", q.refusals);
  if (chosen) {
    return HETRA_FAIL(q.status, "HETRA_TRANSPORT is \"%s\", and there is no module transport-%s.so",
                      chosen, chosen);
  }
  return HETRA_FAIL(q.status, "no transport is installed; one is built where CMake finds an MPI");
}

typedef struct census {
  int32_t skip;
  hetra_transport_info info;
} census;

static void examine(const char *path, void *context) {
  census *c = context;
  if (c->skip-- != 0) return;
  hetra_transport_connect connect;
  hetra_append(c->info.path, sizeof c->info.path, "%s", path);
  c->info.status = load(path, &connect);
  if (c->info.status != HETRA_OK) {
    hetra_append(c->info.reason, sizeof c->info.reason, "%s", hetra_error_message());
  }
}

hetra_status hetra_transport_get_info(int32_t index, hetra_transport_info *info) {
  census c = {index};
  HETRA_TRY(hetra_modules_list_transports(examine, &c));
  if (index < 0 || c.skip >= 0) {
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no transport %d; there are %d", index,
                      index - c.skip);
  }
  return hetra_sized_write("hetra_transport_info", &c.info, sizeof c.info,
                           HETRA_SIZE_THROUGH(hetra_transport_info, reason), info);
}
