#include "support/leak_check.h"

#include <errno.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/system.h"
#include "support/test.h"

static int64_t count_mappings(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  assert_that(maps, "cannot read the mappings");
  int64_t count = 0;
  for (int letter; (letter = getc_unlocked(maps)) != EOF;) count += letter == '\n';
  fclose(maps);
  return count;
}

// glibc counts the small blocks in a thread's cache as given out, so that is filled first.
static int64_t heap_in_use(void) {
  for (size_t size = 24; size <= 1032; size += 16) {
    void *volatile blocks[32];
    FOR_EACH (block, blocks) *block = malloc(size);
    FOR_EACH (block, blocks) free(*block);
  }
  malloc_trim(0);
  struct mallinfo2 heap = mallinfo2();
  return (int64_t)(heap.uordblks + heap.hblkhd);
}

resource_usage measure_usage(void) {
  resource_usage now = {count_entries("/proc/self/fd"), count_entries("/proc/self/task")};
  if (SLOWED) return now;
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // or the system may add 2 MiB at any time
  now.heap = heap_in_use();
  now.mappings = count_mappings();
  now.private_memory = status_bytes("RssAnon:");
  now.shared_memory = status_bytes("RssShmem:");
  return now;
}

static int64_t rise(const char *name, int64_t before, int64_t after, int64_t allowance) {
  assert_that(after - before <= allowance, "%s rose from %" PRId64 " to %" PRId64, name, before,
              after);
  return after - before;
}

resource_usage assert_no_leak(resource_usage before, resource_usage allowance) {
  resource_usage after = measure_usage();
#define RISE(figure) after.figure = rise(#figure, before.figure, after.figure, allowance.figure)
  RISE(descriptors);
  RISE(threads);
  RISE(mappings);
  RISE(heap);
  RISE(private_memory);
  RISE(shared_memory);
  return after;
}

static const char *const folders[] = {"/dev/shm", "/tmp"};
static bool is_private[COUNT_OF(folders)];

void watch_for_leftovers(void) {
  for (size_t i = 0; i < COUNT_OF(folders); i++) {
    is_private[i] = try_private_tmpfs(folders[i], NULL);
    if (!is_private[i])
      printf("%s is not watched, as it cannot be made private: %s\n", folders[i], strerror(errno));
  }
  unsetenv("TMPDIR");
  assert_int_equal(chdir("/tmp"), 0);
  assert_int_equal(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
}

void assert_nothing_is_left(void) {
  for (size_t i = 0; i < COUNT_OF(folders); i++) {
    assert_that(!is_private[i] || count_entries(folders[i]) == 0, "a file is left in %s",
                folders[i]);
  }
  assert_that(waitpid(-1, NULL, WNOHANG) < 0, "a process is left");
}
