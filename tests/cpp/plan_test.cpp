#include <doctest/doctest.h>

#include <array>
#include <bit>

#include "base/types.h"
#include "plan/cost.h"
#include "plan/slicing.h"
#include "plan_cases.h"

namespace accl::testing {
namespace {

using collectives::Bid;
using collectives::Choice;
using collectives::collect_bids;
using collectives::Demand;
using collectives::Network;
using plan::Shape;
using plan::Topology;

constexpr std::array kAlgorithms{"auto", "direct",  "cpu_reduce", "ntrees",
                                 "ring", "halving", "tree",       "hybrid"};
constexpr std::array kHybridCollectives{Collective::kAllReduce, Collective::kAllGather,
                                        Collective::kReduceScatter, Collective::kBroadcast,
                                        Collective::kReduce};
constexpr std::array kReductions{Collective::kAllReduce, Collective::kReduceScatter,
                                 Collective::kReduce};

std::set<Choice> all_choices(const Shape& shape, const Topology& topology) {
  std::set<Choice> choices;
  for (const char* algorithm : kAlgorithms) {
    for (const bool deterministic : {false, true}) {
      for (const bool one_sum : {false, is_reduction(shape.collective)}) {
        const Demand demand{.shape = shape, .needs_one_sum = one_sum};
        for (const Bid& bid : collect_bids(demand, topology, kMiB, {algorithm, deterministic})) {
          choices.insert(bid.choice);
        }
      }
    }
  }
  return choices;
}

double busiest_link(const Plans& plans) {
  double most = 0;
  for (const plan::HostTraffic& host : plan::count_traffic(plans.of, plans.topology)) {
    most = std::max({most, host.sent, host.received});
  }
  return most;
}

TEST_CASE("every plan that the selector can choose passes the checker") {
  for (const Topology& topology : sample_topologies()) {
    for (const Shape& shape : all_shapes(topology)) {
      for (const Choice& choice : all_choices(shape, topology)) {
        INFO(label(shape, topology, choice));
        REQUIRE(Plans(topology, shape, choice).fault() == "");
      }
    }
  }
}

TEST_CASE("any mix of ranks may run all_to_all in place") {
  for (const Topology& topology : sample_topologies()) {
    for (const bool on_device : {false, true}) {
      for (const int stride : {1, 2}) {
        Plans plans(topology, {.collective = Collective::kAllToAll, .on_device = on_device});
        for (int rank = 0; rank < topology.size(); rank += stride) {
          plans.shapes[rank].in_place = true;
          plans.of[rank] = collectives::write_plan(plans.shapes[rank], topology, rank, {});
        }
        INFO(label(plans.shapes[0], topology, {}));
        REQUIRE(plans.fault() == "");
      }
    }
  }
}

TEST_CASE("Hybrid+ puts no more on a host's link than any algorithm must") {
  for (const Topology& topology : sample_topologies()) {
    const bool even = topology.fewest_per_host() == topology.most_per_host();
    for (const Collective collective :
         {Collective::kAllReduce, Collective::kAllGather, Collective::kReduceScatter}) {
      for (const Network network : {Network::kMesh, Network::kRing, Network::kHalving}) {
        // Only a ring spreads the blocks of a crowded host over all links.
        if (!even && collective != Collective::kAllReduce && network != Network::kRing) continue;
        INFO(label({collective}, topology, {network}));
        CHECK(busiest_link(Plans(topology, {collective}, {network})) ==
              doctest::Approx(plan::least_network_volume(collective, topology)));
      }
    }
  }
}

TEST_CASE("halving is sound on any number of hosts, with at most two messages a round") {
  for (int hosts = 2; hosts <= 33; ++hosts) {
    const Topology topology = Topology::uniform(hosts, 1 + (hosts % 3 == 0 ? 1 : 0));
    const auto rounds = static_cast<int>(std::bit_width(hosts - 1U));
    const int most = std::has_single_bit(static_cast<unsigned>(hosts)) ? rounds : 2 * rounds;
    for (const Collective collective :
         {Collective::kAllReduce, Collective::kAllGather, Collective::kReduceScatter}) {
      INFO(label({collective}, topology, {Network::kHalving}));
      const Plans plans(topology, {collective}, {Network::kHalving});
      REQUIRE(plans.fault() == "");
      for (const plan::Plan& plan : plans.of) {
        CHECK(std::ranges::count(plan.steps, plan::Action::kSend, &plan::Step::action) <=
              most * (collective == Collective::kAllReduce ? 2 : 1));
      }
    }
  }
}

TEST_CASE("broadcast and reduce cross to each host once") {
  for (const Topology& topology : sample_topologies()) {
    for (const Collective collective : {Collective::kBroadcast, Collective::kReduce}) {
      const Shape shape{collective, topology.size() / 2};
      for (const Choice& choice : all_choices(shape, topology)) {
        if (choice.flat) continue;
        INFO(label(shape, topology, choice));
        const auto traffic = plan::count_traffic(Plans(topology, shape, choice).of, topology);
        for (int host = 0; host < topology.host_count(); ++host) {
          CHECK((collective == Collective::kReduce ? traffic[host].sent : traffic[host].received) ==
                doctest::Approx(host == topology.host_of(shape.root) ? 0 : 1));
        }
      }
    }
  }
}

TEST_CASE("the cost model covers the traffic that plans make, exactly on regular clusters") {
  for (const Topology& topology : sample_topologies()) {
    const bool regular = topology.fewest_per_host() == topology.most_per_host();
    for (const Collective collective : kHybridCollectives) {
      const Shape shape{collective};
      for (const Choice& choice : all_choices(shape, topology)) {
        INFO(label(shape, topology, choice));
        const double counted = busiest_link(Plans(topology, shape, choice));
        const double modelled = hybrid_load(shape, topology, choice).network_volume;
        CHECK(counted <= modelled + 1e-9);
        CHECK(counted >= plan::least_network_volume(collective, topology) - 1e-9);
        if (regular && !choice.flat) CHECK(counted == doctest::Approx(modelled));
      }
    }
  }
}

TEST_CASE("no bid is below the lower bound") {
  for (const Topology& topology : sample_topologies()) {
    for (const Shape& shape : all_shapes(topology)) {
      for (const char* algorithm : kAlgorithms) {
        for (const std::size_t bytes : {std::size_t{0}, 64 * kKiB, 1024 * kMiB}) {
          const Bid best = collect_bids({shape}, topology, bytes, {algorithm}).front();
          INFO(label(shape, topology, best.choice), ", ", bytes, " bytes");
          REQUIRE(best.seconds * (1 + 1e-9) >=
                  plan::lower_bound_seconds(shape.collective, topology, bytes));
        }
      }
    }
  }
}

TEST_CASE("a deterministic policy sums by rank, then by host, whatever ACCL_ALGO says") {
  for (const Topology& topology : sample_topologies()) {
    for (const Collective collective : kReductions) {
      const Shape shape{collective, is_rooted(collective) ? topology.size() - 1 : 0};
      std::set<Choice> choices;
      for (const char* algorithm : kAlgorithms) {
        for (const Bid& bid : collect_bids({shape}, topology, kMiB, {algorithm, true})) {
          choices.insert(bid.choice);
        }
      }
      for (const Choice& choice : choices) {
        INFO(label(shape, topology, choice));
        CHECK(Plans(topology, shape, choice).check() == std::set{by_rank_then_host(topology)});
      }
    }
  }
}

TEST_CASE("a host's ranks add large messages in turn, unless that would round more than once") {
  const Topology host = Topology::uniform(1, 8);
  for (const Collective collective : {Collective::kAllReduce, Collective::kReduceScatter}) {
    const auto in_turn = [&](DataType type, std::size_t bytes) {
      const Demand demand = Demand::of(collective, type, ReduceOp::kSum, 0, false);
      return adds_in_turn(collect_bids(demand, host, bytes, {}).front().choice, host);
    };
    CHECK(in_turn(DataType::kFloat32, kMiB));
    CHECK_FALSE(in_turn(DataType::kFloat32, kKiB));
    CHECK_FALSE(in_turn(DataType::kBFloat16, kMiB));
    CHECK(Plans(Topology::uniform(1, plan::kSignalChannels), {collective}, {Network::kRing})
              .fault() == "");
  }
}

TEST_CASE("an integer average adds all ranks in one step") {
  for (const Topology& topology : sample_topologies()) {
    const std::string one_step = by_rank_then_host(Topology::uniform(1, topology.size()));
    for (const Collective collective : kReductions) {
      const Demand demand = Demand::of(collective, DataType::kInt8, ReduceOp::kAverage, 0, false);
      for (const Bid& bid : collect_bids(demand, topology, kMiB, {"ring"})) {
        INFO(label(demand.shape, topology, bid.choice));
        CHECK(Plans(topology, demand.shape, bid.choice).check() == std::set{one_step});
      }
    }
  }
}

TEST_CASE("the selector's plans fit the smallest slot up to 4096 ranks") {
  const auto crowded = [](int crowd, int per_host) {
    std::vector<std::uint64_t> hosts(4096);
    for (int rank = crowd; rank < 4096; ++rank) hosts[rank] = 1 + ((rank - crowd) / per_host);
    return placed(hosts);
  };
  for (const Topology& topology :
       {Topology::uniform(512, 8), Topology::uniform(4095, 1), Topology::uniform(1, 4096),
        crowded(1, 8), crowded(7, 8), crowded(64, 1)}) {
    for (const collectives::Policy& policy :
         {collectives::Policy{"auto"}, {"auto", true}, {"halving"}, {"direct"}}) {
      collectives::Selector selector(topology, 0, policy);
      for (int number = 0; number < kCollectiveCount; ++number) {
        for (const std::size_t bytes : {std::size_t{8}, 4 * kMiB, 1024 * kMiB}) {
          const auto collective = static_cast<Collective>(number);
          INFO(name_of(collective), " on ", topology.host_count(), " hosts, ", policy.algorithm);
          CHECK(selector.select({{collective}}, bytes).first->cells <= 248 * 1024 / 16);
        }
      }
    }
  }
}

TEST_CASE("slices cover a block once, in whole elements, and fit their slots") {
  std::mt19937 random(7);
  for (int trial = 0; trial < 2000; ++trial) {
    plan::Plan plan;
    plan.chunks = static_cast<int>(1 + (random() % 12));
    plan.cells = plan.chunks + static_cast<int>(random() % 40);
    const plan::SlotBudget budget{.slot_bytes = plan.cells * (16 + (random() % 2000)),
                                  .depth = 4,
                                  .wanted_chunk_bytes = 1 + (random() % 4000)};
    const std::size_t bytes = random() % (std::size_t{1} << (random() % 15));
    const bool uneven = trial % 2 == 0;
    const plan::Slicing slicing = plan::cut(plan, bytes, uneven, budget);
    INFO("trial ", trial);

    std::size_t covered = 0;
    bool contiguous = true;
    for (std::uint32_t index = 0; index < slicing.slices; ++index) {
      const plan::Slice slice = slicing.slice(index);
      REQUIRE((slice.chunk_bytes % 16 == 0 && slice.chunk_bytes * plan.cells <= budget.slot_bytes));
      for (int chunk = 0; chunk < plan.chunks; ++chunk) {
        const std::size_t length = slice.length({{plan::Space::kInput, 0, chunk}, 1}, bytes);
        contiguous &= length == 0 || slice.offset + (chunk * slice.chunk_bytes) == covered;
        covered += length;
      }
    }
    CHECK(contiguous);
    CHECK(covered == bytes);
    CHECK(slicing.slices >= 1);
    CHECK((slicing.slices - 1) * slicing.slice_bytes < std::max<std::size_t>(bytes, 1));
    // Ranks with blocks of other sizes must still find each other's cells.
    if (uneven) CHECK(slicing.last_chunk_bytes == plan::cut(plan, 1, true, budget).chunk_bytes);
  }
}

}  // namespace
}  // namespace accl::testing
