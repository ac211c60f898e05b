#include "runtime/health/verdict.h"

#include <algorithm>
#include <vector>

#include "base/types.h"
#include "runtime/group.h"
#include "runtime/health/note.h"

namespace accl::runtime {
namespace {

// How the calls with one number differ.
struct Differences {
  bool has_set_up = false;
  bool in_kind = false;
  bool in_count = false;
  bool in_type = false;
  bool in_op = false;
  bool in_root = false;
  bool in_compression = false;

  void add(const Signature& one, const Signature& first) {
    has_set_up |= one.root == Signature::kSetUp;
    in_kind |= one.collective != first.collective || one.rejected != first.rejected ||
               one.root == Signature::kSetRules;
    in_count |= one.count != first.count;
    in_type |= one.type != first.type;
    in_op |= one.op != first.op;
    in_root |= one.root != first.root;
    in_compression |= one.compression != first.compression;
  }
};

// What a rank did, naming only the fields in which the calls differ.
std::string describe_deed(const Status& status, Lane lane, const Differences& differ) {
  const Signature& own = in(status, lane).signature;
  if (own.rejected != 0) {
    return concat("made a bad call to ", name_of(own.collective), " (", status.rejection, ")");
  }
  if (own.root == Signature::kSetUp) return "made its first call on a GPU buffer";
  if (own.root == Signature::kSetRules) return "called set_rules";
  if (differ.has_set_up) return concat("called ", name_of(own.collective), " on host memory");
  if (differ.in_kind) return concat("called ", name_of(own.collective));
  std::string text;
  const auto add = [&](const auto&... parts) {
    text += concat(text.empty() ? "passed " : " and ", parts...);
  };
  if (differ.in_count) add(own.count, " elements");
  if (differ.in_type) add(name_of(own.type));
  if (differ.in_op) add("op ", name_of(own.op));
  if (differ.in_root) add("root ", own.root);
  if (differ.in_compression) add("compression ", name_of(own.compression));
  return text;
}

std::string for_several(std::string deed) {
  if (deed.starts_with("has ")) deed.replace(0, 3, "have");
  for (const auto& [one, several] :
       {std::pair<std::string_view, std::string_view>{", and is ", ", and are "},
        {", and has ", ", and have "}}) {
    if (const std::size_t at = deed.find(one); at != std::string::npos) {
      deed.replace(at, one.size(), several);
    }
  }
  return deed;
}

std::optional<Finding> mismatch_within(const Group& group, const Statuses& statuses, Lane lane) {
  std::map<std::uint64_t, std::vector<int>> by_number;
  for (const auto& [rank, status] : statuses) {
    if (in(status, lane).running != 0) by_number[in(status, lane).number].push_back(rank);
  }
  for (const auto& [number, ranks] : by_number) {
    std::vector<Signature> all;
    for (const int rank : ranks) all.push_back(in(statuses.at(rank), lane).signature);
    const auto agrees = [&](const Signature& s) { return s == all.front(); };
    if (std::ranges::all_of(all, agrees)) continue;
    Differences differ;
    for (const Signature& one : all) differ.add(one, all.front());
    Deeds deeds;
    for (const int rank : ranks)
      deeds[describe_deed(statuses.at(rank), lane, differ)].push_back(rank);
    return Finding{concat(group.place(describe_call(all.front(), lane, number)), ": ",
                          list_deeds(group, deeds)),
                   doers(deeds, ranks.size() / 2)};
  }
  return {};
}

// Two ranks wait for each other in different lanes, and neither has made the other's call.
std::optional<Finding> mismatch_across(const Group& group, const Statuses& statuses) {
  const auto stuck_in = [&](Lane lane, Lane other) {
    return std::ranges::find_if(statuses, [=](const auto& entry) {
      return in(entry.second, lane).running != 0 && in(entry.second, other).expected == 0;
    });
  };
  const auto host = stuck_in(Lane::kHost, Lane::kDevice);
  const auto device = stuck_in(Lane::kDevice, Lane::kHost);
  if (host == statuses.end() || device == statuses.end()) return {};
  const LaneStatus& on_host = in(host->second, Lane::kHost);
  const LaneStatus& on_device = in(device->second, Lane::kDevice);
  if (on_host.number <= in(device->second, Lane::kHost).number ||
      on_device.number <= in(host->second, Lane::kDevice).number) {
    return {};
  }
  const std::string deed =
      on_host.signature.rejected != 0
          ? describe_deed(host->second, Lane::kHost, {})
          : concat("called ", name_of(on_host.signature.collective), " on host memory");
  return Finding{
      concat(group.place(describe_call(on_device.signature, Lane::kDevice, on_device.number)), ": ",
             group.describe(host->first), " ", deed, ", ", group.describe(device->first),
             " called ", name_of(on_device.signature.collective), " on a GPU buffer"),
      {host->first, device->first}};
}

}  // namespace

std::string name_ranks(const Group& group, const std::vector<int>& ranks) {
  return ranks.size() == 1 ? group.describe(ranks.front()) : describe_ranks(ranks);
}

std::string list_deeds(const Group& group, const Deeds& deeds) {
  constexpr std::size_t kMostDeeds = 8;
  std::vector<std::pair<std::string, std::vector<int>>> sorted(deeds.begin(), deeds.end());
  std::ranges::sort(sorted, {},
                    [](const auto& d) { return std::pair(d.second.size(), d.second[0]); });
  std::string text;
  for (const auto& [deed, ranks] : std::span(sorted).first(std::min(sorted.size(), kMostDeeds))) {
    text += concat(text.empty() ? "" : ", ", name_ranks(group, ranks), " ",
                   ranks.size() == 1 ? deed : for_several(deed));
  }
  return sorted.size() > kMostDeeds ? text + ", and others differ too" : text;
}

std::vector<int> doers(const Deeds& deeds, std::size_t most) {
  std::vector<int> all;
  for (const auto& [deed, ranks] : deeds) {
    if (ranks.size() <= most) all.insert(all.end(), ranks.begin(), ranks.end());
  }
  return all;
}

void write_finding(WireWriter& writer, const Finding& finding) {
  writer.put_text(clipped(finding.text))
      .put_ranks(finding.ranks)
      .put(static_cast<std::uint32_t>(finding.kind));
  writer.put_text(clipped(finding.cause)).put(finding.hops).put(finding.origins);
}

Finding read_finding(WireReader& reader, int size) {
  constexpr std::size_t kKinds = static_cast<std::size_t>(Finding::Kind::kSilent) + 1;
  return {reader.get_text(),
          reader.get_ranks(size),
          static_cast<Finding::Kind>(reader.get_below(kKinds)),
          reader.get_text(),
          reader.get<std::uint32_t>(),
          reader.get<Origins>()};
}

Status Status::read(WireReader& reader, int size) {
  return {reader.get<std::array<LaneStatus, kLaneCount>>(),
          reader.get_text(),
          read_finding(reader, size),
          Clock::duration(reader.get<Clock::rep>()),
          reader.get_ranks(size),
          reader.get<std::uint8_t>() != 0};
}

void Status::write(WireWriter& writer) const {
  write_finding(writer.put(lanes).put_text(rejection), hindrance);
  writer.put(idle_time.count()).put_ranks(unreachable).put(static_cast<std::uint8_t>(is_closing));
}

Clock::duration idle_time_of(const Statuses& statuses) {
  Clock::duration least = kNoTimeout;
  for (const auto& [rank, status] : statuses) least = std::min(least, status.idle_time);
  return least;
}

std::optional<Finding> find_mismatch(const Group& group, const Statuses& statuses) {
  for (const Lane lane : {Lane::kHost, Lane::kDevice}) {
    if (auto found = mismatch_within(group, statuses, lane)) return found;
  }
  return mismatch_across(group, statuses);
}

}  // namespace accl::runtime
