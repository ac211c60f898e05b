#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/kernels/lowering.h"
#include "cuda/staging/stream_launcher.h"
#include "runtime/device/peer_setup.h"
#include "runtime/device/registry.h"
#include "runtime/exec/layout.h"

namespace accl::runtime {

// So many blocks of the stage kernel, for each direction, fill PCIe.
inline constexpr unsigned kPcieStageBlocks = 4;

// Turns a group's plans into launches of the plan kernel. For callers' threads, under the
// channels' mutex. A program that it writes is good until it writes the next.
class KernelCalls {
 public:
  // From here up, a call is worth the extra round in which ranks offer registered buffers.
  static bool may_be_registered(const Call& call, int ranks);

  KernelCalls(const Membership& members, std::shared_ptr<const PeerAccess> access,
              std::shared_ptr<Registry> registry);

  const PeerAccess& access() const { return *access_; }

  // These three are for a plan that is all in a kernel. `registered` may be null.
  unsigned blocks_for(const Call& call) const;
  plan::Slicing slicing_for(const Call& call) const;
  void write_whole(const Call& call, const plan::Plan* registered, cuda::Program& program);
  // For an all_to_all that has been written: leaves it only the blocks of over `packet_bytes`, and
  // the thread blocks that those fill.
  void keep_long_blocks(const Call& call, std::size_t packet_bytes, cuda::Program& program) const;
  // For any other plan: adds its kernel steps, if it has any, to the program.
  void add_to(const Call& call, const Layout& layout, cuda::Program& program);

 private:
  struct Lowered {
    cuda::Script script;
    cuda::PeerMemory::CachedScript* cached = nullptr;
  };

  const Lowered& lowered(const plan::Plan& plan, plan::Engine engine);
  cuda::Launch begin(const Call& call, cuda::Program& program);
  cuda::Side side_of(const BlockList& blocks, std::vector<std::uint64_t>& list,
                     cuda::Program& program);
  std::uint64_t reserve(std::size_t bytes);
  std::uint64_t pass_along(std::span<const std::uint64_t> words, cuda::Program& program);
  cuda::Pass load(const Lowered& lowered, const plan::Plan& plan, cuda::Program& program);
  void offer_buffers(const Call& call, cuda::PlanArguments& arguments);

  const Membership& members_;
  std::shared_ptr<const PeerAccess> access_;
  std::shared_ptr<Registry> registry_;
  std::map<std::pair<const plan::Plan*, plan::Engine>, Lowered> lowered_;
  std::vector<std::uint64_t> input_list_;
  std::vector<std::uint64_t> output_list_;
  std::size_t passing_bytes_ = 0;
};

}  // namespace accl::runtime
