#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <optional>

#include "runtime/core/call.h"
#include "runtime/core/membership.h"
#include "runtime/core/progress_engine.h"
#include "runtime/core/stall.h"

namespace accl::runtime {

// Whether a group has failed, and how much of that the program knows. Any thread may use the first
// block of methods, and only the engine the rest.
class GroupStatus {
 public:
  // The object that the group's parts belong to. It acts on a failure that one of them finds.
  class Owner : public std::enable_shared_from_this<Owner> {
   public:
    virtual ~Owner() = default;
    // Ends every call with `error`, here and on the other ranks. Only the first failure counts.
    virtual void fail(const Error& error, bool by_own_wish) = 0;
    // For any thread. Leaves the group's streams blocked, unless `releases_streams`.
    virtual void abort(const std::string& reason, bool releases_streams) = 0;
  };

  GroupStatus(Owner& owner, const Membership& members,
              const std::shared_ptr<ProgressEngine>& engine)
      : owner_(owner), members_(members), engine_(*engine), weak_engine_(engine) {}

  // A pointer to one of the group's parts, which keeps them all alive. Null once it is too late.
  template <typename Part>
  std::shared_ptr<Part> share(Part& part) const {
    const std::shared_ptr<Owner> owner = owner_.weak_from_this().lock();
    return owner ? std::shared_ptr<Part>(owner, &part) : nullptr;
  }
  ProgressEngine& engine() const { return engine_; }
  // Null once it has gone, and with it every call.
  std::shared_ptr<ProgressEngine> share_engine() const { return weak_engine_.lock(); }
  bool failed() const { return failed_; }
  std::exception_ptr error() const { return failed_ ? error_ : nullptr; }
  // The same for the program, which then knows of the failure.
  std::exception_ptr show_error() {
    if (failed_) mark_seen();
    return error();
  }
  void mark_seen() { is_seen_ = true; }
  bool is_seen() const { return is_seen_; }
  // Waits for the engine to set `done`, and heeds Config::interrupt. Returns false after `limit`.
  bool wait(const std::atomic<bool>& done, std::optional<std::chrono::milliseconds> limit);

  void fail(const Error& error, bool by_own_wish = false) { owner_.fail(error, by_own_wish); }
  // For the owner, as it ends the group's calls.
  void set_error(const Error& error);
  // Once it has failed.
  const Error& failure() const { return *failure_; }

  // Says whom the error that is about to fail the group goes back to.
  void trace_to(const Origins& origins) { origins_ = origins; }
  const Origins& origins() const { return origins_; }

  // A call that the program counts on has failed, so closing must not pass over the error.
  void note_lost_call(MemoryType memory) {
    has_lost_call_[static_cast<std::size_t>(memory)] = true;
  }
  // What closing should throw. If the program cannot catch a CUDA call's error, the process ends.
  std::exception_ptr unseen_error(CloseOptions::Occasion occasion) const;
  // Calls Config::on_failure. Without `on_stream`, report_late_cuda_call() may do so again.
  void report(const Error& error, bool on_stream);
  // For a CUDA call that was on its way to the engine when the group failed.
  void report_late_cuda_call();
  // Whether its failed CUDA calls are to keep their streams blocked for now.
  bool holds_streams() const { return members_.config().holds_streams && !is_given_up; }
  [[noreturn]] void end_process(std::string_view why) const;

  bool has_formed = false;
  bool is_given_up = false;  // By abort(), close() or a shrink.
  bool is_closed = false;

 private:
  Owner& owner_;
  const Membership& members_;
  ProgressEngine& engine_;
  std::weak_ptr<ProgressEngine> weak_engine_;

  std::atomic<bool> failed_{false};
  std::atomic<bool> is_seen_{false};
  std::optional<Error> failure_;
  std::exception_ptr error_;
  Origins origins_{};
  std::array<bool, kMemoryTypes> has_lost_call_{};
  bool owes_report_ = false;
};

}  // namespace accl::runtime
