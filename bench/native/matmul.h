#pragma once

#include <functional>
#include <string>

#include "cuda_driver.h"

namespace accl::bench {

// cuBLAS's product of two square float16 matrices, run over and over on a stream of its own.
class Matmul {
 public:
  Matmul(const std::string& cublas, int gpu);

  // Products a second, for as long as `meanwhile` runs on the calling thread.
  double rate_during(const std::function<void()>& meanwhile);
  double rate_alone();

 private:
  void run_batch();

  int gpu_;
  void* multiply_ = nullptr;
  cuda::Handle handle_ = nullptr;
  cuda::Owned stream_;
  cuda::Owned matrices_;
};

}  // namespace accl::bench
