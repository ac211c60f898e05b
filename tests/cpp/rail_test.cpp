// The choice among RDMA ports, on layouts that the soft devices cannot show.

#include "transport/socket/rail.h"

#include <doctest/doctest.h>

namespace accl::transport {
namespace {

using Pairings = std::vector<Pairing>;

Rail roce(const char* device, const char* address) {
  Rail rail{.device = device, .fabric = Fabric::kRoce, .address = resolve(address).front()};
  rail.address.prefix = 120;
  return rail;
}

std::vector<Rail> infiniband(int count, int preferred = -1) {
  std::vector<Rail> rails;
  for (int index = 0; index < count; ++index) {
    rails.push_back({.device = concat("mlx5_", index), .preferred = index == preferred});
  }
  return rails;
}

Pairings in_use(const std::vector<Rail>& own, const std::vector<Rail>& theirs) {
  return parallel_pairings(own, theirs, plan_pairings(own, theirs));
}

TEST_CASE("NCCL_IB_HCA takes prefixes, exact names, ports and exclusions") {
  CHECK(matches_hca("", "mlx5_0", 1));
  CHECK(matches_hca("mlx5_1", "mlx5_10", 1));
  CHECK(!matches_hca("=mlx5_1", "mlx5_10", 1));
  CHECK(matches_hca("=mlx5_0:1, mlx5_1:2 ", "mlx5_1", 2));
  CHECK(!matches_hca("=mlx5_0:1,mlx5_1:2", "mlx5_1", 1));
  CHECK(!matches_hca("^=mlx5_1,erdma_0", "erdma_0", 1));
  CHECK(matches_hca("^mlx5_1:2", "mlx5_1", 1));
  CHECK(!matches_hca(",", "mlx5_1", 1));
}

TEST_CASE("NCCL_IB_HCA gives ports their rails and planes, which decide who pairs") {
  CHECK(matches_hca("mlx5_0:1:0:0", "mlx5_0", 1) == Cabling{0, 0});
  CHECK(matches_hca("=mlx5_0:1:0:0,mlx5_1::3", "mlx5_1", 2) == Cabling{3, -1});
  CHECK(matches_hca("mlx5_0:1::1", "mlx5_0", 1) == Cabling{-1, 1});
  CHECK(!matches_hca("mlx5_0:1:0:0", "mlx5_0", 2));

  std::vector<Rail> own = infiniband(2);
  std::vector<Rail> theirs = infiniband(2);
  own[0].cabling.rail = theirs[1].cabling.rail = 0;
  own[1].cabling.rail = theirs[0].cabling.rail = 1;
  CHECK(in_use(own, theirs) == Pairings{{0, 1}, {1, 0}});
  own[0].cabling.plane = own[1].cabling.plane = theirs[0].cabling.plane = 0;
  theirs[1].cabling.plane = 1;
  CHECK(plan_pairings(own, theirs) == Pairings{{1, 0}, {0, 0}});
}

TEST_CASE("rails pair by subnet, whatever their names") {
  const std::vector own{roce("a", "198.18.0.1"), roce("b", "198.19.0.1")};
  const std::vector theirs{roce("a", "198.19.0.2"), roce("b", "198.18.0.2")};
  CHECK(in_use(own, theirs) == Pairings{{0, 1}, {1, 0}});
  CHECK(in_use(own, {theirs[0], roce("c", "198.18.9.2")}) == Pairings{{1, 0}});
}

TEST_CASE("with no preference, up to four rails pair by name") {
  CHECK(in_use(infiniband(8), infiniband(8)) == Pairings{{0, 0}, {1, 1}, {2, 2}, {3, 3}});
}

TEST_CASE("preferred rails are used alone, and if they cannot meet, one of them with its like") {
  CHECK(in_use(infiniband(8, 2), infiniband(8, 5)) == Pairings{{2, 5}});
  Pairings planned = plan_pairings(infiniband(8, 2), infiniband(8, 5));
  planned.resize(3);
  CHECK(planned == Pairings{{2, 5}, {2, 2}, {5, 5}});
}

TEST_CASE("rails of different kinds or families, or with a fault, do not pair") {
  Rail down = roce("a", "198.18.0.2");
  down.fault = "is down";
  const std::vector own{roce("a", "198.18.0.1")};
  CHECK(plan_pairings(own, std::vector{infiniband(1)[0], roce("a", "fd00::2"), down}).empty());
}

}  // namespace
}  // namespace accl::transport
