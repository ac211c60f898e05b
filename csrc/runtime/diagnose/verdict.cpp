#include "runtime/diagnose/verdict.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <vector>

#include "base/types.h"
#include "runtime/core/call_sites.h"
#include "runtime/core/control_plane.h"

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
               one.root == Signature::kSetRules || one.root == Signature::kAgree ||
               one.root == Signature::kGrow;
    in_count |= one.count != first.count || one.as_all_to_all != first.as_all_to_all;
    in_type |= one.type != first.type;
    in_op |= one.op != first.op;
    in_root |= one.root != first.root;
    in_compression |= one.compression != first.compression;
  }
};

// What a rank did, naming only the fields in which the calls differ.
std::string describe_action(const Membership& members, const RankStatus& status, MemoryType memory,
                            const Differences& differ) {
  const Signature& own = in(status, memory).signature;
  if (own.rejected != 0) {
    return concat("made a bad call to ", name_of(own.collective), " (", status.rejection, ")");
  }
  if (own.root == Signature::kSetUp) return "made its first call on a GPU buffer";
  if (own.root == Signature::kSetRules) return "called set_rules";
  if (own.root == Signature::kGrow) return "called grow or count_newcomers";
  if (own.root == Signature::kAgree) return concat("called ", status.rejection);
  if (differ.has_set_up) return concat("called ", name_of(own.collective), " on host memory");
  if (differ.in_kind) return concat("called ", name_of(own.collective));
  std::string text;
  const auto add = [&](const auto&... parts) {
    text += concat(text.empty() ? "passed " : " and ", parts...);
  };
  if (differ.in_count && own.collective == Collective::kAllToAll) {
    add(own.count == 0 ? "blocks" : concat("counted rows of ", own.count, " elements"));
  } else if (differ.in_count) {
    add(own.as_all_to_all != 0 ? "blocks that may be uneven" : concat(own.count, " elements"));
  }
  if (differ.in_type) add(name_of(own.type));
  if (differ.in_op) add("op ", name_of(own.op));
  if (differ.in_root) add("root ", members.global_rank(own.root));
  if (differ.in_compression) add("compression ", name_of(own.compression));
  return text;
}

std::string for_several(std::string action) {
  if (action.starts_with("has ")) action.replace(0, 3, "have");
  for (const auto& [one, several] :
       {std::pair<std::string_view, std::string_view>{", and is ", ", and are "},
        {", and has ", ", and have "}}) {
    if (const std::size_t at = action.find(one); at != std::string::npos) {
      action.replace(at, one.size(), several);
    }
  }
  return action;
}

const RankStatus::Origin& origin_of(const RankStatus& status, MemoryType memory) {
  return status.origins[static_cast<std::size_t>(memory)];
}

// The ranks by their call sites, each cut to the fewest frames that tell them all apart.
Actions sites_of(const Statuses& statuses, const std::vector<int>& ranks, MemoryType memory) {
  std::set<std::string_view> whole;
  for (const int rank : ranks) whole.insert(origin_of(statuses.at(rank), memory).site);
  if (whole.contains("")) return {};
  for (int frames = 1;; ++frames) {
    Actions sites;
    for (const int rank : ranks) {
      const std::string& site = origin_of(statuses.at(rank), memory).site;
      sites[concat("at ", innermost_frames(site, frames))].push_back(rank);
    }
    if (sites.size() == whole.size()) return sites;
  }
}

// With no majority, the likeliest mistake is that of a rank which has never made such a call.
int find_novice(const Statuses& statuses, const std::vector<int>& ranks, MemoryType memory) {
  const auto is_novice = [&](int rank) { return !origin_of(statuses.at(rank), memory).is_routine; };
  return std::ranges::count_if(ranks, is_novice) == 1 ? *std::ranges::find_if(ranks, is_novice)
                                                      : -1;
}

std::string join_actions(const Actions& actions, int suspect, const char* separator,
                         const std::function<std::string(const std::vector<int>&)>& name) {
  constexpr std::size_t kMostActions = 8;
  std::vector<std::pair<std::string, std::vector<int>>> sorted(actions.begin(), actions.end());
  std::ranges::sort(sorted, {}, [&](const auto& one) {
    return std::tuple(one.second.size(), std::ranges::count(one.second, suspect) == 0,
                      one.second[0]);
  });
  std::string text;
  for (const auto& [action, ranks] :
       std::span(sorted).first(std::min(sorted.size(), kMostActions))) {
    text += concat(text.empty() ? "" : separator, name(ranks), " ",
                   ranks.size() == 1 ? action : for_several(action));
  }
  return sorted.size() > kMostActions ? text + ", and others differ too" : text;
}

std::optional<Finding> mismatch_within(const Membership& members, const Statuses& statuses,
                                       MemoryType memory) {
  std::map<std::uint64_t, std::vector<int>> by_number;
  for (const auto& [rank, status] : statuses) {
    if (in(status, memory).running != 0) by_number[in(status, memory).number].push_back(rank);
  }
  for (const auto& [number, ranks] : by_number) {
    std::vector<Signature> all;
    for (const int rank : ranks) all.push_back(in(statuses.at(rank), memory).signature);
    const auto agrees = [&](const Signature& s) { return s == all.front(); };
    if (std::ranges::all_of(all, agrees)) continue;
    Differences differ;
    for (const Signature& one : all) differ.add(one, all.front());
    Actions actions;
    for (const int rank : ranks)
      actions[describe_action(members, statuses.at(rank), memory, differ)].push_back(rank);
    const int suspect = find_novice(statuses, ranks, memory);
    std::string text = list_actions(members, actions, suspect);
    const Actions sites = sites_of(statuses, ranks, memory);
    if (sites.size() == 1) {
      text += ", " + sites.begin()->first;
    } else if (!sites.empty()) {
      const auto name = [&](const std::vector<int>& some) { return members.name(some); };
      text = concat("the ranks are at different lines (", join_actions(sites, suspect, "; ", name),
                    "), so one may have skipped a call: ", text);
    }
    return Finding{concat(members.place(describe_call(all.front(), memory, number)), ": ", text),
                   doers(actions, ranks.size() / 2)};
  }
  return {};
}

// One rank waits in a host call and another in a CUDA call, and neither has made the other's call.
std::optional<Finding> mismatch_across(const Membership& members, const Statuses& statuses) {
  const auto stuck_in = [&](MemoryType memory, MemoryType other) {
    return std::ranges::find_if(statuses, [=](const auto& entry) {
      return in(entry.second, memory).running != 0 && in(entry.second, other).expected == 0;
    });
  };
  const auto host = stuck_in(MemoryType::kHost, MemoryType::kDevice);
  const auto device = stuck_in(MemoryType::kDevice, MemoryType::kHost);
  if (host == statuses.end() || device == statuses.end()) return {};
  const CallStatus& on_host = in(host->second, MemoryType::kHost);
  const CallStatus& on_device = in(device->second, MemoryType::kDevice);
  if (on_host.number <= in(device->second, MemoryType::kHost).number ||
      on_device.number <= in(host->second, MemoryType::kDevice).number) {
    return {};
  }
  const std::string action =
      on_host.signature.rejected != 0
          ? describe_action(members, host->second, MemoryType::kHost, {})
          : concat("called ", name_of(on_host.signature.collective), " on host memory");
  return Finding{
      concat(
          members.place(describe_call(on_device.signature, MemoryType::kDevice, on_device.number)),
          ": ", members.describe(host->first), " ", action, ", ", members.describe(device->first),
          " called ", name_of(on_device.signature.collective), " on a GPU buffer"),
      {host->first, device->first}};
}

}  // namespace

std::string name_ranks(const Membership& members, const std::vector<int>& ranks) {
  return ranks.size() == 1 ? members.describe(ranks.front()) : members.name(ranks);
}

std::string list_actions(const Membership& members, const Actions& actions, int suspect) {
  return join_actions(actions, suspect, ", ",
                      [&](const std::vector<int>& ranks) { return name_ranks(members, ranks); });
}

std::vector<int> doers(const Actions& actions, std::size_t most) {
  std::vector<int> all;
  for (const auto& [action, ranks] : actions) {
    if (ranks.size() <= most) all.insert(all.end(), ranks.begin(), ranks.end());
  }
  return all;
}

void write_finding(WireWriter& writer, const Finding& finding) {
  writer.put_text(clipped(finding.text))
      .put_ranks(finding.ranks)
      .put(static_cast<std::uint32_t>(finding.kind));
  writer.put_text(clipped(finding.cause)).put(finding.hops).put(finding.origins);
  writer.put(static_cast<std::uint32_t>(finding.waits.size()));
  for (const std::string& wait : finding.waits) writer.put_text(wait);
}

Finding read_finding(WireReader& reader, int size) {
  constexpr std::size_t kKinds = static_cast<std::size_t>(Finding::Kind::kSilent) + 1;
  Finding finding{reader.get_text(),
                  reader.get_ranks(size),
                  static_cast<Finding::Kind>(reader.get_below(kKinds)),
                  reader.get_text(),
                  reader.get<std::uint32_t>(),
                  reader.get<Origins>()};
  finding.waits.resize(reader.get_below(kMostHops + 1));
  for (std::string& wait : finding.waits) wait = reader.get_text();
  return finding;
}

RankStatus RankStatus::read(WireReader& reader, int size) {
  RankStatus status{reader.get<std::array<CallStatus, kMemoryTypes>>(),
                    reader.get_text(),
                    read_finding(reader, size),
                    Clock::duration(reader.get<Clock::rep>()),
                    reader.get_ranks(size),
                    reader.get<std::uint8_t>() != 0,
                    {Origin{reader.get_text(), reader.get<std::uint8_t>() != 0},
                     Origin{reader.get_text(), reader.get<std::uint8_t>() != 0}},
                    reader.get_text(),
                    reader.get_text(),
                    reader.get<std::int32_t>(),
                    reader.get_text()};
  for (const CallStatus& call : status.by_memory) {
    if (static_cast<int>(call.signature.collective) >= kCollectiveCount) {
      fail(ErrorCode::kMismatch, "a peer named an unknown collective");
    }
  }
  return status;
}

void RankStatus::write(WireWriter& writer) const {
  write_finding(writer.put(by_memory).put_text(rejection), hindrance);
  writer.put(idle_time.count()).put_ranks(unreachable).put(static_cast<std::uint8_t>(is_closing));
  for (const Origin& origin : origins) {
    writer.put_text(origin.site).put(static_cast<std::uint8_t>(origin.is_routine));
  }
  writer.put_text(main_thread).put_text(transfer).put(transfer_peer).put_text(elsewhere);
}

Clock::duration idle_time_of(const Statuses& statuses) {
  Clock::duration least = kNoTimeout;
  for (const auto& [rank, status] : statuses) least = std::min(least, status.idle_time);
  return least;
}

std::optional<Finding> find_mismatch(const Membership& members, const Statuses& statuses) {
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice}) {
    if (auto found = mismatch_within(members, statuses, memory)) return found;
  }
  return mismatch_across(members, statuses);
}

}  // namespace accl::runtime
