#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "accl/types.h"
#include "work.h"

namespace accl::torch_adapter {

// Shows one call in torch's profiler as NCCL's and Gloo's calls appear there: an event
// "record_param_comms" with the metadata that trace analysers read, and an event "accl:all_reduce"
// that lasts until a host call is done. For a CUDA call the profiler itself extends that one over
// the kernels and copies that were enqueued under it.
class ProfiledCall {
 public:
  struct Subject {
    const c10d::Backend& backend;
    const std::vector<std::uint64_t>& global_ranks;  // Empty for the default group.
    c10d::OpType type;
    std::optional<Collective> collective;  // Empty for sends and receives.
    std::uint64_t number;
    std::int64_t rank;  // The root or the peer, if there is one, and otherwise this rank.
  };

  // Null unless something observes torch's operators.
  static std::unique_ptr<ProfiledCall> of(const Subject& subject) {
    return at::hasCallbacks() ? std::make_unique<ProfiledCall>(subject) : nullptr;
  }

  explicit ProfiledCall(const Subject& subject);
  ProfiledCall(const ProfiledCall&) = delete;
  ProfiledCall& operator=(const ProfiledCall&) = delete;
  ~ProfiledCall();

  // Opens both events, the first time. By then the fields below are complete.
  void begin();
  // Keeps the second event open until `works`, which end in order, have.
  void extend_over(const std::vector<Work>& works);

  Tensors inputs;
  Tensors outputs;
  std::vector<std::int64_t> input_splits;
  std::vector<std::int64_t> output_splits;

 private:
  class Span;

  void record_parameters();

  Subject subject_;
  bool begun_ = false;
  // The profiler reads these two again when `parameters_` ends.
  std::vector<c10::IValue> arguments_;
  std::optional<c10::DebugInfoGuard> info_;
  at::RecordFunction parameters_{at::RecordScope::FUNCTION};
  std::shared_ptr<Span> span_;
};

// What Subject::rank is for a collective with these options.
template <typename Opts>
std::int64_t root_or(const Opts& opts, int rank) {
  if constexpr (requires { opts.rootRank; }) return opts.rootRank;
  return rank;
}

}  // namespace accl::torch_adapter
