#include "transport/socket/rail.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <tuple>

namespace accl::transport {
namespace {

constexpr std::size_t kMostParallelRails = 4;

bool are_known_to_differ(int one, int other) { return one >= 0 && other >= 0 && one != other; }

bool may_connect(const Rail& own, const Rail& theirs) {
  if (are_known_to_differ(own.cabling.plane, theirs.cabling.plane)) return false;
  if (own.fabric != theirs.fabric || !own.fault.empty() || !theirs.fault.empty()) return false;
  return own.address.is_v4() == theirs.address.is_v4();
}

// Lower is better.
int distance(const Rail& own, const Rail& theirs) {
  return (own.preferred ? 0 : 2) + (theirs.preferred ? 0 : 2) +
         (own.shares_subnet_with(theirs) ? 0 : 1) +
         (are_known_to_differ(own.cabling.rail, theirs.cabling.rail) ? 8 : 0);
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
          .cabling = reader.get<Cabling>(),
          .gid = reader.get<decltype(gid)>(),
          .lid = reader.get<std::uint16_t>(),
          .mtu = reader.get<std::uint8_t>()};
}

void Rail::write(WireWriter& writer) const {
  writer.put_text(device).put(port).put(static_cast<std::uint32_t>(fabric));
  writer.put(static_cast<std::uint8_t>(preferred)).put_text(fault).put(address).put(cm_port);
  writer.put(cabling).put(gid).put(lid).put(mtu);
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

std::optional<Cabling> matches_hca(std::string_view filter, std::string_view device, int port) {
  const bool excludes = filter.starts_with('^');
  if (excludes) filter.remove_prefix(1);
  const std::string mark = filter.starts_with('=') ? "=" : "";
  filter.remove_prefix(mark.size());
  for (const auto entry : std::views::split(filter, ',')) {
    std::vector<std::string> fields;
    for (const auto field : std::views::split(entry, ':'))
      fields.emplace_back(field.begin(), field.end());
    fields.resize(4);
    const auto number = [&](std::size_t place) {
      return static_cast<std::int16_t>(
          fields[place].empty() ? -1 : std::strtol(fields[place].c_str(), nullptr, 10));
    };
    if (!matches_interface(mark + fields[0], device) || (number(1) != -1 && number(1) != port))
      continue;
    return excludes ? std::nullopt : std::optional(Cabling{number(2), number(3)});
  }
  return excludes || filter.empty() ? std::optional(Cabling{}) : std::nullopt;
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
    return std::tuple(!both_preferred, are_known_to_differ(ours.cabling.rail, other.cabling.rail),
                      !ours.shares_subnet_with(other), ours.name() != other.name(),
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
