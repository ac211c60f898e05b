#pragma once

#include <cstddef>
#include <cstdint>

#include "abi.h"

// The little that the adapter asks of NVIDIA's driver, which it loads at run time.
namespace accl::nccl::gpu {

// Zero without a driver.
int count();
// The calling thread's GPU, which is 0 until it picks one. kHostMemory if there is none.
int current();
// Its number in nvidia-smi, which CUDA_VISIBLE_DEVICES does not change. -1 if NVML does not say.
int nvml_index(int device);

struct Memory {
  enum class Kind : std::uint8_t {
    kHost,       // CUDA does not know it.
    kDevice,     // On the GPU `device`.
    kReachable,  // Pinned or managed: any GPU can use it.
  };

  Kind kind = Kind::kHost;
  int device = 0;
};

Memory locate(const void* pointer);
// Whether the GPU's kernels can use any host memory, as with HMM or ATS.
bool reaches_pageable(int device);

void* allocate(int device, std::size_t bytes);
void release(int device, void* memory);

// cudaStreamPerThread, which means another stream on each thread.
bool is_per_thread(Stream stream);
bool is_capturing(int device, Stream stream);
void synchronize(int device, Stream stream);
// Blocks until the stream has run, and copies from the GPU.
void read_after(int device, Stream stream, void* target, const void* source, std::size_t bytes);

// A stream and an event on one GPU, each made when first needed.
class Detour {
 public:
  explicit Detour(int device) : device_(device) {}
  Detour(const Detour&) = delete;
  Detour& operator=(const Detour&) = delete;
  ~Detour();

  Stream stream();
  // Makes `later` wait for what `earlier` holds now. A capture spreads the same way.
  void order(Stream earlier, Stream later);

 private:
  int device_;
  Stream stream_ = nullptr;
  void* event_ = nullptr;
};

}  // namespace accl::nccl::gpu
