// Each block goes from the rank that has it to the one that wants it: through the sender's slot
// inside a host, and as one message between hosts. That is one round, and no byte moves twice.

#include "collectives/algorithms.h"
#include "collectives/builder.h"

namespace accl::collectives {
namespace {

class Exchange {
 public:
  Exchange(const plan::Shape& shape, const plan::Topology& topology, int rank)
      : shape_(shape),
        topology_(topology),
        rank_(rank),
        builder_(shape, rank, 1, gathers() ? 1 : topology.size(), landing_cells()) {}

  plan::Plan write() {
    const int ranks = topology_.size();
    for (int offset = 1; offset < ranks; ++offset) give((rank_ + offset) % ranks);
    builder_.signal(0);
    if (flows(rank_, rank_)) builder_.copy(input_for(rank_), output_from(rank_));
    for (int offset = 1; offset < ranks; ++offset) take((rank_ + ranks - offset) % ranks);
    return builder_.finish(false);
  }

 private:
  bool gathers() const { return shape_.collective == Collective::kGather; }
  bool scatters() const { return shape_.collective == Collective::kScatter; }
  bool is_local(int peer) const { return topology_.host_of(peer) == topology_.host_of(rank_); }
  // In place, a message could land on a block that has yet to leave.
  bool stages_messages() const { return shape_.on_device || shape_.in_place; }

  int landing_cells() const {
    if (topology_.host_count() == 1) return 0;
    return scatters() ? 1 : topology_.size() - topology_.fewest_per_host();
  }

  bool flows(int from, int to) const {
    if (gathers()) return to == shape_.root;
    if (scatters()) return from == shape_.root;
    return shape_.collective == Collective::kAllToAll;
  }

  Region input_for(int to) const { return builder_.input(gathers() ? 0 : to); }
  Region output_from(int from) const { return builder_.output(scatters() ? 0 : from); }
  int cell_for(int to) const { return gathers() ? 0 : to; }

  void give(int to) {
    if (!flows(rank_, to)) return;
    Region block = input_for(to);
    if (is_local(to) || stages_messages()) {
      block = block.in_cells(rank_, cell_for(to));
      builder_.stage(input_for(to), block);
    }
    if (!is_local(to)) builder_.send(to, block);
  }

  void take(int from) {
    if (!flows(from, rank_)) return;
    const Region output = output_from(from);
    Region block = output;
    if (is_local(from)) {
      block = output.in_cells(from, cell_for(rank_));
      builder_.wait(from, 0, output.extent);
    } else {
      if (stages_messages()) block = builder_.scratch(output);
      builder_.receive(from, block);
    }
    builder_.copy(block, output);
  }

  const plan::Shape& shape_;
  const plan::Topology& topology_;
  int rank_;
  Builder builder_;
};

}  // namespace

plan::Plan exchange_plan(const plan::Shape& shape, const plan::Topology& topology, int rank) {
  return Exchange(shape, topology, rank).write();
}

}  // namespace accl::collectives
