#include "transport/rail.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace accl::transport {
namespace {

constexpr std::size_t kMostParallelRails = 4;

bool may_connect(const Rail& own, const Rail& theirs) {
  if (own.fabric != theirs.fabric || !own.fault.empty() || !theirs.fault.empty()) return false;
  return own.address.is_v4() == theirs.address.is_v4();
}

// Lower is better.
int distance(const Rail& own, const Rail& theirs) {
  return (own.preferred ? 0 : 2) + (theirs.preferred ? 0 : 2) +
         (own.shares_subnet_with(theirs) ? 0 : 1);
}

}  // namespace

Rail Rail::read(WireReader& reader) {
  return {.device = reader.get_text(),
          .port = reader.get<std::uint8_t>(),
          .fabric = static_cast<Fabric>(reader.get_below(3)),
          .preferred = reader.get<std::uint8_t>() != 0,
          .fault = reader.get_text(),
          .address = reader.get<Address>(),
          .cm_port = reader.get<std::uint16_t>(),
          .gid = reader.get<decltype(gid)>(),
          .lid = reader.get<std::uint16_t>(),
          .mtu = reader.get<std::uint8_t>()};
}

void Rail::write(WireWriter& writer) const {
  writer.put_text(device).put(port).put(static_cast<std::uint32_t>(fabric));
  writer.put(static_cast<std::uint8_t>(preferred)).put_text(fault).put(address).put(cm_port);
  writer.put(gid).put(lid).put(mtu);
}

std::string Rail::name() const { return concat(device, ":", int{port}); }

std::string Rail::describe() const {
  if (fabric == Fabric::kInfiniBand) return concat(name(), " (InfiniBand, LID ", lid, ")");
  return concat(name(), fabric == Fabric::kRoce ? " (RoCE, " : " (iWARP, ", address.text(), ")");
}

bool Rail::shares_subnet_with(const Rail& other) const {
  if (fabric != Fabric::kInfiniBand) return address.reaches_directly(other.address);
  return std::ranges::equal(std::span(gid).first(8), std::span(other.gid).first(8));
}

bool matches_hca(std::string_view filter, std::string_view device, int port) {
  const std::size_t marks = std::min(filter.find_first_not_of("^="), filter.size());
  // The names that apply to this port, as a filter of interfaces.
  std::string names(filter.substr(0, marks));
  for (const auto piece : std::views::split(filter.substr(marks), ',')) {
    std::string_view word(piece.begin(), piece.end());
    while (word.ends_with(' ')) word.remove_suffix(1);
    const std::size_t colon = word.find(':');
    if (colon != std::string_view::npos && word.substr(colon + 1) != std::to_string(port)) continue;
    names += concat(word.substr(0, colon), ",");
  }
  return filter.empty() || matches_interface(names, device);
}

std::vector<Pairing> plan_pairings(std::span<const Rail> own, std::span<const Rail> theirs) {
  std::vector<Pairing> pairings;
  for (std::size_t ours = 0; ours < own.size(); ++ours) {
    for (std::size_t other = 0; other < theirs.size(); ++other) {
      if (!may_connect(own[ours], theirs[other])) continue;
      pairings.push_back({static_cast<std::uint8_t>(ours), static_cast<std::uint8_t>(other)});
    }
  }
  // Like hosts are cabled alike, so where rails are separate networks equal names meet.
  std::ranges::sort(pairings, {}, [&](const Pairing& pairing) {
    const Rail& ours = own[pairing.own];
    const Rail& other = theirs[pairing.theirs];
    const bool both_preferred = ours.preferred && other.preferred;
    return std::tuple(!both_preferred, !ours.shares_subnet_with(other), ours.name() != other.name(),
                      distance(ours, other), pairing.own, pairing.theirs);
  });
  return pairings;
}

std::vector<Pairing> parallel_pairings(std::span<const Rail> own, std::span<const Rail> theirs,
                                       std::span<const Pairing> planned) {
  const Pairing first = planned.front();
  const auto distance_of = [&](Pairing one) { return distance(own[one.own], theirs[one.theirs]); };
  std::vector<Pairing> chosen{first};
  for (const Pairing pairing : planned) {
    const bool is_free = std::ranges::none_of(chosen, [&](Pairing taken) {
      return taken.own == pairing.own || taken.theirs == pairing.theirs;
    });
    if (is_free && chosen.size() < kMostParallelRails &&
        own[pairing.own].fabric == own[first.own].fabric &&
        distance_of(pairing) == distance_of(first)) {
      chosen.push_back(pairing);
    }
  }
  return chosen;
}

}  // namespace accl::transport
