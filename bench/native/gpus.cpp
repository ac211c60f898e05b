#include "gpus.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "cuda_driver.h"
#include "record.h"

namespace accl::bench {
namespace {

using cuda::driver;

constexpr std::size_t kBytes = std::size_t{128} << 20;
constexpr int kCopies = 4;
constexpr int kRepeats = 5;

struct Lane {
  cuda::Owned host = cuda::pinned_memory(kBytes);
  cuda::Owned device = cuda::device_memory(kBytes);
  cuda::Owned stream = cuda::make_stream();
};

// The rate of each lane in use. A limit is the best repeat, not the median.
double rate(const Lane* out, const Lane* in) {
  double best = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    for (int copy = 0; copy < kCopies; ++copy) {
      if (out != nullptr) {
        driver().to_host(out->host.get(), cuda::address(out->device.get()), kBytes,
                         out->stream.get());
      }
      if (in != nullptr) {
        driver().to_device(cuda::address(in->device.get()), in->host.get(), kBytes,
                           in->stream.get());
      }
    }
    for (const Lane* lane : {out, in}) {
      if (lane != nullptr) driver().synchronize(lane->stream.get());
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, kCopies * kBytes / elapsed.count());
  }
  return best;
}

}  // namespace

void list_gpus() {
  int count = 0;
  driver().device_count(&count);
  for (int gpu = 0; gpu < count; ++gpu) Record().add("gpu", cuda::gpu_name(gpu)).send();
}

void measure_pcie() {
  cuda::use_gpu(0);
  const Lane out;
  const Lane in;
  std::memset(in.host.get(), 1, kBytes);
  Record()
      .add("to_host", rate(&out, nullptr))
      .add("to_gpu", rate(nullptr, &in))
      .add("both_ways", rate(&out, &in))
      .send();
}

}  // namespace accl::bench
