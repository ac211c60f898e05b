// A report, and a trace's events, as JSON.

#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "base/types.h"
#include "runtime/diagnose/report.h"
#include "runtime/diagnose/trace_file.h"

namespace accl::runtime {
namespace {

using nlohmann::ordered_json;

constexpr int kRecordVersion = 1;
constexpr int kTraceVersion = 1;

// Names of groups and hosts are any bytes. Those that are not UTF-8 become U+FFFD.
std::string as_json_text(const ordered_json& json, int indent = -1) {
  return json.dump(indent, ' ', false, ordered_json::error_handler_t::replace);
}

const char* memory_name(bool on_device) { return on_device ? "cuda" : "host"; }

ordered_json group_as_json(const GroupFacts& group) {
  ordered_json json{{"id", as_group_id(group.key)},
                    {"name", group.name},
                    {"rank", group.rank},
                    {"size", group.size},
                    {"closed", group.closed},
                    {"begun", {{"host", group.begun[0]}, {"cuda", group.begun[1]}}}};
  if (!group.error.empty()) json["error"] = group.error;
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
                             {"reconnects", row.reconnects}});
  }
  return json;
}

void add_call_fields(ordered_json& json, const RecordedCall& call) {
  const Signature& signature = call.signature;
  json["operation"] = name_of_kind(call.kind);
  json["memory"] = memory_name(call.memory == MemoryType::kDevice);
  json["state"] = name_of_state(call.state);
  json["bytes"] = call.bytes;
  json["count"] = signature.count;
  json["dtype"] = name_of(signature.type);
  if (call.number != 0) json["number"] = call.number;
  if (call.is_transfer()) json["tag"] = call.tag;
  if (call.peer >= 0) json[call.is_transfer() ? "peer" : "waiting_for"] = call.peer;
  if (call.kind < CallKind::kSend) {
    if (is_reduction(signature.collective)) json["op"] = name_of(signature.op);
    if (is_rooted(signature.collective)) json["root"] = signature.root;
    if (signature.rejected != 0) json["rejected"] = true;
  }
  if (signature.compression != Compression::kNone) {
    json["compression"] = name_of(signature.compression);
  }
  if (call.replayed) json["replayed"] = true;
  if (call.lone_kernel) json["lone_kernel"] = true;
}

// An empty object that will not have to grow, since growing one copies its members.
ordered_json reserved_object() {
  constexpr std::size_t kUsualMembers = 12;
  ordered_json json = ordered_json::object();
  json.get_ref<ordered_json::object_t&>().reserve(kUsualMembers);
  return json;
}

std::string metadata_event(const char* name, TraceRow row, const ordered_json& args) {
  return as_json_text(
      {{"ph", "M"}, {"name", name}, {"pid", row.process}, {"tid", row.thread}, {"args", args}});
}

}  // namespace

std::string as_group_id(std::uint64_t key) { return concat(std::hex, key); }

std::string Report::json(const Stats& stats) const {
  const auto time = [&](Ticks ticks) {
    if (ticks == 0) return ordered_json();
    return ordered_json(static_cast<double>(clock.unix_nanoseconds(ticks)) / 1e9);
  };
  ordered_json json{{"format", "accl-record"},
                    {"version", kRecordVersion},
                    {"reason", reason},
                    {"time", time(clock.now())},
                    {"rank", rank},
                    {"host", info.host_name},
                    {"pid", info.pid},
                    {"recorded", recorded},
                    {"groups", ordered_json::array()},
                    {"operations", ordered_json::array()},
                    {"stats", stats_as_json(stats)}};
  for (const GroupFacts& group : groups) json["groups"].push_back(group_as_json(group));
  for (const RecordedCall& call : calls) {
    ordered_json& operation = json["operations"].emplace_back(reserved_object());
    operation["group"] = as_group_id(group_of(call)->key);
    operation["began"] = time(call.began);
    operation["ended"] = time(call.ended);
    add_call_fields(operation, call);
  }
  return as_json_text(json, 1) + "\n";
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
    add_call_fields(args, call);
  } else {
    args["slice"] = span.slice;
    if (call.number != 0) args["number"] = call.number;
    if (call.peer >= 0) args["peer"] = call.peer;
    if (call.bytes != 0) args["bytes"] = call.bytes;
  }
  return as_json_text(event);
}

}  // namespace accl::runtime
