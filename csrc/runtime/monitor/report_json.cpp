// A report as JSON.

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "base/types.h"
#include "runtime/monitor/report.h"

namespace accl::runtime {
namespace {

constexpr int kRecordVersion = 1;

class JsonFields {
 public:
  JsonFields& raw(std::string_view name, std::string_view value) {
    text_.append(text_.empty() ? "\"" : ", \"").append(name).append("\": ").append(value);
    return *this;
  }
  JsonFields& text(std::string_view name, std::string_view value) {
    return raw(name, as_json_string(value));
  }
  template <typename Integer>
  JsonFields& number(std::string_view name, Integer value) {
    return raw(name, std::to_string(value));
  }
  JsonFields& seconds(std::string_view name, double value) {
    return raw(name, as_decimal(static_cast<std::int64_t>(value * 1e9), 9));
  }
  template <typename Items, typename Write>
  JsonFields& list(std::string_view name, const Items& items, const Write& write) {
    std::string all;
    for (const auto& item : items) all.append(all.empty() ? "\n" : ",\n").append(write(item));
    return raw(name, "[" + all + "]");
  }

  const std::string& fields() const { return text_; }
  std::string object() const { return "{" + text_ + "}"; }

 private:
  std::string text_;
};

const char* memory_name(bool on_device) { return on_device ? "cuda" : "host"; }

std::string group_as_json(const GroupFacts& group) {
  JsonFields json;
  json.text("id", as_group_id(group.key))
      .text("name", group.name)
      .number("rank", group.rank)
      .number("size", group.size)
      .raw("closed", group.closed ? "true" : "false")
      .raw("begun",
           JsonFields().number("host", group.begun[0]).number("cuda", group.begun[1]).object());
  if (!group.error.empty()) json.text("error", group.error);
  if (!group.verdict.empty()) json.text("verdict", group.verdict);
  return json
      .list("members", group.members,
            [](const auto& member) {
              return JsonFields().text("host", member.first).number("pid", member.second).object();
            })
      .object();
}

std::string stats_as_json(const Stats& stats) {
  const auto calls = [](const CallStats& row) {
    return JsonFields()
        .text("group", row.group)
        .text("operation", row.operation)
        .text("memory", memory_name(row.on_device))
        .number("calls", row.calls)
        .number("bytes", row.bytes)
        .seconds("seconds", row.seconds)
        .number("failures", row.failures)
        .object();
  };
  const auto peers = [](const PeerStats& row) {
    return JsonFields()
        .number("rank", row.rank)
        .text("host", row.host)
        .seconds("collective_wait_seconds", row.collective_wait_seconds)
        .seconds("transfer_wait_seconds", row.transfer_wait_seconds)
        .number("sent_bytes", row.sent_bytes)
        .number("received_bytes", row.received_bytes)
        .number("reconnects", row.reconnects)
        .object();
  };
  return JsonFields().list("calls", stats.calls, calls).list("peers", stats.peers, peers).object();
}

}  // namespace

std::string as_json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (static_cast<unsigned char>(letter) < 0x20) {
      quoted.append(letter < 0x10 ? "\\u000" : "\\u001").push_back("0123456789abcdef"[letter % 16]);
    } else {
      quoted.append(letter == '"' || letter == '\\' ? "\\" : "").push_back(letter);
    }
  }
  return quoted + "\"";
}

std::string as_decimal(std::int64_t nanoseconds, int decimals) {
  std::string digits = std::to_string(std::max<std::int64_t>(nanoseconds, 0));
  if (std::ssize(digits) <= decimals) digits.insert(0, decimals + 1 - digits.size(), '0');
  return digits.insert(digits.size() - decimals, ".");
}

std::string as_group_id(std::uint64_t key) {
  std::array<char, 16> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), key, 16).ptr};
}

std::string call_as_json_fields(const RecordedCall& call) {
  const Signature& signature = call.signature;
  JsonFields json;
  json.text("operation", name_of_kind(call.kind))
      .text("memory", memory_name(call.lane == Lane::kDevice))
      .text("state", name_of_state(call.state))
      .number("bytes", call.bytes)
      .number("count", signature.count)
      .text("dtype", name_of(signature.type));
  if (call.number != 0) json.number("number", call.number);
  if (call.is_transfer()) json.number("tag", call.tag);
  if (call.peer >= 0) json.number(call.is_transfer() ? "peer" : "waiting_for", call.peer);
  if (call.kind < CallKind::kSend) {
    if (is_reduction(signature.collective)) json.text("op", name_of(signature.op));
    if (is_rooted(signature.collective)) json.number("root", signature.root);
    if (signature.rejected != 0) json.raw("rejected", "true");
  }
  if (signature.compression != Compression::kNone) {
    json.text("compression", name_of(signature.compression));
  }
  if (call.replayed) json.raw("replayed", "true");
  if (call.lone_kernel) json.raw("lone_kernel", "true");
  return json.fields();
}

std::string Report::json(const Stats& stats) const {
  const auto time = [&](Ticks ticks) {
    return ticks == 0 ? "null" : as_decimal(clock.unix_nanoseconds(ticks), 9);
  };
  const auto operation = [&](const RecordedCall& call) {
    JsonFields json;
    json.text("group", as_group_id(group_of(call)->key))
        .raw("began", time(call.began))
        .raw("ended", time(call.ended));
    return "{" + json.fields() + ", " + call_as_json_fields(call) + "}";
  };
  return JsonFields()
             .text("format", "accl-record")
             .number("version", kRecordVersion)
             .text("reason", reason)
             .raw("time", time(clock.now()))
             .number("rank", rank)
             .text("host", card.host_name)
             .number("pid", card.pid)
             .number("recorded", recorded)
             .list("groups", groups, group_as_json)
             .list("operations", calls, operation)
             .raw("stats", stats_as_json(stats))
             .object() +
         "\n";
}

}  // namespace accl::runtime
