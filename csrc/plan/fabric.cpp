#include "plan/fabric.h"

#include <algorithm>
#include <utility>

#include "accl/info.h"
#include "base/settings.h"

namespace accl::plan {
namespace {

Wire between(const Wiring& wires, int a, int b) {
  const Wire& there = wires[a][b];
  const Wire& back = wires[b][a];
  if (a == b || !there.reaches || !back.reaches) return {};
  return {true, std::min({there.lanes, back.lanes, std::uint8_t{kMostLanes}}),
          there.switched && back.switched, there.far || back.far};
}

Island describe(const Wiring& wires, std::vector<int> places, bool over_pcie) {
  std::ranges::sort(places);
  Island island{.places = std::move(places)};
  bool switched = true;
  for (const int a : island.places) {
    std::vector<int>& row = island.lanes.emplace_back();
    for (const int b : island.places) {
      const Wire wire = between(wires, a, b);
      row.push_back(over_pcie && a != b ? 1 : wire.lanes);
      if (over_pcie && wire.far) island.far_pairs.emplace_back(island.member_at(a), row.size() - 1);
      switched &= a == b || (wire.switched && wire.lanes != 0);
    }
  }
  if (!over_pcie) island.kind = switched ? Island::Kind::kSwitch : Island::Kind::kMesh;
  return island;
}

}  // namespace

// A Machine has no PCIe tree, so the levels that ask for a PCIe switch get only NVLink.
PeerLevel allowed_peer_level() {
  const std::string level = setting("NCCL_P2P_LEVEL");
  if (flag_setting("NCCL_P2P_DISABLE") || level == "loc" || level == "0") return PeerLevel::kNone;
  if (level == "phb" || level == "3") return PeerLevel::kNumaNode;
  const bool is_any = level.empty() || level == "sys" || level == "4" || level == "5";
  return is_any ? PeerLevel::kAny : PeerLevel::kNvLink;
}

Wire within(PeerLevel level, const Wire& wire) {
  const PeerLevel over_pcie = wire.far ? PeerLevel::kAny : PeerLevel::kNumaNode;
  return level >= (wire.lanes != 0 ? PeerLevel::kNvLink : over_pcie) ? wire : Wire();
}

bool Island::complete() const {
  return std::ranges::all_of(lanes,
                             [](const auto& row) { return std::ranges::count(row, 0) == 1; });
}

int Island::member_at(int place) const {
  return static_cast<int>(std::ranges::find(places, place) - places.begin());
}

Fabric::Fabric(const Wiring& wires) : island_of_(wires.size(), -1) {
  const auto count = static_cast<int>(wires.size());
  bool over_pcie = true;
  for (int a = 0; a < count; ++a) {
    for (int b = 0; b < a; ++b) {
      const Wire wire = between(wires, a, b);
      over_pcie &= wire.reaches && wire.lanes == 0;
    }
  }
  for (int first = 0; first < count; ++first) {
    if (island_of_[first] >= 0) continue;
    std::vector<int> places{first};
    island_of_[first] = static_cast<int>(islands_.size());
    for (std::size_t next = 0; next < places.size(); ++next) {
      for (int other = 0; other < count; ++other) {
        if (island_of_[other] < 0 && (over_pcie || between(wires, places[next], other).lanes > 0)) {
          island_of_[other] = island_of_[first];
          places.push_back(other);
        }
      }
    }
    islands_.push_back(describe(wires, std::move(places), over_pcie));
  }
}

bool Fabric::linked(int place, int other) const {
  const Island& island = island_of(place);
  return island_of_[place] == island_of_[other] &&
         island.lanes[island.member_at(place)][island.member_at(other)] != 0;
}

}  // namespace accl::plan
