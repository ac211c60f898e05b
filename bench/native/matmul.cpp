#include "matmul.h"

#include <dlfcn.h>

#include <chrono>
#include <future>
#include <stdexcept>
#include <stop_token>
#include <thread>

namespace accl::bench {
namespace {

constexpr int kSide = 8192;
constexpr std::size_t kMatrixBytes = std::size_t{2} * kSide * kSide;
constexpr int kProductsInBatch = 4;

// cuBLAS's own numbers.
constexpr int kNotTransposed = 0;
constexpr int kHalf = 2;
constexpr int kComputeInFloat = 68;
constexpr int kDefaultAlgorithm = -1;
using Multiply = int (*)(cuda::Handle, int, int, int, int, int, const void*, const void*, int, int,
                         const void*, int, int, const void*, void*, int, int, int, int);

void check_cublas(int status) {
  if (status != 0) throw std::runtime_error("cuBLAS failed with status " + std::to_string(status));
}

}  // namespace

Matmul::Matmul(const std::string& cublas, int gpu)
    : gpu_(gpu), stream_(cuda::make_stream()), matrices_(cuda::device_memory(3 * kMatrixBytes)) {
  void* library = dlopen(cublas.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto find = [&](const char* name) {
    void* found = library != nullptr ? dlsym(library, name) : nullptr;
    if (found == nullptr) throw std::runtime_error(std::string("cannot use cuBLAS: ") + dlerror());
    return found;
  };
  check_cublas(reinterpret_cast<int (*)(cuda::Handle*)>(find("cublasCreate_v2"))(&handle_));
  check_cublas(reinterpret_cast<int (*)(cuda::Handle, cuda::Handle)>(find("cublasSetStream_v2"))(
      handle_, stream_.get()));
  multiply_ = find("cublasGemmEx");
  // Equal elements draw little power, so the GPU's clock stays the same throughout.
  constexpr unsigned char kByte = 0x20;
  cuda::driver().set_bytes(cuda::address(matrices_.get()), kByte, 2 * kMatrixBytes, stream_.get());
  run_batch();
}

void Matmul::run_batch() {
  const float one = 1;
  const float zero = 0;
  auto* first = static_cast<std::byte*>(matrices_.get());
  for (int product = 0; product < kProductsInBatch; ++product) {
    check_cublas(reinterpret_cast<Multiply>(multiply_)(
        handle_, kNotTransposed, kNotTransposed, kSide, kSide, kSide, &one, first, kHalf, kSide,
        first + kMatrixBytes, kHalf, kSide, &zero, first + (2 * kMatrixBytes), kHalf, kSide,
        kComputeInFloat, kDefaultAlgorithm));
  }
  cuda::driver().synchronize(stream_.get());
}

double Matmul::rate_during(const std::function<void()>& meanwhile) {
  using Clock = std::chrono::steady_clock;
  std::stop_source over;
  std::future<double> rate = std::async(std::launch::async, [&] {
    cuda::use_gpu(gpu_);
    const Clock::time_point start = Clock::now();
    int products = 0;
    for (; products == 0 || !over.stop_requested(); products += kProductsInBatch) run_batch();
    return products / std::chrono::duration<double>(Clock::now() - start).count();
  });
  try {
    meanwhile();
  } catch (...) {
    over.request_stop();
    throw;
  }
  over.request_stop();
  return rate.get();
}

double Matmul::rate_alone() {
  return rate_during([] { std::this_thread::sleep_for(std::chrono::milliseconds(200)); });
}

}  // namespace accl::bench
