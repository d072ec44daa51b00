#include "base/os/library.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/error.h"
#include "base/os/file.h"

static_assert(HETRA_PATH_SIZE >= PATH_MAX, "realpath fills PATH_MAX bytes");

// The linker's name for the header of the file that this code is in.
extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));

static bool copy_own_path(char *mapping, void *path) {
  if (strtoull(mapping, NULL, 16) != (uintptr_t)&__ehdr_start) return false;
  const char *name = strchr(mapping, '/');
  return name && snprintf(path, HETRA_PATH_SIZE, "%s", name) < HETRA_PATH_SIZE;
}

bool hetra_library_folder(char folder[HETRA_PATH_SIZE]) {
  // Anyone can link a program into a folder of their own, so what lies beside it proves nothing.
  if (getauxval(AT_PHDR) == (uintptr_t)&__ehdr_start + __ehdr_start.e_phoff) return false;
  // The loader's name for us comes second: it may be relative to a directory that we have left.
  if (!hetra_file_find("/proc/self/maps", copy_own_path, folder)) {
    Dl_info self;
    if (!dladdr(&__ehdr_start, &self) || self.dli_fname[0] != '/') return false;
    if (!realpath(self.dli_fname, folder)) return false;
  }
  *strrchr(folder, '/') = '\0';
  return true;
}

static int is_library(const struct dirent *entry) {
  const char *ending = strrchr(entry->d_name, '.');
  return entry->d_name[0] != '.' && ending && strcmp(ending, ".so") == 0;
}

// Not alphasort, whose order follows the locale.
static int by_name(const struct dirent **a, const struct dirent **b) {
  return strcmp((*a)->d_name, (*b)->d_name);
}

#define CANNOT(what)                                                        \
  (errno == ENOENT ? HETRA_FAIL(HETRA_ERROR_NOT_FOUND, "it does not exist") \
                   : HETRA_FAIL_ERRNO(what))

hetra_status hetra_library_list(const char *folder, void (*visit)(const char *, void *),
                                void *context) {
  struct dirent **entries;
  int count = scandir(folder, &entries, is_library, by_name);
  if (count < 0) return CANNOT("it cannot be listed as a folder");
  for (int i = 0; i < count; i++) {
    char path[HETRA_PATH_SIZE + sizeof entries[i]->d_name];
    snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
    free(entries[i]);
    visit(path, context);
  }
  free(entries);
  return HETRA_OK;
}

hetra_status hetra_library_resolve(const char *path, char real[HETRA_PATH_SIZE]) {
  return realpath(path, real) ? HETRA_OK : CANNOT("it cannot be reached");
}

// ---- Checking a file before the loader sees it

// The loader maps what a file's headers promise, and dies of SIGBUS if the bytes are not there.
static hetra_status check_extent(uint64_t offset, uint64_t length, uint64_t file_size) {
  if (length == 0 || (offset <= file_size && length <= file_size - offset)) return HETRA_OK;
  return HETRA_INVALID("it is truncated: it has %" PRIu64
                       " bytes, but its headers describe %" PRIu64 " at offset %" PRIu64,
                       file_size, length, offset);
}

typedef struct machine_name {
  char text[48];
} machine_name;

static machine_name name_machine(const ElfW(Ehdr) * header) {
  static const char *const names[] = {
      [EM_386] = "x86",       [EM_X86_64] = "x86-64", [EM_ARM] = "arm",    [EM_AARCH64] = "aarch64",
      [EM_PPC64] = "powerpc", [EM_S390] = "s390",     [EM_RISCV] = "riscv"};
  bool big = header->e_ident[EI_DATA] == ELFDATA2MSB;
  const unsigned char *bytes = (const unsigned char *)&header->e_machine;
  unsigned number = (unsigned)bytes[!big] << 8 | bytes[big];
  machine_name name = {""};
  hetra_append(name.text, sizeof name.text, "%d-bit %s",
               header->e_ident[EI_CLASS] == ELFCLASS32 ? 32 : 64, big ? "big-endian " : "");
  if (number < HETRA_COUNT_OF(names) && names[number]) {
    hetra_append(name.text, sizeof name.text, "%s", names[number]);
  } else {
    hetra_append(name.text, sizeof name.text, "machine %u", number);
  }
  return name;
}

static hetra_status check_header(const ElfW(Ehdr) * header, uint64_t file_size) {
  if (file_size == 0) return HETRA_INVALID("it is empty");
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0) return HETRA_INVALID("it is not an ELF file");
  HETRA_TRY(check_extent(0, sizeof *header, file_size));
  machine_name theirs = name_machine(header), ours = name_machine(&__ehdr_start);
  if (strcmp(theirs.text, ours.text) != 0) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE, "it was built for %s, and this program for %s",
                      theirs.text, ours.text);
  }
  if (header->e_type != ET_DYN) return HETRA_INVALID("it is an ELF file but not a shared object");
  if (header->e_phentsize != sizeof(ElfW(Phdr))) return HETRA_INVALID("its ELF header is damaged");
  HETRA_TRY(check_extent(header->e_phoff, header->e_phnum * sizeof(ElfW(Phdr)), file_size));
  return check_extent(header->e_shoff, (uint64_t)header->e_shnum * header->e_shentsize, file_size);
}

static hetra_status read_at(int file, void *to, size_t size, uint64_t offset) {
  return hetra_read_at(file, to, size, (int64_t)offset) < 0 ? CANNOT("it cannot be read")
                                                            : HETRA_OK;
}

// A download into space that was set aside beforehand stops with the right size, and zeros where
// the loader will look for the object's tables.
static hetra_status check_segment(int file, const ElfW(Phdr) * segment, uint64_t file_size) {
  HETRA_TRY(check_extent(segment->p_offset, segment->p_filesz, file_size));
  if (segment->p_type != PT_DYNAMIC) return HETRA_OK;
  ElfW(Dyn) first = {0};
  HETRA_TRY(read_at(file, &first, sizeof first, segment->p_offset));
  if (first.d_tag != DT_NULL) return HETRA_OK;
  return HETRA_INVALID("it is damaged: its dynamic section is blank");
}

// What HETRA_MODULE_NEEDS says, as the end of a reason.
typedef struct needs {
  char text[256];
} needs;

static void read_notes(int file, const ElfW(Phdr) * segment, needs *found) {
  struct {
    ElfW(Nhdr) header;
    char name[8], text[sizeof found->text];
  } note = {0};
  uint64_t end = segment->p_offset + segment->p_filesz;
  for (uint64_t at = segment->p_offset;
       at < end && hetra_read_at(file, &note, sizeof note, (int64_t)at) > 0;) {
    if (note.header.n_namesz == sizeof "hetra" && !memcmp(note.name, "hetra", sizeof "hetra")) {
      hetra_append(found->text, sizeof found->text, "; it needs %.200s", note.text);
    }
    at += sizeof note.header + (uint64_t)(hetra_round_up(note.header.n_namesz, 4) +
                                          hetra_round_up(note.header.n_descsz, 4));
  }
}

static hetra_status check_file(int file, needs *needed) {
  struct stat facts;
  if (fstat(file, &facts) != 0) return CANNOT("it cannot be examined");
  if (!S_ISREG(facts.st_mode)) return HETRA_INVALID("it is not a regular file");
  ElfW(Ehdr) header = {0};
  HETRA_TRY(read_at(file, &header, sizeof header, 0));
  HETRA_TRY(check_header(&header, (uint64_t)facts.st_size));
  for (size_t i = 0; i < header.e_phnum; i++) {
    ElfW(Phdr) segment = {0};
    HETRA_TRY(read_at(file, &segment, sizeof segment, header.e_phoff + i * sizeof segment));
    HETRA_TRY(check_segment(file, &segment, (uint64_t)facts.st_size));
    if (segment.p_type == PT_NOTE) read_notes(file, &segment, needed);
  }
  return HETRA_OK;
}

static hetra_status loader_refused(const char *path, const needs *needed) {
  errno = 0;
  const char *cause = dlerror();
  hetra_shortage_note();  // since glibc 2.34, that sets errno
  size_t length = strlen(path);
  if (!cause) cause = "no reason given";
  if (strncmp(cause, path, length) == 0 && cause[length] == ':') cause += length + 2;
  if (strstr(cause, "undefined symbol: hetra_") || strstr(cause, "version `HETRA_")) {
    return HETRA_FAIL(HETRA_ERROR_INCOMPATIBLE,
                      "it is too new for this library, or is not linked with it (%s)", cause);
  }
  return HETRA_FAIL(HETRA_ERROR_SYSTEM, "the dynamic loader refused it (%s)%s", cause,
                    needed->text);
}

hetra_status hetra_library_open(const char *path, const char *name, hetra_entry_point *function) {
  int file = hetra_open(path, O_RDONLY | O_NONBLOCK);  // a named pipe would wait for ever
  if (file < 0) return CANNOT("it cannot be opened");
  needs needed = {""};
  hetra_status status = check_file(file, &needed);
  hetra_close(&file);
  HETRA_TRY(status);
  // Bound now, so that a missing symbol is an error here and not an exit later. Never closed, even
  // if it is of no use: its constructors have run, and may have left threads or handlers.
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return loader_refused(path, &needed);
  void *symbol = dlsym(library, name);
  if (!symbol) return HETRA_INVALID("it has no entry point: it does not export %s", name);
  memcpy(function, &symbol, sizeof symbol);
  return HETRA_OK;
}
