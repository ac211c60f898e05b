#include "job.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <stdexcept>
#include <string_view>

namespace accl::bench {
namespace {

constexpr std::array<std::string_view, 11> kCalls{
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather",
    "scatter",    "all_to_all", "all_to_all_v",   "sendrecv",  "barrier"};

template <typename Value>
Value next(std::istream& in) {
  Value value{};
  in >> value;
  return value;
}

std::string text(std::istream& in) {
  std::string value;
  in >> std::quoted(value);
  return value;
}

template <typename Read>
auto list(std::istream& in, Read read) {
  std::vector<decltype(read(in))> items(next<std::size_t>(in));
  for (auto& item : items) item = read(in);
  return items;
}

template <typename Enum>
Enum named(std::istream& in, int count) {
  const std::string name = text(in);
  for (int value = 0; value < count; ++value) {
    if (name_of(static_cast<Enum>(value)) == name) return static_cast<Enum>(value);
  }
  throw std::runtime_error("the job names an unknown type or op: " + name);
}

Call read_call(std::istream& in) {
  const std::string name = text(in);
  const auto* found = std::ranges::find(kCalls, name);
  if (found == kCalls.end()) throw std::runtime_error("the job names an unknown call: " + name);
  return static_cast<Call>(found - kCalls.begin());
}

Segment read_segment(std::istream& in) {
  Segment segment;
  in >> segment.row >> segment.phase >> segment.count;
  return segment;
}

Layout read_layout(std::istream& in) {
  Layout layout;
  in >> layout.factor >> layout.input_offset >> layout.input_count >> layout.output_offset >>
      layout.output_count >> layout.extent;
  layout.send_counts = list(in, next<std::size_t>);
  layout.receive_counts = list(in, next<std::size_t>);
  layout.expected = list(in, read_segment);
  return layout;
}

Trial read_trial(std::istream& in) {
  Trial trial;
  in >> trial.index;
  trial.type = named<DataType>(in, kDataTypeCount);
  trial.op = named<ReduceOp>(in, kReduceOpCount);
  in >> trial.root >> trial.in_place >> trial.pattern_offset;
  trial.layouts = list(in, read_layout);
  return trial;
}

Host read_host(std::istream& in) { return {.netns = text(in), .nccl = text(in)}; }

Seat read_seat(std::istream& in) {
  return {.gpu = next<int>(in), .host = next<std::size_t>(in), .counts_bytes = next<bool>(in)};
}

std::vector<std::byte> read_bytes(const std::string& path) {
  std::vector<std::byte> bytes(std::filesystem::file_size(path));
  std::ifstream in(path, std::ios::binary);
  in.exceptions(std::ios::failbit);
  in.read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(bytes.size()));
  return bytes;
}

}  // namespace

Job read_job(const std::string& path) try {
  std::ifstream in(path);
  in.exceptions(std::ios::failbit);
  Job job;
  job.library = text(in);
  job.call = read_call(in);
  in >> job.process >> job.processes;
  job.rendezvous = text(in);
  job.address = text(in);
  in >> job.port >> job.iterations >> job.seconds >> job.warmups >> job.repeats >> job.checks >>
      job.graph_launches >> job.registered >> job.period >> job.guard >> job.poison;
  job.compression = named<Compression>(in, kCompressionCount);
  in >> job.p2p_transport;
  job.cublas = text(in);
  job.patterns = read_bytes(text(in));
  job.hosts = list(in, read_host);
  job.seats = list(in, read_seat);
  job.trials = list(in, read_trial);
  return job;
} catch (const std::ios::failure&) {
  throw std::runtime_error(path + " is not a job written by this version of `accl bench`");
}

}  // namespace accl::bench
