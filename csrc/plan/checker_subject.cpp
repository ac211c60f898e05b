#include "plan/checker_subject.h"

#include <array>
#include <string_view>

namespace accl::plan::checker {

bool Subject::has_block_per_rank(Space space) const {
  switch (shape().collective) {
    case Collective::kAllGather:
    case Collective::kGather:
      return space == Space::kOutput;
    case Collective::kReduceScatter:
    case Collective::kScatter:
      return space == Space::kInput;
    default:
      return shape().collective == Collective::kAllToAll;
  }
}

int Subject::blocks(int rank, Space space) const {
  const Collective collective = shape().collective;
  if (collective == Collective::kBarrier) return 0;
  if (!has_block_per_rank(space)) return 1;
  const bool root_only = collective == Collective::kGather || collective == Collective::kScatter;
  return root_only && rank != shape().root ? 0 : ranks();
}

bool Subject::has_memory(int rank, Space space) const {
  const Collective root_only =
      space == Space::kInput ? Collective::kBroadcast : Collective::kReduce;
  return blocks(rank, space) > 0 && (shape().collective != root_only || rank == shape().root);
}

Piece Subject::piece(int rank, const Ref& ref) const {
  if (ref.owner >= 0) rank = ref.owner;
  const bool is_input = ref.space == Space::kInput;
  if (shape().collective == Collective::kAllToAll) {
    return {is_input ? (rank * ranks()) + ref.index : (ref.index * ranks()) + rank, ref.chunk};
  }
  if (has_block_per_rank(ref.space)) return {ref.index, ref.chunk};
  return {has_block_per_rank(is_input ? Space::kOutput : Space::kInput) ? rank : 0, ref.chunk};
}

int Subject::origin(const Piece& piece) const {
  if (shape().collective == Collective::kAllToAll) return piece.flow / ranks();
  return has_block_per_rank(Space::kOutput) ? piece.flow : shape().root;
}

int Subject::buffer_locations(Space space) const {
  return chunks() * (has_block_per_rank(space) ? ranks() : 1);
}

int Subject::locations_per_rank() const {
  return (2 * plans.front().cells) + buffer_locations(Space::kInput) +
         buffer_locations(Space::kOutput);
}

int Subject::location(int rank, Ref ref) const {
  const int cells = plans.front().cells;
  if (is_slot(ref.space)) {
    return (ref.index * locations_per_rank()) + (ref.space == Space::kSlot ? 0 : cells) + ref.chunk;
  }
  if (ref.owner >= 0) rank = ref.owner;
  if (aliased && (shape().collective != Collective::kAllToAll || shapes[rank].in_place)) {
    // The buffer with fewer blocks is this rank's block of the other.
    const Space outer = has_block_per_rank(Space::kOutput) ? Space::kOutput : Space::kInput;
    if (has_block_per_rank(outer) && !has_block_per_rank(ref.space)) ref.index = rank;
    ref.space = outer;
  }
  const int buffer = ref.space == Space::kInput ? 0 : buffer_locations(Space::kInput);
  return (rank * locations_per_rank()) + (2 * cells) + buffer + (ref.index * chunks()) + ref.chunk;
}

std::string Subject::name(Event event) const {
  constexpr std::array<std::string_view, 7> kActions{"copy", "scale", "reduce", "signal",
                                                     "wait", "send",  "receive"};
  if (event.step < 0) return concat("rank ", event.rank);
  return concat("rank ", event.rank, ", step ", event.step, " (",
                kActions[static_cast<int>(step(event).action)], ")");
}

std::string describe(const Ref& ref) {
  if (is_slot(ref.space)) {
    return concat(ref.space == Space::kSlot ? "cell " : "GPU cell ", ref.chunk, " of rank ",
                  ref.index);
  }
  return concat("chunk ", ref.chunk, " of ", ref.space == Space::kInput ? "input" : "output",
                " block ", ref.index, ref.owner < 0 ? "" : concat(" of rank ", ref.owner));
}

}  // namespace accl::plan::checker
