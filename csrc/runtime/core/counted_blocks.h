#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "accl/communicator.h"
#include "base/numbers.h"
#include "cuda/kernels/cut_kernel.h"

namespace accl::runtime {

class Membership;
class Operation;
struct Call;

// The blocks of an all_to_all_counted. For CUDA buffers only the GPU knows the counts, and only
// when the stream reaches the call, so the cut kernel reports through pinned memory.
class CountedBlocks {
 public:
  // Throws kInvalidArgument with the cause.
  CountedBlocks(const Counted& input, const Counted& output, std::size_t row, int ranks);

  // These two read counts in host memory, and throw kInvalidArgument if they do not fit.
  std::vector<Buffer> input_blocks() const;
  std::vector<Buffer> output_blocks() const;

  // For CUDA buffers. Its slices are enough for any counts.
  Call make_call() const;
  std::size_t report_bytes() const;
  // Has the kernel write its refusal and its lists to `report`, which it finds at `address`.
  cuda::CutArguments report_to(std::span<std::byte> report, std::uint64_t address);
  // These three are for the engine, once the stream has reached the call. What they read is this
  // call's until the stream goes on.
  bool is_refused() const;
  // Call it at each turn after a refusal. In time it throws the error that is to fail the group.
  void fail_when_due(const Membership& members, const Operation& operation);
  void give_blocks_to(Call& call) const;

 private:
  std::vector<Buffer> cut(const Counted& side, cuda::BadCounts if_too_many) const;
  std::string explain(const cuda::Refusal& refusal) const;

  Counted input_;
  Counted output_;
  std::size_t row_;
  std::size_t ranks_;
  cuda::Refusal* report_ = nullptr;  // The lists follow it.
  std::optional<Clock::time_point> refused_at_;
};

}  // namespace accl::runtime
