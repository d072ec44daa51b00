// Threads that take jobs in order. They start as they are needed, and end after their owner and its
// last job.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "error.hpp"

namespace hetra_torch {

class Worker {
 public:
  explicit Worker(const char *name, size_t most_threads = 1)
      : name_(name), most_threads_(most_threads) {}
  Worker(const Worker &) = delete;
  Worker &operator=(const Worker &) = delete;

  ~Worker() {
    if (is_inherited()) return;
    std::lock_guard lock(state_->mutex);
    state_->is_orphaned = true;
    state_->changed.notify_all();
  }

  // Whether this is the child of a fork, which the threads did not follow.
  bool is_inherited() const { return process_ != getpid(); }
  bool is_current() const { return current_ == state_.get(); }

  // A job must not throw.
  void post(std::function<void()> job) {
    if (is_inherited()) {
      throw Error(HETRA_ERROR_INVALID_STATE, "the process group was inherited through fork");
    }
    std::unique_lock lock(state_->mutex);
    if (threads_ <= state_->unfinished && threads_ < most_threads_) {
      std::thread(serve, state_, name_).detach();
      threads_++;
    }
    state_->jobs.push_back(std::move(job));
    state_->unfinished++;
    lock.unlock();
    state_->changed.notify_all();
  }

  // Whether every job has run, and let go of what it held, within `timeout`.
  bool drain(Seconds timeout) {
    std::unique_lock lock(state_->mutex);
    return is_current() ||
           state_->changed.wait_for(lock, timeout, [&] { return state_->unfinished == 0; });
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    size_t unfinished = 0;
    bool is_orphaned = false;
  };

  static void serve(const std::shared_ptr<State> &state, const char *name) {
    pthread_setname_np(pthread_self(), name);
    current_ = state.get();
    std::unique_lock lock(state->mutex);
    for (;;) {
      state->changed.wait(lock, [&] { return state->is_orphaned || !state->jobs.empty(); });
      if (state->jobs.empty()) return;
      std::function<void()> job = std::move(state->jobs.front());
      state->jobs.pop_front();
      lock.unlock();
      job();
      job = nullptr;  // outside the lock, since dropping a tensor may wait for the GIL
      lock.lock();
      if (--state->unfinished == 0) state->changed.notify_all();
    }
  }

  static inline thread_local const State *current_;
  const char *name_;
  std::shared_ptr<State> state_ = std::make_shared<State>();
  pid_t process_ = getpid();
  size_t most_threads_, threads_ = 0;
};

}  // namespace hetra_torch
