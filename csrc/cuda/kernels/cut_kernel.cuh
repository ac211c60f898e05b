#pragma once

#include "cut_kernel.h"

// See cut_kernel.h.
namespace accl::cuda {

class Cutter {
 public:
  explicit __device__ Cutter(const CutArguments& arguments) : arguments_(arguments) {}

  // A negative count that arrives is its sender's to report.
  __device__ Refusal check() const {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    for (unsigned rank = 0; rank < arguments_.ranks; ++rank) {
      if (count(arguments_.input, rank) < 0) return {BadCounts::kNegative, 0};
      sent += rows(arguments_.input, rank);
      received += rows(arguments_.output, rank);
    }
    if (sent > arguments_.input.rows) return {BadCounts::kPastInput, sent};
    if (received > arguments_.output.rows) return {BadCounts::kPastOutput, received};
    return {};
  }

  __device__ void list(const CutSide& side, bool is_refused) const {
    std::uint64_t address = side.address;
    for (unsigned rank = 0; rank < arguments_.ranks; ++rank) {
      const std::uint64_t bytes = is_refused ? 0 : rows(side, rank) * arguments_.row_bytes;
      reinterpret_cast<ListedBlock*>(side.list)[rank] = {address, bytes};
      address += bytes;
    }
  }

 private:
  __device__ std::int64_t count(const CutSide& side, unsigned rank) const {
    if (arguments_.has_long_counts) return reinterpret_cast<const std::int64_t*>(side.counts)[rank];
    return reinterpret_cast<const std::int32_t*>(side.counts)[rank];
  }
  __device__ std::uint64_t rows(const CutSide& side, unsigned rank) const {
    const std::int64_t found = count(side, rank);
    if (found < 0) return 0;
    return found < kMostCount ? found : kMostCount;
  }

  const CutArguments& arguments_;
};

// For one thread.
extern "C" __global__ void accl_cut(const __grid_constant__ CutArguments arguments) {
  const Cutter cutter(arguments);
  const Refusal found = cutter.check();
  const bool is_refused = found.reason != BadCounts::kNone;
  cutter.list(arguments.input, is_refused);
  cutter.list(arguments.output, is_refused);
  volatile Refusal& refusal = *reinterpret_cast<Refusal*>(arguments.refusal);
  if (is_refused && refusal.reason == BadCounts::kNone) {
    refusal.rows = found.rows;
    __threadfence_system();
    refusal.reason = found.reason;
  }
  __threadfence_system();
}

}  // namespace accl::cuda
