#include "refusals.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

holdings held;

static _Atomic uintptr_t code_begin, code_end;
static atomic_int countdown;
static _Atomic(const char *) refused;

static int find_code(struct dl_phdr_info *object, size_t size, void *file) {
  (void)size;
  const char *name = strrchr(object->dlpi_name, '/');
  if (!name || strcmp(name + 1, file) != 0) return 0;
  for (int i = 0; i < object->dlpi_phnum; i++) {
    if (object->dlpi_phdr[i].p_type != PT_LOAD || !(object->dlpi_phdr[i].p_flags & PF_X)) continue;
    code_begin = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
    code_end = code_begin + object->dlpi_phdr[i].p_memsz;
  }
  return 1;
}

void watch_module(const char *file, int nth) {
  countdown = nth;
  expect(dl_iterate_phdr(find_code, (void *)file), "%s is not loaded", file);
}

const char *refused_function(void) { return refused; }

static bool is_in_module(const void *address) {
  return (uintptr_t)address >= code_begin && (uintptr_t)address < code_end;
}

bool is_refused(const char *function) {
  if (--countdown != 0) return false;
  refused = function;
  dprintf(STDERR_FILENO, "refused %s\n", function);
  errno = ENOMEM;
  return true;
}

// ---- The C library

#define CALLED_BY_MODULE is_in_module(__builtin_return_address(0))
#define REFUSED (CALLED_BY_MODULE && is_refused(__func__))

// dlsym may allocate, so these go by glibc's own names.
void *real_malloc(size_t size) __asm__("__libc_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void real_free(void *block) __asm__("__libc_free");

// By address, since a `free` that ends a function seems to come from that function's caller.
static _Atomic(void *) blocks[128];

static bool replace_block(void *old, void *with) {
  for (size_t i = 0; i < COUNT_OF(blocks); i++) {
    void *expected = old;
    if (blocks[i] == old && atomic_compare_exchange_strong(&blocks[i], &expected, with))
      return true;
  }
  return false;
}

static void *noted(void *block, bool is_modules) {
  if (!block || !is_modules) return block;
  expect(replace_block(NULL, block), "the module holds too many blocks to count");
  held.blocks++;
  return block;
}

void *malloc(size_t size) { return REFUSED ? NULL : noted(real_malloc(size), CALLED_BY_MODULE); }

void *calloc(size_t count, size_t size) {
  return REFUSED ? NULL : noted(real_calloc(count, size), CALLED_BY_MODULE);
}

char *strdup(const char *text) {
  size_t size = strlen(text) + 1;
  char *copy = REFUSED ? NULL : noted(real_malloc(size), CALLED_BY_MODULE);
  return copy ? memcpy(copy, text, size) : NULL;
}

void free(void *block) {
  if (block && replace_block(block, NULL)) held.blocks--;
  real_free(block);
}

// The library starts the workers of a module's streams, so its calls are refused too.
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument) {
  Dl_info caller;
  bool is_ours = CALLED_BY_MODULE || (dladdr(__builtin_return_address(0), &caller) &&
                                      strstr(caller.dli_fname, "libhetra"));
  return is_ours && is_refused(__func__) ? EAGAIN
                                         : REAL(pthread_create)(thread, attributes, run, argument);
}
