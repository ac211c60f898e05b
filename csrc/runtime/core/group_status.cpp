#include "runtime/core/group_status.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/log.h"

namespace accl::runtime {

bool GroupStatus::wait(const std::atomic<bool>& done,
                       std::optional<std::chrono::milliseconds> limit) {
  constexpr auto kTick = ProgressEngine::kTick;
  const std::shared_ptr<ProgressEngine> engine = weak_engine_.lock();
  if (!engine) return done;
  engine->check_process();
  Clock::time_point deadline = Clock::time_point::max();
  if (limit) deadline = Clock::now() + std::min(*limit, kNoTimeout);
  Clock::duration turn = limit ? std::min(*limit, kTick) : kTick;
  while (!engine->wait(done, turn)) {
    try {
      if (members_.config().interrupt) members_.config().interrupt();
    } catch (...) {
      owner_.abort("interrupted", false);
      throw;
    }
    turn = std::min<Clock::duration>(kTick, deadline - Clock::now());
    if (turn <= Clock::duration::zero()) return done;
  }
  return true;
}

void GroupStatus::set_error(const Error& error) {
  failure_ = error;
  error_ = std::make_exception_ptr(error);
  failed_ = true;
}

std::exception_ptr GroupStatus::unseen_error(CloseOptions::Occasion occasion) const {
  const auto [on_host, on_device] = has_lost_call_;
  if (is_seen_ || !(on_host || on_device)) return nullptr;
  if (on_device && occasion != CloseOptions::Occasion::kCall) {
    end_process(
        "a failed CUDA call leaves garbage in its output, and the program has not seen its error.");
  }
  return error_;
}

void GroupStatus::report(const Error& error, bool on_stream) {
  members_.config().on_failure(error, on_stream);
  owes_report_ = !on_stream;
}

void GroupStatus::report_late_cuda_call() {
  if (owes_report_) report(failure(), true);
}

void GroupStatus::end_process(std::string_view why) const {
  const std::string text =
      concat("ACCL: ", failure().what(), "\nACCL: ending the process, because ", why, "\n");
  (void)std::fputs(printable(text).c_str(), stderr);
  // Not exit(): its handlers would wait for the very stream that is blocked.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace accl::runtime
