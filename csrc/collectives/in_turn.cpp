// Each share of a slice has one cell, and the host's ranks add their inputs to it in turn, all of
// them busy with different shares. A byte then passes from one core's cache to another's once on
// its way into the sum, where the direct algorithm's copy and reduction each move it. That costs a
// round of signals for each rank, and a rounding at each step.

#include <array>

#include "collectives/algorithms.h"
#include "collectives/builder.h"

namespace accl::collectives {

bool can_add_in_turn(const plan::Shape& shape, const plan::Topology& topology) {
  const bool served =
      shape.collective == Collective::kAllReduce || shape.collective == Collective::kReduceScatter;
  // Two ranks pass their cells on in the direct algorithm too.
  return served && !shape.on_device && !shape.premultiply && !shape.guard_range &&
         topology.host_count() == 1 && topology.size() > 2 &&
         topology.size() <= plan::kSignalChannels;
}

plan::Plan in_turn_plan(const plan::Shape& shape, int ranks, int rank) {
  const bool to_all = shape.collective == Collective::kAllReduce;
  Builder builder(shape, rank, to_all ? ranks : 1, 1, 0);
  const auto input_of = [&](int share) {
    return to_all ? builder.input(0).part(share, 1) : builder.input(share);
  };
  const auto output_of = [&](int share) { return builder.output(0).part(to_all ? share : 0, 1); };
  const auto cell_of = [&](int share) { return input_of(share).in_cells((share + 1) % ranks, 0); };
  const auto behind = [&](int places) { return (rank + ranks - places) % ranks; };

  // Each rank comes to its own share last.
  builder.copy(input_of(behind(1)), cell_of(behind(1)));
  for (int round = 1; round < ranks; ++round) {
    builder.signal(round - 1);
    builder.wait(behind(1), round - 1);
    const int share = behind(round + 1);
    const std::array sources{cell_of(share), input_of(share)};
    builder.reduce(sources, share == rank && !to_all ? output_of(share) : cell_of(share),
                   share == rank ? plan::Division::kWhole : plan::Division::kNone);
  }
  if (to_all) {
    builder.signal(ranks - 1);
    for (int places = 0; places < ranks; ++places) {
      builder.wait(behind(places), ranks - 1);
      builder.copy(cell_of(behind(places)), output_of(behind(places)));
    }
  }
  plan::Plan plan = builder.finish(true);
  plan.passes_cells_on = true;
  return plan;
}

plan::Load in_turn_load(const plan::Shape& shape, int ranks) {
  const bool to_all = shape.collective == Collective::kAllReduce;
  return {.signals = 1.0 * ranks, .memory_volume = 2.2 * (to_all ? 1 : ranks)};
}

}  // namespace accl::collectives
