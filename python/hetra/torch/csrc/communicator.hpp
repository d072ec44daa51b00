// A group with the threads that serve it, shared by a back end and its calls in progress.
#pragma once

#include "team.hpp"
#include "tensors.hpp"
#include "work.hpp"

namespace hetra_torch {

// Runs a group's collectives one at a time, in the order in which they were made. A thread that
// waits for a collective that has not begun runs it itself, which spares two wake-ups.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  using Body = std::function<void(hetra_group *)>;

  // Takes over a reference to the group. `name` is the back end's.
  Communicator(hetra_group *group, std::string name)
      : name(std::move(name)),
        rank(hetra_group_rank(group)),
        size(hetra_group_size(group)),
        pending_receives(static_cast<size_t>(size) + 1),
        group_(group, hetra_group_release) {}

  hetra_group *group() const { return group_.get(); }

  Seconds timeout() const {
    double seconds = hetra_group_timeout(group());
    return seconds == HETRA_NO_TIMEOUT ? kForever : Seconds(seconds);
  }

  // Runs `body(group)` in its turn: now, unless it is asynchronous. A `timeout` of more than zero
  // replaces the group's for this call.
  template <class Function>
  c10::intrusive_ptr<c10d::Work> run(const Call &call, bool is_async, Seconds timeout,
                                     Function body) {
    // A callback may wait for the call that it makes, as DDP's hooks do.
    if (is_async && !callbacks.is_current()) return enqueue(call, timeout, std::move(body));
    auto work = c10::make_intrusive<Work>(rank, name, call);
    take_turn();
    std::exception_ptr failure = execute(timeout, body);
    end_turn();
    work->complete(failure);
    check_interrupt();
    if (failure && !is_async) std::rethrow_exception(failure);
    return work;
  }

  // Each collective ends by the group's timeout, so this needs none.
  void finish_collectives() {
    take_turn();
    end_turn();
  }

  const std::string name;
  const int rank, size;
  std::atomic<uint64_t> collectives_made = 0;
  std::atomic<int64_t> pending_sends = 0;
  std::vector<std::atomic<int64_t>> pending_receives;  // by source, and last from any
  Worker progress{"hetra-progress"}, callbacks{"hetra-futures"}, watchdog{"hetra-watchdog"};

 private:
  class Collective : public Work {
   public:
    Collective(std::shared_ptr<Communicator> owner, const Call &call, Seconds timeout, Body body)
        : Work(owner->rank, owner->name, call),
          timeout(timeout),
          body(std::move(body)),
          owner_(std::move(owner)) {
      callbacks_ = &owner_->callbacks;
    }

    // The call goes on if `limit` passes.
    bool wait(std::chrono::milliseconds limit) override {
      bool is_limited = limit > kNoTimeout;
      bool is_complete = wait_in_slices(is_limited ? limit : kForever, [&](Seconds slice) {
        while (!is_limited && !isCompleted() && owner_->run_next(false)) check_interrupt();
        return await_completion(slice);
      });
      if (is_complete) return end_wait();
      throw Error(HETRA_ERROR_TIMEOUT, "rank ", rank_, " reached the timeout of ",
                  Seconds(limit).count(), " s waiting for ", c10d::opTypeToString(opType_));
    }

    const Seconds timeout;
    Body body;

   private:
    std::shared_ptr<Communicator> owner_;
  };

  c10::intrusive_ptr<c10d::Work> enqueue(const Call &call, Seconds timeout, Body body) {
    auto work = c10::make_intrusive<Collective>(shared_from_this(), call, timeout, std::move(body));
    // Posted first, so that a failure to post leaves nothing queued; the lock holds the job back.
    std::lock_guard lock(mutex_);
    progress.post([self = shared_from_this()] {
      may_lead_team = false;
      self->run_next(true);
    });
    queue_.push_back(work);
    return work;
  }

  // Runs the oldest collective that has not begun. False if there is none, or if another is running
  // and the caller is not `patient`.
  bool run_next(bool patient) {
    std::unique_lock lock(mutex_);
    if (patient) turn_ended_.wait(lock, [&] { return !is_running_ || queue_.empty(); });
    if (is_running_ || queue_.empty()) return false;
    c10::intrusive_ptr<Collective> next = std::move(queue_.front());
    queue_.pop_front();
    is_running_ = true;
    lock.unlock();
    std::exception_ptr failure = execute(next->timeout, std::exchange(next->body, nullptr));
    next->complete(failure);
    end_turn();
    return true;
  }

  bool try_turn(Seconds slice) {
    std::unique_lock lock(mutex_);
    if (is_running_ && slice > Seconds::zero()) turn_ended_.wait_for(lock, slice);
    if (is_running_ || !queue_.empty()) return false;
    return is_running_ = true;
  }

  void take_turn() {
    if (try_turn(Seconds::zero())) return;
    wait_in_slices(kForever, [&](Seconds slice) {
      while (run_next(false)) check_interrupt();
      return try_turn(slice);
    });
  }

  void end_turn() {
    std::lock_guard lock(mutex_);
    is_running_ = false;
    turn_ended_.notify_all();
  }

  template <class Function>
  std::exception_ptr execute(Seconds timeout, const Function &body) {
    std::exception_ptr failure;
    double usual = hetra_group_timeout(group());
    bool has_own_timeout = timeout > Seconds::zero();
    try {
      if (has_own_timeout) check(hetra_group_set_timeout(group(), timeout.count()));
      PlainDispatch plain;
      body(group());
    } catch (const std::exception &error) {
      // Otherwise the peers would take this rank's next call for this one.
      hetra_group_abort(group(), error.what());
      failure = std::current_exception();
    }
    if (has_own_timeout) std::ignore = hetra_group_set_timeout(group(), usual);
    return failure;
  }

  std::unique_ptr<hetra_group, decltype(&hetra_group_release)> group_;
  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::deque<c10::intrusive_ptr<Collective>> queue_;
  bool is_running_ = false;
};

}  // namespace hetra_torch
