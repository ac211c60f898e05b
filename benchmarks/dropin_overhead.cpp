// Times a 1 KiB allreduce on one rank, through the core and through libnccl.so.2, in turns.
// dropin_overhead.py builds and runs it.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "abi.h"
#include "accl/communicator.h"

namespace {

using namespace accl::nccl;

constexpr std::size_t kCount = 256;
constexpr int kCallsInBatch = 50;  // Few enough never to fill CUDA's launch queue.
constexpr int kBatches = 400;

void check(Result result) {
  if (result != Result::kSuccess) throw std::runtime_error(ncclGetLastError(nullptr));
}

template <typename Call>
double nanoseconds_each(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  for (int made = 0; made < kCallsInBatch; ++made) call();
  const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
  return taken.count() / kCallsInBatch;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void compare(const char* memory, float* input, float* output, int device) {
  const accl::Buffer in{input, kCount, accl::DataType::kFloat32, device};
  const accl::Buffer out{output, kCount, accl::DataType::kFloat32, device};
  for (const bool grouped : {false, true}) {
    accl::Communicator core(accl::UniqueId::create(), 0, 1);
    Handle comm = nullptr;
    check(ncclCommInitAll(&comm, 1, nullptr));
    std::vector<double> direct;
    std::vector<double> adapted;
    std::vector<double> added;
    for (int batch = 0; batch < kBatches; ++batch) {
      direct.push_back(nanoseconds_each([&] { core.all_reduce(in, out); }));
      core.synchronize();
      adapted.push_back(nanoseconds_each([&] {
        if (grouped) check(ncclGroupStart());
        check(ncclAllReduce(input, output, kCount, Type::kFloat32, Op::kSum, comm, nullptr));
        if (grouped) check(ncclGroupEnd());
      }));
      added.push_back(adapted.back() - direct.back());
      // On the same stream, so this waits for the drop-in's calls too.
      core.all_reduce(in, out).wait();
    }
    check(ncclCommDestroy(comm));
    std::printf("%-7s %-11s %9.0f %11.0f %9.0f\n", memory, grouped ? "in a group" : "alone",
                median(direct), median(adapted), median(added));
  }
}

}  // namespace

int main() {
  std::printf("%-7s %-11s %9s %11s %9s\n", "memory", "call", "core ns", "drop-in ns", "added ns");
  std::array<float, kCount> input{};
  std::array<float, kCount> output{};
  input.fill(1);
  compare("host", input.data(), output.data(), accl::kHostMemory);
  if (output != input) throw std::runtime_error("the result is wrong");

  Handle comm = nullptr;
  int device = accl::kHostMemory;
  check(ncclCommInitAll(&comm, 1, nullptr));
  check(ncclCommCuDevice(comm, &device));
  check(ncclCommDestroy(comm));
  if (device == accl::kHostMemory) return 0;
  void* memory = nullptr;
  check(ncclMemAlloc(&memory, 2 * sizeof input));
  compare("GPU", static_cast<float*>(memory), static_cast<float*>(memory) + kCount, device);
  check(ncclMemFree(memory));
}
