#include "base/os/process.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/error.h"
#include "base/os/file.h"

hetra_status hetra_entropy(void *bytes, size_t size) {
  return getentropy(bytes, size) == 0 ? HETRA_OK : HETRA_FAIL_ERRNO("cannot get random bytes");
}

uint64_t hetra_hash(uint64_t hash, const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
  return hash;
}

int32_t hetra_process_id(void) { return getpid(); }
int32_t hetra_parent_process_id(void) { return getppid(); }
uint32_t hetra_user_id(void) { return geteuid(); }

static uint64_t hash_namespace(uint64_t hash, const char *path) {
  struct stat space;
  if (stat(path, &space) == 0) return hetra_hash(hash, &space.st_ino, sizeof space.st_ino);
  hetra_shortage_note();
  return hash;
}

uint64_t hetra_process_token(void) {
  // Drawn at exec, so a forked child shares it; the id tells those apart.
  static _Atomic uint64_t drawn;
  uint64_t token = atomic_load(&drawn), fresh = 0;
  if (!token && hetra_entropy(&fresh, sizeof fresh) == HETRA_OK &&
      atomic_compare_exchange_strong(&drawn, &token, fresh)) {
    token = fresh;
  }
  int32_t id = hetra_process_id();
  return hash_namespace(hetra_hash(token, &id, sizeof id), "/proc/self/ns/pid");
}

// A file missing from /proc is missing for all ranks of the host, so their tokens still agree. A
// transient failure would make this rank's differ, so it is an error.
hetra_status hetra_host_token(uint64_t *token) {
  char boot[64];
  hetra_shortage_forget();
  errno = 0;
  if (!hetra_file_read(boot, sizeof boot, "/proc/sys/kernel/random/boot_id")) hetra_shortage_note();
  uint64_t kernel = hetra_hash(HETRA_HASH_START, boot, strlen(boot));
  uint64_t network = hash_namespace(kernel, "/proc/thread-self/ns/net");
  HETRA_TRY(hetra_shortage_report("cannot find out which host this is"));
  *token = network;
  return HETRA_OK;
}

hetra_status hetra_at_exit(void (*function)(int status, void *unused)) {
  if (on_exit(function, NULL) == 0) return HETRA_OK;
  return HETRA_FAIL(HETRA_ERROR_OUT_OF_MEMORY, "there is no memory to register an exit handler");
}
