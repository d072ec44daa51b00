// Sharing a large call among PyTorch's intra-op threads.
#pragma once

#include <ATen/Parallel.h>

#include "error.hpp"

// What `#pragma omp parallel` compiles to. Every OpenMP runtime that PyTorch ships with has it, and
// calling it by name binds to that one, where -fopenmp would link the compiler's own beside it.
extern "C" {
void GOMP_parallel(void (*body)(void *), void *context, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
int omp_get_proc_bind();
}

namespace hetra_torch {

// A thread of Hetra's own clears this: a team there would be a second pool, fighting the first.
inline thread_local bool may_lead_team = true;

// Threads that outnumber the CPUs, as they do when each rank keeps PyTorch's default of all cores,
// spin in each other's way and take ten times as long as one. Bound threads have CPUs of their own,
// which the group could not see from the caller's affinity.
inline int team_size(int64_t bytes, int cpus_per_rank) {
  constexpr int64_t kMostUnsharedBytes = 128 * 1024;  // see hetra/team.h
  if (bytes <= kMostUnsharedBytes || !may_lead_team || at::in_parallel_region()) return 1;
  // All or none, since a smaller team makes libgomp end the rest of its pool.
  int threads = std::min(at::get_num_threads(), HETRA_MAX_TEAM_SIZE);
  return threads <= cpus_per_rank || omp_get_proc_bind() != 0 ? threads : 1;
}

// Runs `call(stream)` on so many threads, and has finished when it returns.
template <class Call>
hetra_status run_on_cpu(int threads, const Call &call) {
  if (threads == 1) {
    hetra_stream *stream = nullptr;
    HETRA_TRY(hetra_default_stream(hetra_cpu(0), &stream));
    return call(stream);
  }
  struct Region {
    const Call &call;
    hetra_status status;  // the caller's, which is thread 0; all get the same
  } region{call, HETRA_OK};
  auto body = [](void *context) {
    auto *shared = static_cast<Region *>(context);
    int index = omp_get_thread_num();
    hetra_stream *stream = nullptr;
    hetra_status status = hetra_team_stream(hetra_cpu(0), index, omp_get_num_threads(), &stream);
    if (status == HETRA_OK) status = shared->call(stream);
    if (index == 0) shared->status = status;
  };
  GOMP_parallel(body, &region, static_cast<unsigned>(threads), 0);
  return region.status;
}

}  // namespace hetra_torch
