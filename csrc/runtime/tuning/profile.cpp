// What makes a rule valid, and the profile's format.

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <string>
#include <string_view>

#include "accl/tuning.h"
#include "base/error.h"
#include "collectives/selector.h"

namespace accl {
namespace {

using Json = nlohmann::json;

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

// nlohmann/json keeps no positions, so each object gets its line under a key that no file can
// hold, since it is not UTF-8.
constexpr std::string_view kLineKey = "\xff";

template <typename... Parts>
[[noreturn]] void refuse_line(std::ptrdiff_t line, const Parts&... parts) {
  fail(ErrorCode::kInvalidArgument, "line ", line, ": ", parts...);
}

template <typename... Parts>
[[noreturn]] void refuse_at(const Json& object, const Parts&... parts) {
  refuse_line(object.at(kLineKey).get<std::ptrdiff_t>(), parts...);
}

Json parse_with_lines(std::string_view bytes) {
  constexpr int kMostDepth = 16;
  std::istringstream input{std::string(bytes)};
  std::ptrdiff_t line = 1;
  std::streamoff counted = 0;
  const auto count_lines = [&] {  // Up to the last byte read, which may be the one at fault.
    const std::streamoff read = input.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    for (; counted + 1 < read; ++counted) line += bytes[counted] == '\n' ? 1 : 0;
  };
  std::vector<std::pair<std::ptrdiff_t, std::set<std::string>>> open;  // First lines, and keys.
  const auto watch = [&](int depth, Json::parse_event_t event, Json& parsed) {
    using enum Json::parse_event_t;
    count_lines();
    if (depth > kMostDepth) refuse_line(line, "it is nested too deeply");
    if (event == object_start) open.emplace_back().first = line;
    if (event == key && !open.back().second.insert(parsed.get<std::string>()).second) {
      refuse_line(line, "a key is repeated");
    }
    if (event == object_end) {
      parsed[kLineKey] = open.back().first;
      open.pop_back();
    }
    return true;
  };
  try {
    return Json::parse(input, watch);
  } catch (const Json::exception&) {
    count_lines();
    refuse_line(line, input.eof() ? "it is cut short" : "it is not JSON in UTF-8");
  }
}

// A misspelt key would otherwise leave a knob at its default without a word.
void expect_keys(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const auto& member : object.items()) {
    if (member.key() != kLineKey && std::ranges::count(keys, member.key()) == 0) {
      refuse_at(object, quote_briefly(member.key()), " is not a key here");
    }
  }
}

const Json& member_of(const Json& object, std::string_view key, bool (Json::*is_of_kind)() const) {
  if (!object.contains(key)) refuse_at(object, '"', key, "\" is missing");
  const Json& member = object.at(key);
  if (!(member.*is_of_kind)()) refuse_at(object, '"', key, "\" holds the wrong kind of value");
  return member;
}

std::string text_of(const Json& object, std::string_view key) {
  return member_of(object, key, &Json::is_string).get<std::string>();
}

const Json& objects_of(const Json& object, std::string_view key) {
  const Json& list = member_of(object, key, &Json::is_array);
  if (!std::ranges::all_of(list, &Json::is_object)) {
    refuse_at(object, '"', key, "\" holds more than objects");
  }
  return list;
}

bool is_given(const Json& object, std::string_view key) {
  return object.contains(key) && !object.at(key).is_null();
}

// Some writers spell a whole number 4096.0 or 1e6.
template <typename Number>
void read_number(const Json& object, std::string_view key, Number& number) {
  if (!is_given(object, key)) return;
  constexpr Number kMost = std::numeric_limits<Number>::max();
  const Json& member = member_of(object, key, &Json::is_number);
  const auto real = member.get<double>();
  const bool fits = member.is_number_unsigned() ? member.get<std::uint64_t>() <= kMost
                                                : real >= 0 && real == std::floor(real) &&
                                                      real < static_cast<double>(kMost);
  if (!fits) {
    refuse_at(object, '"', key, "\" is ", quote_briefly(member.dump()), ", which is not a count");
  }
  number = member.get<Number>();
}

Collective read_collective(const Json& rule) {
  const std::string name = text_of(rule, "collective");
  for (int number = 0; number < kCollectiveCount; ++number) {
    const auto collective = static_cast<Collective>(number);
    if (name_of(collective) == name) return collective;
  }
  refuse_at(rule, quote_briefly(name), " is not a collective");
}

Rule read_rule(const Json& json, bool on_device) {
  expect_keys(json, {"collective", "min_bytes", "max_bytes", "algorithm", "slice_bytes", "channels",
                     "connections", "socket_buffer_bytes"});
  Rule rule{.collective = read_collective(json), .on_device = on_device};
  if (is_given(json, "algorithm")) rule.algorithm = text_of(json, "algorithm");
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
  const Json& shape = member_of(json, "shape", &Json::is_object);
  expect_keys(shape, {"hosts", "cpu", "transport", "gpus"});
  const auto field = [&](std::string_view key) {
    std::string text = text_of(shape, key);
    if (std::ranges::any_of(text, [](unsigned char c) { return c < ' ' || c > '~'; })) {
      refuse_at(shape, '"', key, "\" holds more than printable ASCII");
    }
    return text;
  };
  Profile::Cluster cluster{{field("hosts"), field("cpu"), field("transport"), field("gpus")}, {}};
  const Json& rules = objects_of(json, "rules");
  if (rules.size() > kMostRules / 2) {
    refuse_at(json, "a cluster has more than ", kMostRules / 2, " rules");
  }
  for (const Json& rule : rules) {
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
  for (const Json& json : objects_of(root, "clusters")) {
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
    const Json root = parse_with_lines(bytes);
    if (root.contains("format") && root.at("format") == "accl-profile") return read_profile(root);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnsupported) throw;
    fail(ErrorCode::kInvalidArgument, "is corrupt: ", error.what());
  }
  fail(ErrorCode::kInvalidArgument, "is foreign: it is JSON, but not an ACCL profile");
}

}  // namespace accl
