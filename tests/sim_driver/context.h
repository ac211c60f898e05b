#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "api.h"

namespace sim {

struct Op;

// Streams share these. A queue starts its work in order, so whatever waits holds up all behind it.
struct HardwareQueue {
  std::deque<std::shared_ptr<Op>> ops;
  bool lags = false;  // For now, its work runs only when nothing else can.
};

// A device's primary context, which is the only kind.
struct Context {
  static Context& of(CUdevice device);
  static std::vector<Context>& all();
  // The calling thread's. Refuses the call if there is none, or if it has faulted.
  static Context& current();
  static std::vector<Context*>& stack();

  // As on a GPU, all its pending work is dropped, and every later call fails.
  void fault(CUresult result, const std::string& reason);
  const Context& checked() const;
  HardwareQueue& next_queue() { return queues[queues_given++ % queues.size()]; }

  CUdevice device = 0;
  int gpu = 0;
  std::set<const Context*> peers;  // Whose memory its kernels may touch.
  std::vector<HardwareQueue> queues;
  std::size_t queues_given = 0;
  int free_multiprocessors = 0;
  CUresult error = CUDA_SUCCESS;
};

}  // namespace sim
