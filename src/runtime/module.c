// Finds and loads modules, and remembers what became of each.
//
// No lock is held while the dynamic loader runs: a thread in some library's constructor holds the
// loader's own lock, and may be asking for a back end too. Threads that race all do the whole
// search instead, and every step of it gives the same result when it is repeated.
#include "runtime/module.h"

#include <stdio.h>

#include "base/os/config.h"
#include "base/os/error.h"
#include "base/os/fork.h"
#include "base/os/heap.h"
#include "base/os/library.h"
#include "base/util/sized.h"
#include "hetra/module.h"
#include "runtime/registry.h"

#define FOLDER_BESIDE_LIBRARY "/hetra-modules"
#define TRANSPORT_PREFIX "transport-"

typedef struct attempt {
  struct attempt *next;
  hetra_module_info info;
  char path[];
} attempt;

static struct {
  hetra_lock lock;
  attempt *first;
} attempts;

static void lock_attempts(void) {
  static hetra_fork_hook hook = {.layer = HETRA_FORK_RUNTIME, .lock = &attempts.lock};
  hetra_fork_register(&hook);
  hetra_lock_acquire(&attempts.lock);
}

// Short of memory, the module is left out of the list; its back end is registered all the same.
static void remember(const char *path, hetra_status status, hetra_device_type type) {
  hetra_module_info info = {.status = status, .type = status == HETRA_OK ? type : -1};
  if (status != HETRA_OK)
    hetra_append(info.reason, sizeof info.reason, "%s", hetra_error_message());
  lock_attempts();
  attempt **link = &attempts.first;
  while (*link && strcmp((*link)->path, path) != 0) link = &(*link)->next;
  if (!*link) {
    size_t size = strlen(path) + 1;
    *link = hetra_heap_allocate(sizeof(attempt) + size, alignof(attempt));
    if (*link) memcpy((*link)->path, path, size);
  }
  // A back end outlives its file, so a success is final.
  if (*link && !((*link)->info.path && (*link)->info.status == HETRA_OK)) {
    info.path = (*link)->path;
    (*link)->info = info;
  }
  hetra_lock_release(&attempts.lock);
}

static bool recall(int32_t index, hetra_module_info *info) {
  lock_attempts();
  attempt *found = index < 0 ? NULL : attempts.first;
  while (found && index--) found = found->next;
  if (found) *info = found->info;
  hetra_lock_release(&attempts.lock);
  return found;
}

// Each copy of the library has this string at an address of its own. A module bound to another copy
// would leave its errors there, and know none of our streams.
hetra_status hetra_module_check_binding(const char *its_library) {
  if (its_library == hetra_version()) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                    "it is bound to a second copy of libhetra; link both the program and the "
                    "module with the shared library, or link the back end into the program");
}

static hetra_status open_module(const char *path, hetra_device_type *type) {
  hetra_entry_point entry;
  HETRA_TRY(hetra_library_open(path, "hetra_backend_module", &entry));
  const char *its_library = NULL;
  const hetra_backend *backend = ((hetra_backend_entry)entry)(&its_library);
  HETRA_TRY(hetra_module_check_binding(its_library));
  if (!backend) return HETRA_INVALID("its entry point gives no table");
  return hetra_driver_register_once(backend, type);
}

hetra_status hetra_module_load(const char *path, hetra_device_type *type) {
  HETRA_REQUIRE(path);
  char real[HETRA_PATH_SIZE];
  hetra_device_type given = -1;
  hetra_status status = hetra_library_resolve(path, real);
  if (status == HETRA_OK) {
    path = real;
    status = open_module(path, &given);
  }
  remember(path, status, given);
  if (status != HETRA_OK) {
    return HETRA_FAIL(status, "cannot load the module %s: %s", path, hetra_error_message());
  }
  if (type) *type = given;
  return HETRA_OK;
}

void hetra_backend_register_linked(const hetra_backend *backend, const char *source) {
  hetra_device_type type = -1;
  hetra_status status = hetra_driver_register_once(backend, &type);
  remember(source ? source : "", status, type);
}

// A search finds either back ends or transports, since loading a transport may bring in all of MPI.
typedef struct search {
  bool wants_transports;
  void (*visit)(const char *path, void *context);
  void *context;
} search;

static void consider(const char *path, void *context) {
  const search *s = context;
  bool is_transport =
      strncmp(strrchr(path, '/') + 1, TRANSPORT_PREFIX, strlen(TRANSPORT_PREFIX)) == 0;
  if (is_transport == s->wants_transports) s->visit(path, s->context);
}

static hetra_status check_search(void) {
  return hetra_shortage_report("cannot finish the search for modules");
}

// Refusals are permanent, so a folder that failed transiently is not recorded.
static void refuse_folder(const char *folder, hetra_status status) {
  if (check_search() == HETRA_OK) remember(folder, status, -1);
}

static void search_listed_folders(search *s, const char *list) {
  while (list && *list) {
    size_t length = strcspn(list, ":");
    char folder[HETRA_PATH_SIZE + 1];  // so that a name that is cut short is still too long
    snprintf(folder, sizeof folder, "%.*s", (int)length, list);
    folder[hetra_config_length(folder)] = '\0';
    // An empty item is a stray colon, and does not mean the current directory.
    hetra_status status = *folder ? hetra_library_list(folder, consider, s) : HETRA_OK;
    if (status != HETRA_OK) {
      refuse_folder(
          folder, HETRA_FAIL(status, "HETRA_MODULE_PATH names it, but %s", hetra_error_message()));
    }
    list += length + strspn(list + length, ": ");
  }
}

static void search_own_folder(search *s) {
  char folder[HETRA_PATH_SIZE];
  if (!hetra_library_folder(folder)) return;
  hetra_append(folder, sizeof folder, FOLDER_BESIDE_LIBRARY);
  hetra_status status = hetra_library_list(folder, consider, s);
  if (status != HETRA_OK && status != HETRA_ERROR_NOT_FOUND) refuse_folder(folder, status);
}

static hetra_status search_everywhere(search s) {
  hetra_shortage_forget();
  search_listed_folders(&s, hetra_config_trusted_text("HETRA_MODULE_PATH"));
  search_own_folder(&s);
  return check_search();
}

hetra_status hetra_modules_list_transports(void (*visit)(const char *path, void *context),
                                           void *context) {
  return search_everywhere((search){true, visit, context});
}

static void try_module(const char *path, void *unused) {
  (void)unused;
  hetra_ignore(hetra_module_load(path, NULL));
}

hetra_status hetra_modules_discover(void) {
  static atomic_bool done;
  static HETRA_THREAD_LOCAL bool searching;  // a module's constructor may ask for a back end
  if (atomic_load(&done) || searching) return HETRA_OK;
  searching = true;
  hetra_status status = search_everywhere((search){.visit = try_module});
  searching = false;
  if (status == HETRA_OK) atomic_store(&done, true);
  return status;
}

void hetra_modules_explain(const char *name, char *text, size_t capacity) {
  hetra_module_info info;
  for (int likely = 1; likely >= 0; likely--) {
    for (int32_t i = 0; recall(i, &info); i++) {
      const char *file = strrchr(info.path, '/');
      if (info.status == HETRA_OK || !!strstr(file ? file : info.path, name) != likely) continue;
      hetra_append(text, capacity, "\n  %s was refused: %s", info.path, info.reason);
    }
  }
}

static int32_t count_attempts(void) {
  int32_t count = 0;
  lock_attempts();
  for (const attempt *each = attempts.first; each; each = each->next) count++;
  hetra_lock_release(&attempts.lock);
  return count;
}

int32_t hetra_module_count(void) {
  hetra_ignore(hetra_modules_discover());
  return count_attempts();
}

hetra_status hetra_module_get_info(int32_t index, hetra_module_info *info) {
  hetra_status search_status = hetra_modules_discover();
  hetra_module_info ours;
  if (!recall(index, &ours)) {
    HETRA_TRY(search_status);
    return HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "there is no module %d; %d have been tried", index,
                      count_attempts());
  }
  return HETRA_SIZED_WRITE(hetra_module_info, reason, &ours, info);
}
