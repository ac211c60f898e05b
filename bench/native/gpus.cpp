#include "gpus.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cuda_driver.h"
#include "record.h"

namespace accl::bench {
namespace {

using cuda::driver;

constexpr std::size_t kBytes = std::size_t{128} << 20;
constexpr int kCopies = 4;
constexpr int kCopiesWithinGpu = 64;
constexpr int kRepeats = 5;

struct CopyStream {
  cuda::Owned host = cuda::pinned_memory(kBytes);
  cuda::Owned device = cuda::device_memory(kBytes);
  cuda::Owned stream = cuda::make_stream();
};

// The bytes a second of `copy`, which enqueues kBytes. A limit is the best repeat, not the median.
template <typename Copy>
double rate(const CopyStream& out, const CopyStream& in, int copies, Copy copy) {
  double best = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < copies; ++i) copy();
    for (const CopyStream* direction : {&out, &in}) driver().synchronize(direction->stream.get());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, copies * static_cast<double>(kBytes) / elapsed.count());
  }
  return best;
}

}  // namespace

void list_gpus() {
  int count = 0;
  driver().device_count(&count);
  for (int gpu = 0; gpu < count; ++gpu) send_record({{"gpu", cuda::gpu_name(gpu)}});
}

void measure_pcie() {
  cuda::use_gpu(0);
  const CopyStream out;
  const CopyStream in;
  std::memset(in.host.get(), 1, kBytes);
  const auto source = cuda::address(out.device.get());
  const auto target = cuda::address(in.device.get());
  const auto to_host = [&] { driver().to_host(out.host.get(), source, kBytes, out.stream.get()); };
  const auto to_gpu = [&] { driver().to_device(target, in.host.get(), kBytes, in.stream.get()); };
  const auto both_ways = [&] {
    to_host();
    to_gpu();
  };
  const auto within = [&] { driver().within_device(target, source, kBytes, in.stream.get()); };
  send_record({{"to_host", rate(out, in, kCopies, to_host)},
               {"to_gpu", rate(out, in, kCopies, to_gpu)},
               {"both_ways", rate(out, in, kCopies, both_ways)},
               {"within_gpu", rate(out, in, kCopiesWithinGpu, within)}});
}

}  // namespace accl::bench
