#include <doctest/doctest.h>

#include "base/numbers.h"
#include "base/types.h"
#include "cuda/kernels/lowering.h"
#include "plan/machine.h"
#include "plan/packets.h"
#include "plan_cases.h"

namespace accl::testing {
namespace {

using collectives::Choice;
using collectives::Inner;
using plan::Shape;
using plan::Topology;
using plan::Wiring;

// Each pair has up to `most_lanes`, with the chance of a link in percent.
Wiring random_wiring(std::mt19937& random, std::size_t gpus, unsigned percent,
                     unsigned most_lanes) {
  Wiring wires(gpus, std::vector<plan::Wire>(gpus));
  for (std::size_t a = 0; a < gpus; ++a) {
    for (std::size_t b = 0; b < a; ++b) {
      const unsigned lanes = random() % 100 < percent ? 1 + (random() % most_lanes) : 0;
      wires[a][b] = wires[b][a] = {true, static_cast<std::uint8_t>(lanes)};
    }
  }
  return wires;
}

Topology wired(Topology topology, const std::function<Wiring(std::size_t gpus)>& wiring) {
  topology.wire([&](int host) { return wiring(topology.ranks_on(host).size()); });
  return topology;
}

Topology alike(int hosts, int per_host, plan::Wire wire) {
  return wired(Topology::uniform(hosts, per_host),
               [&](std::size_t gpus) { return Wiring(gpus, std::vector(gpus, wire)); });
}

Topology bridged_pairs(int gpus) {
  Wiring wires(gpus, std::vector<plan::Wire>(gpus, {true}));
  for (int gpu = 0; gpu < gpus; ++gpu) wires[gpu][gpu ^ 1].lanes = 4;
  return wired(Topology::uniform(1, gpus), [&](std::size_t) { return wires; });
}

constexpr plan::Wire kSwitch{true, 12, true};

std::vector<Topology> wired_topologies() {
  std::vector<Topology> topologies{alike(1, 2, kSwitch), alike(1, 5, kSwitch), alike(1, 3, {true}),
                                   alike(2, 2, kSwitch), alike(3, 3, kSwitch), bridged_pairs(6),
                                   alike(1, 2, {true}),  alike(1, 5, {true}),  alike(2, 3, {true})};
  topologies.push_back(wired(placed({0, 1, 0, 0, 1}), [](std::size_t gpus) {
    return Wiring(gpus, std::vector<plan::Wire>(gpus, {true}));
  }));
  topologies.back().set_spans_numa_nodes(true);
  std::mt19937 random(4);
  for (const Topology& topology :
       {Topology::uniform(1, 3), Topology::uniform(1, 4), Topology::uniform(1, 7),
        Topology::uniform(2, 4), placed({0, 1, 0, 0, 1, 2, 0, 1, 0})}) {
    for (const unsigned percent : {30, 65}) {
      topologies.push_back(wired(
          topology, [&](std::size_t gpus) { return random_wiring(random, gpus, percent, 3); }));
    }
  }
  return topologies;
}

std::vector<collectives::Bid> bids(const Shape& shape, const Topology& topology, std::size_t bytes,
                                   const collectives::Policy& policy = {}) {
  return collectives::collect_bids({shape}, topology, bytes, policy);
}

std::string chosen(const Topology& topology, std::size_t bytes,
                   const collectives::Policy& policy = {}) {
  const Shape shape{.on_device = true};
  return describe(bids(shape, topology, bytes, policy).front().choice, shape, topology);
}

TEST_CASE("every plan with kernel steps passes the checker, on GPUs and on host memory") {
  std::set<Inner> seen;
  for (const Topology& topology : wired_topologies()) {
    for (const Shape& shape : all_shapes(topology)) {
      for (const auto& bid : bids(shape, topology, kMiB, {shape.on_device ? "auto" : "ntrees"})) {
        if (bid.choice.inner == Inner::kHost) continue;
        seen.insert(bid.choice.inner);
        INFO(label(shape, topology, bid.choice));
        REQUIRE(Plans(topology, shape, bid.choice).fault() == "");
      }
    }
  }
  CHECK(seen == std::set{Inner::kDirect, Inner::kRing, Inner::kTrees});
}

TEST_CASE("compression composes with kernels inside islands") {
  for (const Topology& topology : wired_topologies()) {
    if (topology.host_count() == 1) continue;
    for (const Collective collective : {Collective::kAllReduce, Collective::kReduceScatter}) {
      const Shape shape{
          .collective = collective, .on_device = true, .compression = Compression::kBFloat16};
      for (const auto& bid : bids(shape, topology, kMiB)) {
        INFO(label(shape, topology, bid.choice));
        for (const std::string& order : Plans(topology, shape, bid.choice).check()) {
          REQUIRE(order.find('[') != std::string::npos);
        }
      }
    }
  }
}

TEST_CASE("a rank sends its island's sum without waiting for its neighbours' threads") {
  const Shape shape{.collective = Collective::kReduceScatter, .on_device = true};
  const auto waits = [&](Inner inner) {
    const Plans plans(alike(2, 4, kSwitch), shape, {.inner = inner});
    return std::ranges::count_if(plans.of[0].steps, [](const plan::Step& step) {
      return step.action == plan::Action::kWait && step.engine == plan::Engine::kCpu;
    });
  };
  CHECK(waits(Inner::kDirect) == 0);
  CHECK(waits(Inner::kHost) == 3);
}

TEST_CASE("plans on registered buffers pass the checker") {
  for (const int ranks : {2, 3, 8}) {
    for (const Collective collective :
         {Collective::kAllReduce, Collective::kAllGather, Collective::kReduceScatter}) {
      const Plans plans(alike(1, ranks, kSwitch), {collective, 0, true},
                        {.inner = Inner::kRegistered});
      CHECK(plans.fault() == "");
    }
  }
}

TEST_CASE("the checker refuses a kernel that uses a link which is not there") {
  Plans plans(alike(1, 4, kSwitch), {.on_device = true}, {.inner = Inner::kDirect});
  plans.topology = bridged_pairs(4);
  CHECK(plans.fault().find("has no link") != std::string::npos);
}

TEST_CASE("N-trees plans load a random mesh to within 2% of its limit") {
  std::mt19937 random(9);
  for (int meshes = 0; meshes < 20;) {
    const Topology topology = wired(Topology::uniform(1, static_cast<int>(3 + (random() % 6))),
                                    [&](std::size_t n) { return random_wiring(random, n, 60, 4); });
    if (!topology.is_one_island() || topology.island_of(0).kind != plan::Island::Kind::kMesh)
      continue;
    ++meshes;
    const plan::Island& island = topology.island_of(0);
    // A block of an allgather is one rank's part of the message.
    const double per_block = collectives::all_gather_limit(island.lanes) / island.size();
    for (const auto& [collective, limit] :
         {std::pair{Collective::kAllReduce, collectives::all_reduce_limit(island.lanes)},
          {Collective::kBroadcast, collectives::broadcast_limit(island.lanes, 0)},
          {Collective::kAllGather, per_block},
          {Collective::kReduceScatter, per_block}}) {
      const Plans plans(topology, {collective, 0, true}, {.inner = Inner::kTrees});
      const double rate =
          1 / busiest_link(count_peer_traffic(plans.of, topology, 0), island).per_lane();
      CHECK(rate >= 0.98 * limit);
      CHECK(rate <= limit + 1e-9);
    }
  }
}

TEST_CASE("the cost model knows the busiest link of every plan inside an island") {
  for (const Topology& topology : wired_topologies()) {
    if (!topology.is_one_island()) continue;
    for (const Shape& shape : all_shapes(topology)) {
      for (const auto& bid : bids(shape, topology, kMiB)) {
        if (bid.choice.inner == Inner::kHost || shape.collective > Collective::kReduce) continue;
        INFO(label(shape, topology, bid.choice));
        const Plans plans(topology, shape, bid.choice);
        const plan::LinkLoad counted =
            busiest_link(count_peer_traffic(plans.of, topology, 0), topology.island_of(0));
        CHECK(bid.load.lane_volume == doctest::Approx(counted.per_lane()));
      }
    }
  }
}

// Time-sliced ranks meet after each round, so one with fewer would leave the others waiting.
TEST_CASE("a kernel's plan is lowered to as many rounds on every rank") {
  for (const Topology& topology : wired_topologies()) {
    if (!topology.is_one_island()) continue;
    for (const Shape& shape : all_shapes(topology)) {
      for (const auto& bid : bids(shape, topology, kMiB)) {
        if (bid.choice.inner == Inner::kHost) continue;
        std::set<std::size_t> rounds;
        for (const plan::Plan& plan : Plans(topology, shape, bid.choice).of) {
          rounds.insert(cuda::lower(plan, plan::Engine::kKernel, topology).rounds.size());
        }
        INFO(label(shape, topology, bid.choice));
        CHECK(rounds.size() == 1);
      }
    }
  }
}

TEST_CASE("the selector fits the algorithm to the links") {
  CHECK(chosen(alike(1, 8, kSwitch), kKiB) == "direct, one shot");
  CHECK(chosen(alike(1, 8, kSwitch), 64 * kMiB) == "direct");
  CHECK(chosen(alike(1, 8, kSwitch), 64 * kMiB, {"cpu_reduce"}) == "cpu_reduce");
  CHECK(chosen(alike(1, 8, {true}), kKiB) == "direct, one shot");
  CHECK(chosen(alike(1, 8, {true}), 64 * kMiB) == "cpu_reduce");
  CHECK(chosen(alike(1, 8, {}), 64 * kMiB) == "cpu_reduce");
  CHECK(chosen(bridged_pairs(8), 64 * kMiB) == "cpu_reduce, with peer access inside islands");
  CHECK(chosen(alike(2, 4, kSwitch), 64 * kMiB).ends_with("with peer access inside islands"));
  const Wiring line{{{}, {true, 2}, {true}}, {{true, 2}, {}, {true, 2}}, {{true}, {true, 2}, {}}};
  CHECK(chosen(wired(Topology::uniform(1, 3), [&](std::size_t) { return Wiring(line); }),
               64 * kMiB) == "ntrees");
}

TEST_CASE("only small calls use peer access over PCIe between sockets") {
  const auto is_direct = [](bool far, Collective collective, std::size_t bytes) {
    const Topology topology = alike(1, 8, {.reaches = true, .far = far});
    return bids({collective, 0, true}, topology, bytes).front().choice.inner == Inner::kDirect;
  };
  for (const Collective collective :
       {Collective::kAllReduce, Collective::kReduceScatter, Collective::kAllGather}) {
    CHECK(is_direct(true, collective, 256));
    CHECK_FALSE(is_direct(true, collective, 32 * kMiB));
  }
  for (const std::size_t bytes : {std::size_t{0}, 32 * kMiB}) {
    CHECK(is_direct(false, Collective::kAllToAll, bytes));
    CHECK_FALSE(is_direct(true, Collective::kAllToAll, bytes));
  }
  const plan::Machine machine("v1;gpu=,0,0,;gpu=,0,0,;gpu=,1,0,;gpu=,-1,0,;link=1-2:2");
  CHECK(machine.wire(0, 2).far);
  for (const auto& [a, b] : {std::pair(0, 1), {1, 2}, {2, 3}}) CHECK_FALSE(machine.wire(a, b).far);
}

Topology with_packets(Topology topology) {
  topology.set_packet_room(plan::packet_room(topology, true));
  return topology;
}

TEST_CASE("plans in packets pass the checker, with or without links, and lower to matching hops") {
  for (const Topology& topology : {alike(1, 2, kSwitch), alike(1, 5, {}), bridged_pairs(4)}) {
    for (const Shape& shape : all_shapes(topology)) {
      if (!shape.on_device || shape.premultiply) continue;
      const Plans plans(topology, shape, {.inner = Inner::kPackets});
      INFO(label(shape, topology, {.inner = Inner::kPackets}));
      REQUIRE(plans.fault() == "");
      for (int from = 0; from < topology.size(); ++from) {
        for (int to = 0; to < topology.size(); ++to) {
          if (from == to) continue;
          CHECK((cuda::lower_to_hop(plans.of[from], from).to >> to & 1) ==
                (cuda::lower_to_hop(plans.of[to], to).from >> from & 1));
        }
      }
    }
  }
}

TEST_CASE("packets serve small calls, and through host memory, fewer bytes among more ranks") {
  const auto is_in_packets = [](int ranks, plan::Wire wire, std::size_t bytes) {
    return chosen(with_packets(alike(1, ranks, wire)), bytes) == "direct, in packets";
  };
  CHECK(is_in_packets(8, kSwitch, 64 * kKiB));
  CHECK_FALSE(is_in_packets(3, kSwitch, 128 * kKiB));
  CHECK(is_in_packets(4, {}, 8 * kKiB));
  CHECK(is_in_packets(8, {}, kKiB));
  CHECK_FALSE(is_in_packets(8, {}, 8 * kKiB));
  CHECK(with_packets(alike(2, 2, kSwitch)).packet_room() == 0);
}

TEST_CASE("over PCIe no kernel reads another GPU") {
  for (const Topology& topology : {alike(1, 2, {true}), alike(1, 5, {true}), alike(2, 3, {true})}) {
    for (const Shape& shape : all_shapes(topology)) {
      for (const auto& bid : bids(shape, topology, kMiB)) {
        INFO(label(shape, topology, bid.choice));
        const Plans plans(topology, shape, bid.choice);
        for (int rank = 0; rank < topology.size(); ++rank) {
          CHECK(std::ranges::none_of(plans.of[rank].sources, [&](const plan::Ref& source) {
            return source.space == plan::Space::kGpuSlot && source.index != rank;
          }));
        }
      }
    }
  }
}

TEST_CASE("a ring crosses between two sockets twice, and is chosen where it is timed quickest") {
  Wiring wires(8, std::vector<plan::Wire>(8, {true}));
  for (int a = 0; a < 8; ++a) {
    for (int b = 0; b < 8; ++b) wires[a][b].far = a / 4 != b / 4;
  }
  const Topology topology = wired(Topology::uniform(1, 8), [&](std::size_t) { return wires; });
  const auto crossing = [&](Inner inner) {
    const Plans plans(topology, {.on_device = true}, {.inner = inner});
    return busiest_link(count_peer_traffic(plans.of, topology, 0), topology.island_of(0)).volume;
  };
  CHECK(crossing(Inner::kRing) == doctest::Approx(2 * 7 / 8.0));
  CHECK(crossing(Inner::kDirect) == doctest::Approx(4));
  CHECK(chosen(topology, 64 * kMiB) == "cpu_reduce");
  CHECK(chosen(topology, 64 * kMiB, {.slowdowns = {{Inner::kRing, 0.1}}}) ==
        "ring, with peer access");
  CHECK(chosen(topology, 64 * kMiB, {"ring"}) == "ring, with peer access");
}

TEST_CASE("across NUMA nodes CPU-Reduce writes each sum to the slot of the rank that makes it") {
  Topology topology = Topology::uniform(1, 4);
  topology.set_spans_numa_nodes(true);
  const Plans plans(topology, {.on_device = true}, {});
  CHECK(plans.fault() == "");
  for (int rank = 0; rank < topology.size(); ++rank) {
    for (const plan::Step& step : plans.of[rank].steps) {
      if (step.action == plan::Action::kReduce) CHECK(step.target.index == rank);
    }
  }
}

TEST_CASE("deterministic plans sum by rank, whatever the links") {
  for (const Topology& topology : wired_topologies()) {
    for (const Collective collective :
         {Collective::kAllReduce, Collective::kReduceScatter, Collective::kReduce}) {
      const Shape shape{collective, 0, true};
      for (const auto& bid : bids(shape, topology, kMiB, {"auto", true})) {
        CHECK(Plans(topology, shape, bid.choice).check() == std::set{by_rank_then_host(topology)});
      }
    }
  }
}

TEST_CASE("peer access that fails one way makes no link") {
  Wiring wires(2, std::vector(2, kSwitch));
  CHECK(plan::Fabric(wires).linked(0, 1));
  wires[1][0].reaches = false;
  CHECK_FALSE(plan::Fabric(wires).linked(0, 1));
}

TEST_CASE("a machine's description is read, or refused with the cause") {
  const plan::Machine machine("v1;gpu=0000:07:00.0,1,0,eth0+mlx5_0;gpu=,-1,0,;link=0-1:2");
  CHECK(machine.find("0000:07:00.0") == 0);
  CHECK_FALSE(machine.find("").has_value());
  CHECK(machine.gpus()[0].nics == std::vector<std::string>{"eth0", "mlx5_0"});
  CHECK(machine.wire(1, 0) == plan::Wire{true, 2});
  for (const char* text : {"v2", "v1;", "v1;gpu=", "v1;gpu=,x,0,", "v1;link=0-1:2", "v1;link=1"}) {
    CHECK_THROWS_AS(plan::Machine{text}, Error);
  }
}

}  // namespace
}  // namespace accl::testing
