// Faults.cmake finds the functions to wrap by reading this file.
#include "faults/calls.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "support/allocations.h"
#include "support/system.h"
#include "support/test.h"

// ---- What may befall a call. Each sets errno.

// Each wrapper's `turns` belongs to the thread. The fault's countdown says which half is hit. The
// pattern has no period, which might starve one call of a loop for ever.
static bool takes_turn(unsigned *turns) {
  fault *plan = exposure();
  if (!plan || PEEK(plan->manner) != INTERRUPTING) return false;
  if (__builtin_parity(++*turns) == PEEK(plan->countdown) % 2) return false;
  errno = EINTR;
  return true;
}

#define IS_INTERRUPTED                   \
  ({                                     \
    static _Thread_local unsigned turns; \
    takes_turn(&turns);                  \
  })

// Every thread and every group asks about the machine, so only some scenarios count these.
static bool inquiry_fails(const char *call, int error) {
  fault *plan = exposure();
  return plan && (plan->counts_inquiries || PEEK(plan->error)) && fault_strikes(call, error);
}

static bool socket_call_fails(const char *call, int error) {
  if (!fault_strikes(call, error)) return false;
  if (PEEK(exposure()->manner) == LASTING) POKE(exposure()->gags, true);
  return true;
}

#define FAILS(result, name, parameters, arguments, condition, failure) \
  WRAPPER(result, name, parameters) { return (condition) ? (failure) : __real_##name arguments; }

#define PLAIN(name, parameters, arguments, error) \
  FAILS(int, name, parameters, arguments, fault_strikes(#name, error), -1)
#define INQUIRY(name, parameters, arguments, error) \
  FAILS(int, name, parameters, arguments, inquiry_fails(#name, error), -1)
#define SOCKET(name, parameters, arguments, error) \
  FAILS(int, name, parameters, arguments, socket_call_fails(#name, error), -1)
#define MESSAGE(result, name, parameters, arguments, error) \
  FAILS(result, name, parameters, arguments, IS_INTERRUPTED || socket_call_fails(#name, error), -1)

// clang-format off
PLAIN(memfd_create, (const char *name, unsigned flags), (name, flags), EMFILE)
PLAIN(pipe2, (int ends[2], int flags), (ends, flags), EMFILE)
PLAIN(dup3, (int from, int to, int flags), (from, to, flags), EMFILE)
PLAIN(getentropy, (void *bytes, size_t size), (bytes, size), ENOSYS)
PLAIN(on_exit, (void (*function)(int, void *), void *argument), (function, argument), ENOMEM)
PLAIN(getrlimit, (int resource, struct rlimit *limit), (resource, limit), EPERM)
PLAIN(madvise, (void *pages, size_t size, int advice), (pages, size, advice), EAGAIN)
PLAIN(sched_setaffinity, (pid_t id, size_t size, const cpu_set_t *cpus), (id, size, cpus), EPERM)
INQUIRY(sched_getaffinity, (pid_t id, size_t size, cpu_set_t *cpus), (id, size, cpus), EPERM)
INQUIRY(stat, (const char *path, struct stat *facts), (path, facts), ENOMEM)
INQUIRY(uname, (struct utsname *names), (names), EPERM)
SOCKET(socket, (int domain, int type, int protocol), (domain, type, protocol), EMFILE)
SOCKET(bind, (int file, const struct sockaddr *at, socklen_t size), (file, at, size), ENOMEM)
SOCKET(listen, (int file, int backlog), (file, backlog), EPERM)
SOCKET(getsockopt, (int file, int level, int name, void *value, socklen_t *size),
       (file, level, name, value, size), EPERM)
MESSAGE(int, accept4, (int file, struct sockaddr *at, socklen_t *size, int flags),
        (file, at, size, flags), EMFILE)
MESSAGE(ssize_t, sendmsg, (int file, const struct msghdr *what, int flags), (file, what, flags),
        ENOBUFS)
MESSAGE(ssize_t, recvmsg, (int file, struct msghdr *what, int flags), (file, what, flags), ENOBUFS)
FAILS(int, poll, (struct pollfd *files, nfds_t count, int limit), (files, count, limit),
      IS_INTERRUPTED, -1)
// Never twice: without it the library rightly dare not close the timeline's descriptor.
FAILS(int, fstat, (int file, struct stat *facts), (file, facts),
      exposure() && !PEEK(exposure()->error) && fault_strikes("fstat", EIO), -1)
FAILS(int, ftruncate, (int file, off_t size), (file, size),
      IS_INTERRUPTED || fault_strikes("ftruncate", EIO), -1)
FAILS(off_t, lseek, (int file, off_t offset, int from), (file, offset, from),
      fault_strikes("lseek", EIO), -1)
FAILS(char *, realpath, (const char *path, char *real), (path, real),
      fault_strikes("realpath", ENOMEM), NULL)
FAILS(locale_t, newlocale, (int mask, const char *name, locale_t base), (mask, name, base),
      fault_strikes("newlocale", ENOMEM), NULL)
FAILS(FILE *, fopen, (const char *path, const char *mode), (path, mode),
      inquiry_fails("fopen", EMFILE), NULL)
FAILS(size_t, fread, (void *to, size_t size, size_t count, FILE *file), (to, size, count, file),
      inquiry_fails("fread", ENOMEM), 0)
FAILS(int, pthread_key_create, (pthread_key_t *key, void (*end)(void *)), (key, end),
      fault_strikes("pthread_key_create", ENOMEM), ENOMEM)
FAILS(int, pthread_setspecific, (pthread_key_t key, const void *value), (key, value),
      fault_strikes("pthread_setspecific", ENOMEM), ENOMEM)
// Not the library's, but how support/mock_transport.c reaches another host.
FAILS(ssize_t, send, (int file, const void *data, size_t size, int flags), (file, data, size, flags),
      fault_strikes("send", ENETDOWN), -1)
// clang-format on

// ---- Sockets and files

WRAPPER(int, connect, (int file, const struct sockaddr *at, socklen_t size)) {
  if (IS_INTERRUPTED || socket_call_fails("connect", ENOMEM)) return -1;
  int result = __real_connect(file, at, size);
  // How often a rank calls before its host listens depends on timing, so this and its socket do not
  // count.
  fault *plan = exposure();
  if (result != 0 && plan && PEEK(plan->countdown) > 0 && !PEEK(plan->error)) {
    BUMP(plan->countdown, 2);
  }
  return result;
}

WRAPPER(int, open, (const char *path, int flags, ...)) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return IS_INTERRUPTED || fault_strikes("open", EMFILE) ? -1 : __real_open(path, flags, mode);
}

WRAPPER(int, fcntl, (int file, int command, ...)) {
  va_list rest;
  va_start(rest, command);
  struct flock *argument = va_arg(rest, struct flock *);
  va_end(rest);
  bool locks = command == F_SETLK || command == F_OFD_SETLK;
  bool unlocks = locks && argument->l_type == F_UNLCK;
  int error = locks ? ENOLCK : command == F_DUPFD_CLOEXEC ? EMFILE : EPERM;
  return !unlocks && fault_strikes("fcntl", error) ? -1 : __real_fcntl(file, command, argument);
}

WRAPPER(ssize_t, pread, (int file, void *to, size_t size, off_t offset)) {
  if (IS_INTERRUPTED || fault_strikes("pread", EIO)) return -1;
  return __real_pread(file, to, IS_INTERRUPTED ? (size + 1) / 2 : size, offset);
}

WRAPPER(ssize_t, pwrite, (int file, const void *from, size_t size, off_t offset)) {
  if (IS_INTERRUPTED || fault_strikes("pwrite", ENOSPC)) return -1;
  return __real_pwrite(file, from, fault_strikes("pwrite", SHORT_WRITE) ? size / 2 : size, offset);
}

// The first call for a line allocates it.
WRAPPER(ssize_t, __getdelim, (char **line, size_t *capacity, int end, FILE *file)) {
  bool allocates = !*line;
  if (allocates && inquiry_fails("getline", ENOMEM)) return -1;
  ssize_t length = __real___getdelim(line, capacity, end, file);
  adopt_blocks(allocates && *line);
  return length;
}

WRAPPER(ssize_t, getline, (char **line, size_t *capacity, FILE *file)) {
  return __wrap___getdelim(line, capacity, '\n', file);
}

typedef int (*entry_filter)(const struct dirent *);
typedef int (*entry_order)(const struct dirent **, const struct dirent **);

WRAPPER(int, scandir,
        (const char *path, struct dirent ***list, entry_filter keep, entry_order by)) {
  if (fault_strikes("scandir", EMFILE)) return -1;
  int count = __real_scandir(path, list, keep, by);
  if (count > 0) adopt_blocks(count + 1);
  return count;
}

// The loader is really refused its descriptor, so that dlerror has the real words.
WRAPPER(void *, dlopen, (const char *path, int flags)) {
  if (!fault_strikes("dlopen", EMFILE)) return __real_dlopen(path, flags);
  struct rlimit usual;
  assert_int_equal(__real_getrlimit(RLIMIT_NOFILE, &usual), 0);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}), 0);
  void *library = __real_dlopen(path, flags);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
  return library;
}

// ---- Waiting

// Any sleep may end early. These all do, so that a sweep does not wait for the timeline's flusher.
WRAPPER(int, nanosleep, (const struct timespec *duration, struct timespec *left)) {
  static const struct timespec longest = {0, 2000000};
  if (left || (!duration->tv_sec && duration->tv_nsec < longest.tv_nsec)) {
    return __real_nanosleep(duration, left);
  }
  return __real_nanosleep(&longest, NULL);
}

// It takes six arguments whatever the call, as the C library's does.
__attribute__((no_sanitize_address)) static void take_arguments(va_list rest, long *arguments) {
  for (int i = 0; i < 6; i++) arguments[i] = va_arg(rest, long);
}

WRAPPER(long, syscall, (long number, ...)) {
  long a[6];
  va_list rest;
  va_start(rest, number);
  take_arguments(rest, a);
  va_end(rest);
  bool fails = number == SYS_futex ? (int)a[1] == FUTEX_WAIT && IS_INTERRUPTED
                                   : fault_strikes("syscall", EPERM);
  return fails ? -1 : __real_syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

// ---- Threads

typedef struct birth {
  void *(*function)(void *);
  void *argument;
  fault *exposure;
  _Atomic pid_t id;
  _Atomic pthread_t unclaimed;
} birth;

static birth births[4096];
static atomic_int birth_count;

static void *begin(void *argument) {
  birth *self = argument;
  expose_to(self->exposure);
  POKE(self->id, gettid());
  return self->function(self->argument);
}

WRAPPER(int, pthread_create,
        (pthread_t * thread, const pthread_attr_t *how, void *(*function)(void *),
         void *argument)) {
  if (!exposure()) return __real_pthread_create(thread, how, function, argument);
  if (fault_strikes("pthread_create", EAGAIN)) return EAGAIN;
  birth *record = &births[BUMP(birth_count, 1)];
  assert_true(record < births + COUNT_OF(births));
  record->function = function;
  record->argument = argument;
  record->exposure = exposure();
  assert_int_equal(__real_pthread_create(thread, how, begin, record), 0);
  POKE(record->unclaimed, *thread);
  return 0;
}

static pthread_t claim(pthread_t thread) {
  for (int i = 0; i < PEEK(birth_count); i++) {
    if (PEEK(births[i].unclaimed) == thread) POKE(births[i].unclaimed, 0);
  }
  return thread;
}

WRAPPER(int, pthread_detach, (pthread_t thread)) { return __real_pthread_detach(claim(thread)); }

WRAPPER(int, pthread_join, (pthread_t thread, void **result)) {
  return __real_pthread_join(claim(thread), result);
}

bool exposed_threads_have_ended(void) {
  for (int i = 0; i < PEEK(birth_count); i++) {
    if (!PEEK(births[i].id) || tgkill(getpid(), PEEK(births[i].id), 0) == 0) return false;
  }
  return true;
}

int unclaimed_threads(void) {
  int unclaimed = 0;
  for (int i = 0; i < PEEK(birth_count); i++) unclaimed += PEEK(births[i].unclaimed) != 0;
  return unclaimed;
}

// ---- Warnings

struct warnings warnings;

WRAPPER(void, hetra_warn_once, (atomic_flag * warned, const char *format, ...)) {
  static atomic_flag has_first = ATOMIC_FLAG_INIT;
  if (atomic_flag_test_and_set(warned) || atomic_flag_test_and_set(&has_first)) return;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(warnings.first, sizeof warnings.first, format, arguments);
  va_end(arguments);
  warnings.count++;
}
