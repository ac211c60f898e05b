#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "context.h"
#include "fiber.h"
#include "gpu_thread.h"

namespace sim {

using Random = std::minstd_rand;

struct Launch {
  const Kernel* kernel = nullptr;
  unsigned blocks = 0;
  unsigned threads = 0;
  std::vector<std::byte> arguments;
};

// A thread block that is resident on a GPU.
class Block {
 public:
  Block(Context& context, std::shared_ptr<const Launch> launch, unsigned index);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  // Runs warps in a random order, each as far ahead of the others as it can get, and sometimes
  // stops early. Returns false if all that they did was to spin.
  bool step(Random& random);
  bool has_ended() const { return live_ == 0; }

  // For the running thread. gpu_thread.h describes them.
  Position position() const { return {thread_, launch_->threads, index_, launch_->blocks}; }
  bool sync_threads(unsigned barrier, unsigned count, bool vote);
  bool sync_warp(bool vote);
  void spin();
  void poll(const void* word);
  [[noreturn]] void fault(CUresult result, const std::string& what);
  void check_access(Access access, std::uintptr_t address, std::size_t bytes,
                    std::size_t alignment);

 private:
  static constexpr unsigned kLanes = 32;
  static constexpr unsigned kMostWarps = 32;
  static constexpr unsigned kBarriers = 16;
  using Lanes = std::uint32_t;  // A bit for each thread of a warp.

  struct Thread {
    std::unique_ptr<Fiber> fiber;
    const void* polled = nullptr;
  };
  struct Warp {
    Lanes live = 0;
    Lanes ready = 0;
    Lanes spinning = 0;
    Lanes synced = 0;
    bool vote = true;
    bool outcome = true;  // Of the last vote that each of its threads waited for.
  };
  struct Barrier {
    std::array<Lanes, kMostWarps> waiting{};
    unsigned arrived = 0;
    bool vote = true;
  };

  static void run_thread();
  void run_warp(unsigned number, unsigned shuffle);
  void release(Barrier& barrier);
  static void release(Warp& warp);
  void check_global_access(Access access, std::uintptr_t address, std::size_t bytes,
                           std::size_t alignment);
  Warp& warp() { return warps_[thread_ / kLanes]; }
  Lanes lane() const { return Lanes{1} << thread_ % kLanes; }

  Context& context_;
  std::shared_ptr<const Launch> launch_;
  unsigned index_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::array<Barrier, kBarriers> barriers_{};
  std::vector<std::byte> shared_memory_;
  unsigned live_;
  unsigned thread_ = 0;  // That is running.
  Fiber* fiber_ = nullptr;
  bool progressed_ = false;
};

}  // namespace sim
