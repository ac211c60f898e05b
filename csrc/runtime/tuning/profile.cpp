// What makes a rule valid, and the profile's format.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>

#include "accl/tuning.h"
#include "base/error.h"
#include "base/json.h"
#include "collectives/selector.h"

namespace accl {
namespace {

// A file's text, made fit for one line of a message.
std::string quote_briefly(std::string_view text) {
  constexpr std::size_t kMostLetters = 60;
  std::string shown(text.substr(0, kMostLetters));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return concat('"', shown, text.size() > kMostLetters ? "...\"" : "\"");
}

void check_knob(const char* name, std::size_t value, std::size_t least, std::size_t most) {
  if (value == 0 || (value >= least && value <= most)) return;
  fail(ErrorCode::kInvalidArgument, name, " is ", value, ", but must be from ", least, " to ",
       most);
}

template <typename... Parts>
[[noreturn]] void refuse_at(const Json& place, const Parts&... parts) {
  fail(ErrorCode::kInvalidArgument, "line ", place.line, ": ", parts...);
}

// A misspelt key would otherwise leave a knob at its default without a word.
void expect_keys(const Json& object, std::initializer_list<std::string_view> keys) {
  if (object.kind != Json::Kind::kObject) refuse_at(object, "expected an object");
  for (const Json& member : object.items) {
    if (std::ranges::count(keys, member.key) == 0) {
      refuse_at(member, quote_briefly(member.key), " is not a key here");
    }
  }
}

const Json& member_of(const Json& object, std::string_view key, Json::Kind kind) {
  const Json* member = object.find(key);
  if (member == nullptr) refuse_at(object, '"', key, "\" is missing");
  if (member->kind != kind) refuse_at(*member, '"', key, "\" holds the wrong kind of value");
  return *member;
}

bool is_given(const Json& object, std::string_view key) {
  const Json* member = object.find(key);
  return member != nullptr && member->kind != Json::Kind::kNull;
}

// Some writers spell a whole number 4096.0 or 1e6.
template <typename Number>
void read_number(const Json& object, std::string_view key, Number& number) {
  if (!is_given(object, key)) return;
  const Json& member = member_of(object, key, Json::Kind::kNumber);
  const char* begin = member.text.data();
  const char* end = begin + member.text.size();
  const std::from_chars_result whole = std::from_chars(begin, end, number);
  if (whole.ec == std::errc() && whole.ptr == end) return;
  double real = -1;
  std::from_chars(begin, end, real);
  if (real < 0 || real != std::floor(real) ||
      real >= static_cast<double>(std::numeric_limits<Number>::max())) {
    refuse_at(member, '"', key, "\" is ", quote_briefly(member.text), ", which is not a count");
  }
  number = static_cast<Number>(real);
}

Collective read_collective(const Json& name) {
  for (int number = 0; number < kCollectiveCount; ++number) {
    const auto collective = static_cast<Collective>(number);
    if (name_of(collective) == name.text) return collective;
  }
  refuse_at(name, quote_briefly(name.text), " is not a collective");
}

Rule read_rule(const Json& json, bool on_device) {
  expect_keys(json, {"collective", "min_bytes", "max_bytes", "algorithm", "slice_bytes", "channels",
                     "connections", "socket_buffer_bytes"});
  Rule rule{.collective = read_collective(member_of(json, "collective", Json::Kind::kText)),
            .on_device = on_device};
  if (is_given(json, "algorithm")) {
    rule.algorithm = member_of(json, "algorithm", Json::Kind::kText).text;
  }
  read_number(json, "min_bytes", rule.min_bytes);
  read_number(json, "max_bytes", rule.max_bytes);
  read_number(json, "slice_bytes", rule.knobs.slice_bytes);
  read_number(json, "channels", rule.knobs.channels);
  read_number(json, "connections", rule.knobs.connections);
  read_number(json, "socket_buffer_bytes", rule.knobs.socket_buffer_bytes);
  try {
    check_rule(rule);
  } catch (const Error& error) {
    refuse_at(json, error.what());
  }
  return rule;
}

Profile::Cluster read_cluster(const Json& json) {
  expect_keys(json, {"shape", "rules"});
  const Json& shape = member_of(json, "shape", Json::Kind::kObject);
  expect_keys(shape, {"hosts", "cpu", "transport", "gpus"});
  const auto field = [&](std::string_view key) {
    const Json& member = member_of(shape, key, Json::Kind::kText);
    if (std::ranges::any_of(member.text, [](unsigned char c) { return c < ' ' || c > '~'; })) {
      refuse_at(member, '"', key, "\" holds more than printable ASCII");
    }
    return member.text;
  };
  Profile::Cluster cluster{{field("hosts"), field("cpu"), field("transport"), field("gpus")}, {}};
  const Json& rules = member_of(json, "rules", Json::Kind::kList);
  if (rules.items.size() > kMostRules / 2) {
    refuse_at(rules, "a cluster has more than ", kMostRules / 2, " rules");
  }
  for (const Json& rule : rules.items) {
    cluster.rules.push_back(read_rule(rule, !cluster.shape.gpus.empty()));
  }
  return cluster;
}

Profile read_profile(const Json& root) {
  std::size_t version = 0;
  read_number(root, "version", version);
  if (version == 0) refuse_at(root, "it has no version");
  if (version > Profile::kVersion) {
    fail(ErrorCode::kUnsupported, "is newer than this ACCL: it has version ", version,
         ", and this ACCL reads version ", Profile::kVersion);
  }
  expect_keys(root, {"format", "version", "clusters"});
  Profile profile;
  for (const Json& json : member_of(root, "clusters", Json::Kind::kList).items) {
    Profile::Cluster cluster = read_cluster(json);
    if (std::ranges::count(profile.clusters, cluster.shape, &Profile::Cluster::shape) != 0) {
      refuse_at(json, "two clusters have the same shape");
    }
    profile.clusters.push_back(std::move(cluster));
  }
  return profile;
}

}  // namespace

void check_rule(const Rule& rule) {
  if (rule.collective >= Collective::kBarrier) {
    fail(ErrorCode::kInvalidArgument, "only collectives that move data take rules");
  }
  if (rule.min_bytes > rule.max_bytes) {
    fail(ErrorCode::kInvalidArgument, "min_bytes is ", rule.min_bytes, ", but max_bytes only ",
         rule.max_bytes);
  }
  if (rule.collective == Collective::kAllToAll &&
      (rule.min_bytes != 0 || rule.max_bytes != Rule::kNoLimit)) {
    fail(ErrorCode::kInvalidArgument,
         "a rule for all_to_all takes no range, since ranks do not know each other's sizes");
  }
  if (!rule.algorithm.empty() && !collectives::is_algorithm_name(rule.algorithm)) {
    fail(ErrorCode::kInvalidArgument, quote_briefly(rule.algorithm),
         " is not an algorithm; a group's candidates give their names");
  }
  const Knobs& knobs = rule.knobs;
  check_knob("slice_bytes", knobs.slice_bytes, Knobs::kLeastSliceBytes, Knobs::kMostSliceBytes);
  check_knob("channels", knobs.channels, 1, Knobs::kMostChannels);
  check_knob("connections", knobs.connections, 1, Knobs::kMostConnections);
  check_knob("socket_buffer_bytes", knobs.socket_buffer_bytes, Knobs::kLeastSocketBufferBytes,
             Knobs::kMostSocketBufferBytes);
}

Profile parse_profile(std::string_view bytes) {
  if (bytes.size() > Profile::kMostBytes) {
    fail(ErrorCode::kInvalidArgument, "is foreign: a profile has at most ", Profile::kMostBytes,
         " bytes");
  }
  try {
    const Json root = Json::parse(bytes);
    const Json* format = root.find("format");
    if (format != nullptr && format->text == "accl-profile") return read_profile(root);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnsupported) throw;
    fail(ErrorCode::kInvalidArgument, "is corrupt: ", error.what());
  }
  fail(ErrorCode::kInvalidArgument, "is foreign: it is JSON, but not an ACCL profile");
}

}  // namespace accl
