#include "cuda/kernels/lowering.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "base/error.h"

namespace accl::cuda {
namespace {

using plan::Action;
using plan::Ref;
using plan::Space;

static_assert(plan::kMostGpus == kMostPeers);

// A step that moves data, with the copies that can share its pass.
struct Move {
  const plan::Step* step = nullptr;
  std::vector<Ref> sources;
  std::vector<Ref> targets;

  int chunks() const { return step->extent.chunks; }
};

// The chunks that some moves touch. There is a move for each rank's block, so comparing moves in
// pairs would cost the square of the ranks.
class Touched {
 public:
  void add(std::span<const Ref> refs, int chunks) {
    for (const Ref& ref : refs) {
      for (int chunk = ref.chunk; chunk < ref.chunk + chunks; ++chunk) {
        chunks_.emplace(ref.space, ref.index, ref.owner, chunk);
        if (!is_slot(ref.space)) chunks_.emplace(ref.space, kAnyBlock, ref.owner, chunk);
      }
    }
  }

  // An input may be any block of the output.
  bool may_overlap(std::span<const Ref> refs, int chunks) const {
    return std::ranges::any_of(refs, [&](const Ref& ref) {
      const auto has_any = [&](Space space, int index) {
        const auto next = chunks_.lower_bound({space, index, ref.owner, ref.chunk});
        return next != chunks_.end() && *next < Chunk{space, index, ref.owner, ref.chunk + chunks};
      };
      const Space other = ref.space == Space::kInput ? Space::kOutput : Space::kInput;
      return has_any(ref.space, ref.index) || (!is_slot(ref.space) && has_any(other, kAnyBlock));
    });
  }

 private:
  using Chunk = std::tuple<Space, int, int, int>;
  static constexpr int kAnyBlock = -1;

  std::set<Chunk> chunks_;
};

class Lowering {
 public:
  explicit Lowering(const plan::Topology& topology) : topology_(topology) {}

  void add(const plan::Step& step, std::span<const Ref> sources) {
    if (step.action == Action::kSignal || step.action == Action::kWait) {
      synchronize(step);
    } else if (step.action == Action::kCopy && can_share_pass(step, sources[0])) {
      moves_.back().targets.push_back(step.target);
    } else {
      moves_.push_back({&step, {sources.begin(), sources.end()}, {step.target}});
    }
  }

  Script finish() {
    flush();
    Script script{.instructions = count(), .rounds = std::move(rounds_)};
    script.rounds.push_back(count());
    const auto append = [&]<typename Item>(const std::vector<Item>& items) {
      const std::size_t used = script.words.size();
      script.words.resize(used + (items.size() * sizeof(Item) / sizeof(std::uint64_t)));
      if (!items.empty())
        std::memcpy(&script.words[used], items.data(), items.size() * sizeof(Item));
    };
    append(instructions_);
    append(operands_);
    return script;
  }

 private:
  std::uint32_t count() const { return static_cast<std::uint32_t>(instructions_.size()); }

  bool can_share_pass(const plan::Step& copy, const Ref& source) const {
    if (moves_.empty()) return false;
    const Move& last = moves_.back();
    const bool same_data = std::ranges::count(last.targets, source) != 0 ||
                           (last.step->action == Action::kCopy && last.sources[0] == source);
    return same_data && last.chunks() == copy.extent.chunks && last.targets.size() < kMostPeers;
  }

  void synchronize(const plan::Step& step) {
    flush();
    const auto channel = static_cast<std::uint16_t>(step.channel);
    if (step.action == Action::kSignal) {
      instructions_.push_back({.code = Code::kSignal, .channel = channel});
      rounds_.push_back(count());
      read_ = written_ = {};
      return;
    }
    // A round's waits become one, at its start, so that the copies between them run side by side.
    const auto is_wait = [&](const Instruction& i) {
      return i.code == Code::kWait && i.channel == channel;
    };
    auto wait = std::ranges::find_if(instructions_, is_wait);
    if (wait == instructions_.end()) {
      wait = instructions_.insert(wait, {.code = Code::kWait, .channel = channel});
      read_ = written_ = {};
    }
    wait->peers |= 1U << topology_.local_index(step.peer);
  }

  // Warps run a round's moves in no order, except across a barrier.
  void flush() {
    for (const Move& move : moves_) {
      if (written_.may_overlap(move.sources, move.chunks()) ||
          written_.may_overlap(move.targets, move.chunks()) ||
          read_.may_overlap(move.targets, move.chunks())) {
        instructions_.push_back({.code = Code::kBarrier});
        read_ = written_ = {};
      }
      emit(move);
      read_.add(move.sources, move.chunks());
      written_.add(move.targets, move.chunks());
    }
    moves_.clear();
  }

  void emit(const Move& move) {
    const plan::Step& step = *move.step;
    const Code code = step.action == Action::kCopy    ? Code::kCopy
                      : step.action == Action::kScale ? Code::kScale
                                                      : Code::kReduce;
    instructions_.push_back({.code = code,
                             .division = static_cast<std::uint8_t>(step.division),
                             .sources = static_cast<std::uint8_t>(move.sources.size()),
                             .targets = static_cast<std::uint8_t>(move.targets.size()),
                             .chunks = static_cast<std::uint32_t>(move.chunks()),
                             .first_operand = static_cast<std::uint32_t>(operands_.size())});
    operands_.push_back(operand(step.extent.first));
    for (const Ref& source : move.sources) operands_.push_back(operand(source));
    for (const Ref& target : move.targets) operands_.push_back(operand(target));
  }

  Operand operand(const Ref& ref) const {
    const auto place = [&](int rank) {
      return static_cast<std::uint8_t>(topology_.local_index(rank));
    };
    const auto chunk = static_cast<std::uint32_t>(ref.chunk);
    if (is_slot(ref.space)) {
      return {ref.space == Space::kSlot ? Where::kHostSlot : Where::kGpuSlot, place(ref.index), 0,
              chunk};
    }
    const bool is_input = ref.space == Space::kInput;
    const auto block = static_cast<std::uint16_t>(ref.index);
    if (ref.owner < 0) return {is_input ? Where::kInput : Where::kOutput, 0, block, chunk};
    return {is_input ? Where::kPeerInput : Where::kPeerOutput, place(ref.owner), block, chunk};
  }

  const plan::Topology& topology_;
  std::vector<Move> moves_;  // Not yet emitted.
  // By the moves emitted since the last barrier of any kind.
  Touched read_;
  Touched written_;
  std::vector<Instruction> instructions_;
  std::vector<Operand> operands_;
  std::vector<std::uint32_t> rounds_{0};
};

// A complex sum is a sum of its parts.
Element element_of(DataType type) {
  switch (type) {
    case DataType::kInt8:
      return Element::kInt8;
    case DataType::kInt32:
      return Element::kInt32;
    case DataType::kUInt32:
      return Element::kUInt32;
    case DataType::kInt64:
      return Element::kInt64;
    case DataType::kUInt64:
      return Element::kUInt64;
    case DataType::kFloat16:
    case DataType::kComplex32:
      return Element::kFloat16;
    case DataType::kBFloat16:
      return Element::kBFloat16;
    case DataType::kFloat32:
    case DataType::kComplex64:
      return Element::kFloat32;
    case DataType::kFloat64:
    case DataType::kComplex128:
      return Element::kFloat64;
    default:
      return Element::kUInt8;  // Kernels only copy the other types.
  }
}

Fold fold_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::kProduct:
      return Fold::kProduct;
    case ReduceOp::kMin:
      return Fold::kMin;
    case ReduceOp::kMax:
      return Fold::kMax;
    case ReduceOp::kBitAnd:
      return Fold::kAnd;
    case ReduceOp::kBitOr:
      return Fold::kOr;
    case ReduceOp::kBitXor:
      return Fold::kXor;
    default:
      return Fold::kSum;
  }
}

}  // namespace

Script lower(const plan::Plan& plan, plan::Engine engine, const plan::Topology& topology) {
  Lowering lowering(topology);
  for (const plan::Step& step : plan.steps) {
    if (step.engine == engine) lowering.add(step, plan.sources_of(step));
  }
  return lowering.finish();
}

Hop lower_to_hop(const plan::Plan& plan, int rank) {
  Hop hop{};
  for (const plan::Step& step : plan.steps) {
    hop.reduces |= step.action == Action::kReduce;
    for (const Ref& source : plan.sources_of(step)) {
      const bool is_own = source.space == Space::kInput;
      hop.has_input_for_each |= is_own && source.index != 0;
      if (step.target.space == Space::kGpuSlot) {
        hop.to |= 1U << step.target.index;
      } else {
        hop.from |= 1U << (is_own ? rank : source.chunk);
        hop.has_output_for_each |= step.target.index != 0;
      }
    }
  }
  return hop;
}

Arithmetic arithmetic_of(DataType type, ReduceOp op) {
  return {element_of(type), fold_of(op), {1, 1, 1, 1}, 1, 1};
}

}  // namespace accl::cuda
