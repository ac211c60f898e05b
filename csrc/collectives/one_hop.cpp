// Every rank writes what each other rank needs of its input straight into that rank's GPU slot, and
// then copies or sums what it has been given. That is one round for any collective, and no kernel
// reads another GPU. All sum in rank order, so all get the same bits.

#include <vector>

#include "base/types.h"
#include "collectives/algorithms.h"
#include "collectives/builder.h"
#include "plan/packets.h"

namespace accl::collectives {

plan::Plan one_hop_plan(const plan::Shape& shape, int ranks, int rank) {
  using enum Collective;
  const Collective collective = shape.collective;
  const bool from_root = collective == kBroadcast || collective == kScatter;
  const bool to_root = collective == kReduce || collective == kGather;
  const auto flows = [&](int from, int to) {
    return collective != kBarrier && (!from_root || from == shape.root) &&
           (!to_root || to == shape.root);
  };
  Builder builder(shape, rank, 1, ranks, 0);
  builder.use_kernel(plan::Engine::kKernel);
  const auto input_for = [&](int to) {
    const bool has_one_each =
        collective == kReduceScatter || collective == kScatter || collective == kAllToAll;
    return builder.input(has_one_each ? to : 0);
  };
  const auto output_from = [&](int from) {
    return builder.output(is_reduction(collective) || from_root ? 0 : from);
  };

  for (int offset = builder.alters_input() ? 0 : 1; offset < ranks; ++offset) {
    const int to = (rank + offset) % ranks;
    if (flows(rank, to)) builder.stage(input_for(to), input_for(to).on_gpu(to, rank));
  }
  builder.signal(0);
  std::vector<Region> given;
  for (int from = 0; from < ranks; ++from) {
    if (!flows(from, rank)) continue;
    builder.wait(from, 0);
    const bool is_at_hand = from == rank && !builder.alters_input();
    given.push_back(is_at_hand ? input_for(rank) : output_from(from).on_gpu(rank, from));
    if (!is_reduction(collective)) builder.copy(given.back(), output_from(from));
  }
  if (is_reduction(collective) && !given.empty())
    builder.reduce(given, builder.output(0), plan::Division::kWhole);
  return moved_to_kernel(builder.finish(true));
}

plan::Load packet_load(const plan::Shape& shape, const plan::Topology& topology) {
  constexpr double kOnWire = 2;  // For each byte of data.
  constexpr double kRounds = 0.8;
  const double ranks = topology.size();
  if (plan::are_packets_on_gpus(topology)) {
    // A whole block on every link, as in an allgather.
    const double on_lane =
        peer_load({Collective::kAllGather}, topology.island_of(0), {.inner = Inner::kDirect})
            .lane_volume;
    return {.kernel_rounds = kRounds, .lane_volume = kOnWire * on_lane, .gpu_volume = ranks};
  }
  // All GPUs poll one memory, through as little as one root complex.
  const double pairs = (ranks - 1) * (is_rooted(shape.collective) ? 1 : ranks);
  return {.pcie_volume = kOnWire * pairs * 0.75, .kernel_rounds = 2 * kRounds};
}

}  // namespace accl::collectives
