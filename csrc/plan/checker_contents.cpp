#include <algorithm>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "base/types.h"
#include "plan/checker_stages.h"

namespace accl::plan::checker {
namespace {

// Some ranks' contributions, added up, and what has been done to all of them.
struct Sum {
  std::vector<int> ranks;  // Sorted.
  std::string order;
  bool scaled = false;
  Division division = Division::kNone;  // The latest.
};

struct Value {
  const Sum* sum = nullptr;  // Null in memory that nothing has written.
  Piece piece;
};

// With no races, every schedule computes the same, so running one is enough.
class Machine {
 public:
  Machine(const Subject& subject, const Ordering& ordering)
      : subject_(subject), ordering_(ordering), memory_(subject.location_count()) {}

  std::set<std::string> run() {
    for (int rank = 0; rank < subject_.ranks(); ++rank) {
      const Sum* own = keep({.ranks = {rank}, .order = std::to_string(rank)});
      for_each_chunk(rank, Space::kInput,
                     [&](const Ref& ref) { at(rank, ref) = {own, subject_.piece(rank, ref)}; });
    }
    for (const Event event : ordering_.schedule()) {
      const Step& step = subject_.step(event);
      for (int chunk = 0; chunk < step.extent.chunks; ++chunk) run(event, chunk);
      if (step.action == Action::kReceive) receive_later_blocks(event);
    }
    for (int rank = 0; rank < subject_.ranks(); ++rank) {
      for_each_chunk(rank, Space::kOutput, [&](const Ref& ref) { check_output(rank, ref); });
    }
    std::set<std::string> orders;
    for (const auto& [piece, sum] : results_) orders.insert(sum->order);
    return orders;
  }

 private:
  template <typename Visit>
  void for_each_chunk(int rank, Space space, const Visit& visit) const {
    if (!subject_.has_memory(rank, space)) return;
    for (int block = 0; block < subject_.blocks(rank, space); ++block) {
      for (int chunk = 0; chunk < subject_.chunks(); ++chunk) visit(Ref{space, block, chunk});
    }
  }

  Value& at(int rank, const Ref& ref) { return memory_[subject_.location(rank, ref)]; }
  const Sum* keep(Sum sum) { return &sums_.emplace_back(std::move(sum)); }
  bool is_complete(const Sum& sum) const { return std::ssize(sum.ranks) == subject_.ranks(); }

  const Sum& read(Event event, const Ref& source, int chunk) {
    const Ref ref = advanced(source, chunk);
    const Value& value = at(event.rank, ref);
    if (value.sum == nullptr) subject_.reject(event, "reads the unwritten ", describe(ref));
    if (value.piece != subject_.first_piece(event).after(chunk)) {
      subject_.reject(event, "has an extent that does not match what is in ", describe(ref));
    }
    return *value.sum;
  }

  bool rounds(Event event) const {
    const Step& step = subject_.step(event);
    const NarrowCells& narrow = subject_.plans.front().narrow;
    return narrow.hold(step.target) &&
           (step.action == Action::kReduce ||
            (step.action == Action::kCopy && !narrow.hold(subject_.sources(event)[0])));
  }

  void run(Event event, int chunk) {
    const Step& step = subject_.step(event);
    const Sum* result = nullptr;
    switch (step.action) {
      case Action::kCopy:
        result = &read(event, subject_.sources(event)[0], chunk);
        break;
      case Action::kScale:
        result = scale(event, read(event, subject_.sources(event)[0], chunk));
        break;
      case Action::kReduce:
        result = keep(divide(event, add(event, chunk)));
        break;
      case Action::kReceive: {
        // Nothing may write a send's source before this point.
        const Event send = ordering_.partner(event);
        result = &read(send, subject_.sources(send)[0], chunk);
        break;
      }
      case Action::kSend:
      case Action::kSignal:
      case Action::kWait:
        return;
    }
    if (rounds(event)) {
      Sum rounded = *result;
      rounded.order = '[' + rounded.order + ']';
      result = keep(std::move(rounded));
    }
    at(event.rank, advanced(step.target, chunk)) = {result,
                                                    subject_.first_piece(event).after(chunk)};
  }

  // A message's extent names only its first block. Whoever reads the others finds out which came.
  void receive_later_blocks(Event event) {
    const Step& step = subject_.step(event);
    const Event send = ordering_.partner(event);
    for (int cell = step.extent.chunks; cell < step.extent.cells(); ++cell) {
      at(event.rank, advanced(step.target, cell)) =
          at(send.rank, advanced(subject_.sources(send)[0], cell));
    }
  }

  const Sum* scale(Event event, Sum sum) {
    if (!subject_.shape().premultiply || sum.scaled || sum.ranks != std::vector{event.rank}) {
      subject_.reject(event, "premultiplies what is not its own input, awaiting its factor");
    }
    sum.scaled = true;
    return keep(std::move(sum));
  }

  Sum add(Event event, int chunk) {
    if (!is_reduction(subject_.shape().collective)) subject_.reject(event, "is not in a reduction");
    const std::span<const Ref> sources = subject_.sources(event);
    Sum total = read(event, sources[0], chunk);
    for (const Ref& source : sources.subspan(1)) {
      const Sum& term = read(event, source, chunk);
      if (term.scaled != total.scaled || term.division != total.division) {
        subject_.reject(event, "adds terms that are not premultiplied or divided alike");
      }
      total.ranks.insert(total.ranks.end(), term.ranks.begin(), term.ranks.end());
      // A GPU that adds its own block to another gets the same bits in either order.
      const bool commutes = subject_.step(event).engine == Engine::kToDevice && sources.size() == 2;
      total.order = commutes && term.order < total.order ? term.order + '+' + total.order
                                                         : total.order + '+' + term.order;
    }
    if (sources.size() > 1) total.order = '(' + total.order + ')';
    std::ranges::sort(total.ranks);
    if (const auto twice = std::ranges::adjacent_find(total.ranks); twice != total.ranks.end()) {
      subject_.reject(event, "adds rank ", *twice, " twice");
    }
    return total;
  }

  Sum divide(Event event, Sum sum) const {
    const Division division = subject_.step(event).division;
    if (division != Division::kNone) {
      if (sum.division != (division == Division::kLate ? Division::kEarly : Division::kNone)) {
        subject_.reject(event, "divides twice, or late without having divided early");
      }
      if (division != Division::kEarly && !is_complete(sum)) {
        subject_.reject(event, "divides a sum of only ", describe_ranks(sum.ranks));
      }
      sum.division = division;
    }
    if (subject_.shape().guard_range && sum.ranks.size() > 1 && sum.division == Division::kNone) {
      subject_.reject(event, "stores an undivided sum, which could overflow");
    }
    return sum;
  }

  void check_output(int rank, const Ref& ref) {
    const auto reject = [&](const auto&... parts) {
      subject_.reject({rank}, "ends with ", describe(ref), " ", parts...);
    };
    const auto [sum, piece] = at(rank, ref);
    if (sum == nullptr || piece != subject_.piece(rank, ref)) reject("unwritten");
    const bool reduces = is_reduction(subject_.shape().collective);
    if (reduces ? !is_complete(*sum) : sum->ranks.front() != subject_.origin(piece)) {
      reject("holding only ", describe_ranks(sum->ranks));
    }
    if (!reduces) return;
    if (sum->scaled != subject_.shape().premultiply) reject("not premultiplied");
    if (sum->division != Division::kWhole && sum->division != Division::kLate) {
      reject("not fully divided");
    }
    // Otherwise ranks could get different bits.
    const Sum* first = results_.try_emplace(piece, sum).first->second;
    if (first->order != sum->order) reject("summed as ", sum->order, ", not as ", first->order);
  }

  const Subject& subject_;
  const Ordering& ordering_;
  std::vector<Value> memory_;
  std::deque<Sum> sums_;
  std::map<Piece, const Sum*> results_;
};

}  // namespace

std::set<std::string> check_contents(const Subject& subject, const Ordering& ordering) {
  return Machine(subject, ordering).run();
}

}  // namespace accl::plan::checker
