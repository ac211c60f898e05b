#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "accl/communicator.h"

// What scenarios are written with. They know only ACCL's public API and CUDA's, so that they run
// on the simulated driver and on a real one alike.
namespace accl::test {

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <typename... Parts>
void expect(bool condition, const Parts&... complaint) {
  if (!condition) throw std::logic_error(text(complaint...));
}

void cuda(CUresult result, std::source_location where = std::source_location::current());

// Runs `action`, which must throw an Error of that code whose message holds `words`.
Error expect_error(ErrorCode code, const std::string& words, const std::function<void()>& action);

// Makes this thread's next call of a driver function, such as "cuLaunchKernel", return `result`.
void fail_next_call(const char* function, CUresult result);

// Pinned host memory.
class Pinned {
 public:
  explicit Pinned(std::size_t bytes);
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

// Holds up a stream, and whatever shares its hardware queue, until it is opened.
class Gate {
 public:
  explicit Gate(CUstream stream);

  void open() const;

 private:
  Pinned word_{sizeof(std::uint32_t)};
};

// The value of each element, by its index.
using Values = std::function<std::int32_t(std::size_t)>;

// Numbers that differ for each rank, element and `round`, and whose sums do not overflow.
Values values_of(int rank, int round = 0);
Values sums_of(int ranks, int round = 0);

// Elements on a GPU, between bytes that nothing may touch. Its copies go through pinned memory, and
// so never block.
class Array {
 public:
  // The elements start `misalignment` bytes past a multiple of 256.
  Array(int device, std::size_t count, DataType type, std::size_t misalignment);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array();

  Buffer all() const { return buffer_; }
  Buffer part(std::size_t first, std::size_t count) const;

  // These three enqueue. Do not write again until the stream has run.
  void write(std::span<const std::byte> bytes, CUstream stream);
  void write(const Values& values, CUstream stream);
  void fetch(CUstream stream);

  // What was fetched, once the stream has run.
  std::span<const std::byte> fetched() const;
  void expect_values(const Values& values, const std::string& what) const;

 private:
  std::size_t margin_;
  std::size_t total_bytes_;
  Pinned staging_;  // For writing, and then for fetching.
  CUdeviceptr start_ = 0;
  Buffer buffer_;
};

// One rank of a job, on its own thread, with its GPU current.
class Rank {
 public:
  Rank(std::string job, int rank, int size, int device, bool shares_context);

  // Replaces `comm` with a new group of all ranks. join() also attaches it to their GPUs.
  void join_on_host();
  void join();
  CUstream new_stream() const;
  void await_stream() const { cuda(cuStreamSynchronize(stream)); }
  CallOptions options() const { return {.stream = stream}; }

  // Lasts until free_arrays().
  Array& array(std::size_t count, DataType type = DataType::kInt32, std::size_t misalignment = 0);
  Array& array(std::size_t count, const Values& values, std::size_t misalignment = 0);
  // A collective, since freeing waits for the kernels of all threads that share the GPU.
  void free_arrays();

  // Fetches on `stream`, waits, and compares.
  void expect_values(Array& array, const Values& values, const std::string& what) const;
  // One all_reduce on `group`, checked.
  void expect_sum(Communicator& group, std::size_t count);

  const int rank;
  const int size;
  const int device;
  const bool shares_context;  // With another rank: a thread of this process, on this GPU.
  CUstream stream = nullptr;
  std::optional<Communicator> comm;

 private:
  std::string job_;
  int groups_ = 0;
  std::vector<std::unique_ptr<Array>> arrays_;
};

void make_current(int device);

// What `enqueue` puts on `stream`, as a graph.
class Graph {
 public:
  Graph(CUstream stream, const std::function<void()>& enqueue);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void replay(CUstream stream) const { cuda(cuGraphLaunch(executable_, stream)); }

 private:
  CUgraphExec executable_ = nullptr;
};

bool add_scenario(const char* name, void (*body)(Rank&));

// Defines a function that every rank of a job runs. A test module says on which machines.
#define SCENARIO(name)                                                                    \
  void scenario_##name(Rank& me);                                                         \
  [[maybe_unused]] const bool has_scenario_##name = add_scenario(#name, scenario_##name); \
  void scenario_##name([[maybe_unused]] Rank& me)

}  // namespace accl::test
