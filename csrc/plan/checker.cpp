#include "plan/checker.h"

#include <algorithm>

#include "plan/checker_stages.h"

namespace accl::plan {
namespace {

using checker::Ordering;
using checker::Subject;

// The shortest call that leans on this flag has only its first chunk.
void check_hearing(const Subject& subject, const Ordering& ordering) {
  if (!subject.plans.front().hears_all_hosts) return;
  const Topology& topology = subject.topology;
  const checker::Clocks clocks =
      ordering.clocks([](const checker::Piece& piece) { return piece.chunk == 0; });
  for (int rank = 0; rank < subject.ranks(); ++rank) {
    const checker::Event last{rank, subject.step_count(rank) - 1};
    for (int host = 0; host < topology.host_count(); ++host) {
      const auto heard = [&](int peer) { return clocks.follows(last, {peer, 0}); };
      if (host != topology.host_of(rank) && std::ranges::none_of(topology.ranks_on(host), heard)) {
        subject.reject({rank}, "claims to hear all hosts, but can end before host ", host,
                       " has begun");
      }
    }
  }
}

}  // namespace

std::set<std::string> check_plans(std::span<const Shape> shapes, const Topology& topology,
                                  std::span<const Plan> plans) {
  require(std::ssize(shapes) == topology.size() && std::ssize(plans) == topology.size(),
          "each rank has a shape and a plan");
  Subject subject{.shapes = shapes, .topology = topology, .plans = plans};
  checker::check_form(subject);
  const Ordering ordering(subject);
  check_hearing(subject, ordering);

  // An alias joins two buffers of one rank, so these two cases cover every mix of them.
  std::set<std::string> orders;
  for (const bool aliased : {false, true}) {
    subject.aliased = aliased;
    checker::check_races(subject, ordering);
    orders = checker::check_contents(subject, ordering);
  }
  return orders;
}

}  // namespace accl::plan
