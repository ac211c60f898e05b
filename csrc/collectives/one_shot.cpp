// Every rank puts its input in its slot, and sums all the slots itself: one round of signals, and n
// blocks read by each of n ranks. All sum in rank order, so all get the same bits.

#include <array>
#include <vector>

#include "collectives/algorithms.h"
#include "collectives/builder.h"

namespace accl::collectives {

plan::Plan one_shot_plan(const plan::Shape& shape, int ranks, int rank) {
  Builder builder(shape, rank, 1, 1, shape.on_device ? 1 : 0);
  const Region input = builder.input(0);
  builder.stage(input, input.in_cells(rank, 0));
  builder.signal(0);
  std::vector<Region> sources;
  for (int peer = 0; peer < ranks; ++peer) {
    builder.wait(peer, 0);
    // Peers are pulling our cell's lines out of this core's cache, and the input's are still here.
    sources.push_back(peer == rank && !builder.stages_input() ? input : input.in_cells(peer, 0));
  }
  const Region result = shape.on_device ? builder.scratch(input) : builder.output(0);
  builder.reduce(sources, result, plan::Division::kWhole);
  builder.copy(result, builder.output(0));
  return builder.finish(true);
}

// The two ranks fold in opposite orders, which gives the same bits for every op that kernels have.
plan::Plan swap_plan(const plan::Shape& shape, int rank) {
  Builder builder(shape, rank, 1, 1, 0);
  const Region input = builder.input(0);
  builder.stage(input, input.in_cells(rank, 0));
  builder.signal(0);
  builder.wait(1 - rank, 0);
  builder.reduce(std::array{input.in_cells(1 - rank, 0), input}, builder.output(0),
                 plan::Division::kWhole);
  return builder.finish(true);
}

}  // namespace accl::collectives
