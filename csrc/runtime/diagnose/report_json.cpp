// A report, and a trace's events, as JSON.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string>

#include "base/error.h"
#include "base/types.h"
#include "runtime/core/call_sites.h"
#include "runtime/diagnose/report.h"
#include "runtime/diagnose/trace_file.h"

namespace accl::runtime {
namespace {

using nlohmann::ordered_json;

constexpr int kRecordVersion = 2;
constexpr int kTraceVersion = 1;

// Names of groups and hosts are any bytes. Those that are not UTF-8 become U+FFFD.
std::string as_json_text(const ordered_json& json, int indent = -1) {
  return json.dump(indent, ' ', false, ordered_json::error_handler_t::replace);
}

const char* memory_name(bool on_device) { return on_device ? "cuda" : "host"; }

ordered_json unix_seconds(const WallClock& clock, Ticks ticks) {
  if (ticks == 0) return {};
  return static_cast<double>(clock.unix_nanoseconds(ticks)) / 1e9;
}

const char* name_of_code(ErrorCode code) {
  constexpr std::array kNames{"invalid_argument", "unsupported", "mismatch", "peer_lost",
                              "timeout",          "aborted",     "system",   "internal"};
  return kNames[static_cast<std::size_t>(code)];
}

ordered_json group_as_json(const GroupFacts& group, const WallClock& clock) {
  ordered_json json{{"id", as_group_id(group.key)},
                    {"name", group.name},
                    {"rank", group.rank},
                    {"size", group.size},
                    {"closed", group.closed},
                    {"begun", {{"host", group.begun[0]}, {"cuda", group.begun[1]}}}};
  if (!std::ranges::equal(group.global_ranks, std::views::iota(0, group.size))) {
    json["global_ranks"] = group.global_ranks;
  }
  if (group.failure) {
    json["error"] = group.failure->text;
    json["error_kind"] = name_of_code(group.failure->code);
    json["error_time"] = unix_seconds(clock, group.failure->time);
    json["culprits"] = group.failure->culprits;
  }
  if (!group.dead.empty()) json["dead"] = group.dead;
  if (!group.left_after.empty()) json["left_after"] = group.left_after;
  if (!group.verdict.empty()) json["verdict"] = group.verdict;
  ordered_json& members = json["members"] = ordered_json::array();
  for (const auto& [host, pid] : group.members) members.push_back({{"host", host}, {"pid", pid}});
  return json;
}

ordered_json stats_as_json(const Stats& stats) {
  ordered_json json{{"calls", ordered_json::array()}, {"peers", ordered_json::array()}};
  for (const CallStats& row : stats.calls) {
    json["calls"].push_back({{"group", row.group},
                             {"operation", row.operation},
                             {"memory", memory_name(row.on_device)},
                             {"calls", row.calls},
                             {"bytes", row.bytes},
                             {"seconds", row.seconds},
                             {"failures", row.failures}});
  }
  for (const PeerStats& row : stats.peers) {
    json["peers"].push_back({{"rank", row.rank},
                             {"host", row.host},
                             {"collective_wait_seconds", row.collective_wait_seconds},
                             {"transfer_wait_seconds", row.transfer_wait_seconds},
                             {"sent_bytes", row.sent_bytes},
                             {"received_bytes", row.received_bytes},
                             {"saved_bytes", row.saved_bytes},
                             {"reconnects", row.reconnects},
                             {"link_bytes", row.link_bytes},
                             {"link_seconds", row.link_seconds}});
  }
  return json;
}

// `key` keeps the group's number for the rank, and "global_<key>" has the job's.
void add_rank(ordered_json& json, const std::string& key, int rank,
              std::span<const int> global_ranks) {
  if (rank < 0 || rank >= std::ssize(global_ranks)) return;
  json[key] = rank;
  json["global_" + key] = global_ranks[rank];
}

void add_call_fields(ordered_json& json, const RecordedCall& call,
                     std::span<const int> global_ranks) {
  const Signature& signature = call.signature;
  json["operation"] = name_of_kind(call.kind);
  json["memory"] = memory_name(call.memory == MemoryType::kDevice);
  json["state"] = name_of_state(call.state);
  json["bytes"] = call.bytes;
  json["count"] = signature.collective == Collective::kAllToAll ? 0 : signature.count;
  json["dtype"] = name_of(signature.type);
  if (call.number != 0) json["number"] = std::uint64_t{call.number};
  if (call.is_transfer()) json["tag"] = call.tag;
  add_rank(json, call.is_transfer() ? "peer" : "waiting_for", call.peer, global_ranks);
  if (call.kind < CallKind::kSend) {
    if (is_reduction(signature.collective)) json["op"] = name_of(signature.op);
    if (is_rooted(signature.collective)) add_rank(json, "root", signature.root, global_ranks);
    if (signature.rejected != 0) json["rejected"] = true;
  }
  if (signature.compression != Compression::kNone) {
    json["compression"] = name_of(signature.compression);
  }
  if (call.replayed) json["replayed"] = true;
  if (call.lone_kernel) json["lone_kernel"] = true;
  if (call.is_unawaited) json["unawaited"] = true;
}

// An empty object that will not have to grow, since growing one copies its members.
ordered_json reserved_object() {
  constexpr std::size_t kUsualMembers = 16;
  ordered_json json = ordered_json::object();
  json.get_ref<ordered_json::object_t&>().reserve(kUsualMembers);
  return json;
}

std::string metadata_event(const char* name, TraceRow row, const ordered_json& args) {
  return as_json_text(
      {{"ph", "M"}, {"name", name}, {"pid", row.process}, {"tid", row.thread}, {"args", args}});
}

ordered_json call_as_json(const Report& report, const RecordedCall& call) {
  const GroupFacts& group = *report.group_of(call);
  ordered_json json = reserved_object();
  json["group"] = as_group_id(group.key);
  json["began"] = unix_seconds(report.clock, call.began);
  json["ended"] = unix_seconds(report.clock, call.ended);
  json["order"] = std::uint64_t{call.order};
  add_call_fields(json, call, group.global_ranks);
  if (call.site != CallSite::kUnknown) json["site"] = std::to_string(static_cast<int>(call.site));
  return json;
}

ordered_json report_as_json(const Report& report, const Stats& stats, std::set<CallSite> sites,
                            bool lists_ended_calls) {
  ordered_json groups = ordered_json::array();
  for (const GroupFacts& group : report.groups)
    groups.push_back(group_as_json(group, report.clock));
  ordered_json operations = ordered_json::array();
  for (const RecordedCall& call : report.calls) {
    if ((call.ended != 0 && !lists_ended_calls) || report.group_of(call) == nullptr) continue;
    operations.push_back(call_as_json(report, call));
    sites.insert(call.site);
  }
  ordered_json texts = ordered_json::object();
  sites.erase(CallSite::kUnknown);
  for (const CallSite site : sites) texts[std::to_string(static_cast<int>(site))] = text_of(site);
  return {{"format", "accl-record"},
          {"version", kRecordVersion},
          {"reason", report.reason},
          {"time", unix_seconds(report.clock, report.clock.now())},
          {"rank", report.rank},
          {"host", report.info.host_name},
          {"pid", report.info.pid},
          {"process", as_group_id(report.info.process)},
          {"clock", as_group_id(report.info.machine)},
          {"main_thread", report.main_thread},
          {"recorded", report.recorded},
          {"groups", std::move(groups)},
          {"operations", std::move(operations)},
          {"sites", std::move(texts)},
          {"stats", stats_as_json(stats)}};
}

}  // namespace

std::string as_group_id(std::uint64_t key) { return concat(std::hex, key); }

std::string Report::json(const Stats& stats, Layout layout) const {
  return as_json_text(report_as_json(*this, stats, {}, true), layout == Layout::kLine ? -1 : 1) +
         "\n";
}

std::string Report::journal_call(const RecordedCall& call, std::uint64_t index) const {
  ordered_json json = call_as_json(*this, call);
  json["index"] = index;
  return as_json_text(json);
}

std::string Report::journal_state(const Stats& stats, const std::set<CallSite>& sites,
                                  std::uint64_t serial) const {
  return as_json_text({{"serial", serial},
                       {"record", report_as_json(*this, stats, sites, false)},
                       {"end", serial}});
}

std::string header_event(int process, int rank, const PeerInfo& info,
                         std::int64_t base_unix_seconds) {
  return metadata_event("accl_trace", {.process = process},
                        {{"version", kTraceVersion},
                         {"rank", rank},
                         {"host", info.host_name},
                         {"clock", as_group_id(info.machine)},
                         {"base_unix_seconds", base_unix_seconds}});
}

std::string name_event(TraceRow row, const std::string& name) {
  return metadata_event(row.thread == 0 ? "process_name" : "thread_name", row, {{"name", name}});
}

std::string span_event(TraceRow row, const TraceSpan& span, std::int64_t start_ns,
                       std::int64_t end_ns) {
  const RecordedCall& call = span.call;
  const bool is_call = span.stage == nullptr;
  ordered_json event = reserved_object();
  event["ph"] = "X";
  event["cat"] = is_call ? "call" : "stage";
  event["name"] = is_call ? name_of_kind(call.kind) : span.stage;
  event["pid"] = row.process;
  event["tid"] = row.thread;
  event["ts"] = static_cast<double>(start_ns) / 1e3;
  event["dur"] = static_cast<double>(end_ns - start_ns) / 1e3;
  ordered_json& args = event["args"] = reserved_object();
  args["group"] = span.group->name;
  if (is_call) {
    args["group_id"] = span.group->id;
    add_call_fields(args, call, span.group->global_ranks);
    if (call.site != CallSite::kUnknown) args["site"] = text_of(call.site);
  } else {
    args["slice"] = span.slice;
    if (call.number != 0) args["number"] = std::uint64_t{call.number};
    add_rank(args, "peer", call.peer, span.group->global_ranks);
    if (call.bytes != 0) args["bytes"] = call.bytes;
  }
  return as_json_text(event);
}

}  // namespace accl::runtime
