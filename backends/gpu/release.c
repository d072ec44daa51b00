// Releases that are deferred until no wait-value is pending. A CUDA free waits for all the device's
// work, which could be waiting for the thread that frees; OpenCL leaves such a release undefined.
#include <assert.h>
#include <stdlib.h>
#include <time.h>

#include "stream.h"

typedef struct deferred_release {
  struct deferred_release *next;
  gpu_release release;
  void *owner, *object;
} deferred_release;

// Held over a release, so that no wait-value is created meanwhile.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t swept = PTHREAD_COND_INITIALIZER;
static int64_t pending_waits, sweeps;
static deferred_release *deferred;

// If the host cannot even spare a note of it, leaking the object is better than a deadlock.
void gpu_release_when_safe(gpu_release release, void *owner, void *object) {
  pthread_mutex_lock(&lock);
  deferred_release *kept = pending_waits ? malloc(sizeof *kept) : NULL;
  if (kept) {
    *kept = (deferred_release){deferred, release, owner, object};
    deferred = kept;
  }
  if (!pending_waits) release(owner, object);
  pthread_mutex_unlock(&lock);
}

void gpu_await_releases(int seconds) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += seconds;
  pthread_mutex_lock(&lock);
  for (int64_t before = sweeps; deferred && sweeps == before;) {
    if (pthread_cond_timedwait(&swept, &lock, &deadline) != 0) break;
  }
  pthread_mutex_unlock(&lock);
}

static void sweep(void) {
  for (deferred_release *first; (first = deferred); free(first)) {
    deferred = first->next;
    first->release(first->owner, first->object);
  }
  sweeps++;
  pthread_cond_broadcast(&swept);
}

void gpu_count_wait_values(int change) {
  pthread_mutex_lock(&lock);
  pending_waits += change;
  assert(pending_waits >= 0);
  if (!pending_waits && deferred) sweep();
  pthread_mutex_unlock(&lock);
}
