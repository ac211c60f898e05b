#include "job.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

namespace accl::bench {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Segment, row, phase, count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Layout, factor, input_offset, input_count, output_offset,
                                   output_count, extent, send_counts, receive_counts, expected)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Placement, gpu, host, counts_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Host, netns, nccl)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, library, process, processes, rendezvous, address, port,
                                   iterations, seconds, warmups, repeats, checks, graph_launches,
                                   grouped, streams, registered, period, guard, poison,
                                   p2p_transport, cublas, hosts, placements)

namespace {

constexpr std::array<std::string_view, 11> kCalls{
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather",
    "scatter",    "all_to_all", "all_to_all_v",   "sendrecv",  "barrier"};

template <typename Enum>
Enum named(const std::string& name, int count) {
  for (int value = 0; value < count; ++value) {
    if (name_of(static_cast<Enum>(value)) == name) return static_cast<Enum>(value);
  }
  throw std::runtime_error("the job names an unknown type or op: " + name);
}

Call call_named(const std::string& name) {
  const auto* found = std::ranges::find(kCalls, name);
  if (found == kCalls.end()) throw std::runtime_error("the job names an unknown call: " + name);
  return static_cast<Call>(found - kCalls.begin());
}

std::vector<std::byte> read_bytes(const std::string& path) {
  std::vector<std::byte> bytes(std::filesystem::file_size(path));
  std::ifstream in(path, std::ios::binary);
  in.exceptions(std::ios::failbit);
  in.read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(bytes.size()));
  return bytes;
}

Trial read_trial(const nlohmann::json& json) {
  return {.index = json.at("index"),
          .type = named<DataType>(json.at("type"), kDataTypeCount),
          .op = named<ReduceOp>(json.at("op"), kReduceOpCount),
          .root = json.at("root"),
          .in_place = json.at("in_place"),
          .pattern_offset = json.at("pattern_offset"),
          .layouts = json.at("layouts")};
}

}  // namespace

Job read_job(const std::string& path) try {
  std::ifstream in(path);
  nlohmann::json json;
  in >> json;
  Job job = json;
  job.call = call_named(json.at("call"));
  job.compression = named<Compression>(json.at("compression"), kCompressionCount);
  job.patterns = read_bytes(json.at("patterns"));
  while (!(in >> std::ws).eof()) {
    in >> json;
    job.trials.push_back(read_trial(json));
  }
  return job;
} catch (const nlohmann::json::exception&) {
  throw std::runtime_error(path + " is not a job written by this version of `accl bench`");
}

}  // namespace accl::bench
