// Preloaded: the affinity mask is the hexadecimal PRETEND_CPUS, and binding always succeeds. Each
// memory policy that is set is printed instead.
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
  (void)pid;
  const char *text = getenv("PRETEND_CPUS");
  unsigned long mask = text ? strtoul(text, NULL, 16) : 1;
  memset(set, 0, size);
  memcpy(set, &mask, sizeof mask);
  return 0;
}

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *set) {
  (void)pid, (void)size, (void)set;
  return 0;
}

#ifdef PRETEND_POLICY
long syscall(long number, ...);

long syscall(long number, ...) {
  if (number != SYS_set_mempolicy) return number == SYS_get_mempolicy ? 0 : -1;
  va_list arguments;
  va_start(arguments, number);
  int mode = va_arg(arguments, int);
  const unsigned long *nodes = va_arg(arguments, const unsigned long *);
  va_end(arguments);
  printf("%s %lx\n", mode == MPOL_PREFERRED ? "preferred" : "other", *nodes);
  fflush(stdout);
  return 0;
}
#endif
