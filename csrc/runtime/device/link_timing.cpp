#include "runtime/device/link_timing.h"

#include <algorithm>

#include "base/log.h"

namespace accl::runtime {

std::map<collectives::Inner, double> time_links(const collectives::Selector& selector,
                                                const TimedSum& sum, const AllGather& all_gather,
                                                bool logs) {
  constexpr std::size_t kBytes = 8 * kMiB;
  constexpr int kRepeats = 3;  // The first also pins memory and loads the plan.
  // A ring adds in another order than the rest, so noise should seldom make it the choice.
  constexpr double kRingHandicap = 1.1;
  const auto demand =
      collectives::Demand::of(Collective::kAllReduce, DataType::kInt32, ReduceOp::kSum, 0, true);
  std::map<collectives::Inner, double> slowdowns;
  for (const collectives::Bid& bid : selector.list_bids(demand, kBytes)) {
    if (bid.choice.flat || bid.choice.one_shot) continue;
    const std::string name = algorithm_name(bid.choice, demand.shape, selector.topology());
    std::chrono::duration<double> least = Clock::duration::max();
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const Clock::time_point start = Clock::now();
      sum(demand, {{.on_device = true, .algorithm = name}}, kBytes);
      least = std::min<std::chrono::duration<double>>(least, Clock::now() - start);
    }
    const double seconds = std::ranges::max(all_gather(least.count()));
    slowdowns[bid.choice.inner] =
        seconds / bid.seconds * (bid.choice.inner == collectives::Inner::kRing ? kRingHandicap : 1);
    if (logs) {
      log_info(concat("timed at set-up: ", name, " sums ", kBytes / kMiB, " MiB in ",
                      static_cast<int>(seconds * 1e6), " us"));
    }
  }
  return slowdowns;
}

}  // namespace accl::runtime
