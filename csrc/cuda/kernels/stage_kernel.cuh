#pragma once

#include "plan_kernel.cuh"
#include "relay_kernel.cuh"
#include "stage_kernel.h"

// See stage_kernel.h.
namespace accl::cuda {

struct StageMemory {
  ListHead list;
  bool stops;
};

// One block's part in a call. All of its threads call each method.
class Stage {
 public:
  __device__ Stage(const StageArguments& arguments, StageMemory& memory)
      : arguments_(arguments),
        memory_(memory),
        flags_(*reinterpret_cast<SyncFlags*>(arguments.sync_flags)) {
    if (threadIdx.x != 0) return;
    spin([&] { return flags_.blocks[blockIdx.x].allowed == 0; });
    flags_.arrived[blockIdx.x] = arguments.call;
  }

  static __device__ unsigned blocks() { return gridDim.x / 2; }
  static __device__ unsigned block() { return blockIdx.x % blocks(); }
  static __device__ bool comes_in() { return blockIdx.x >= blocks(); }

  // Waits for the slice's list, and runs its copies. Returns false if the CPU has ended the call.
  __device__ bool copy(std::uint32_t slice) {
    if (threadIdx.x == 0) {
      volatile std::uint32_t& flag = flags_.blocks[blockIdx.x].allowed;
      if (allowed_ <= slice) spin([&] { return (allowed_ = flag) > slice; });
      memory_.stops = allowed_ % kStop <= slice;
    }
    __syncthreads();
    if (memory_.stops) {
      publish(kStop + slice);
      return false;
    }
    const std::uint64_t place = (comes_in() ? kStageLists : 0) + slice % kStageLists;
    const std::uint64_t list = arguments_.lists + place * arguments_.list_bytes;
    const ListHead& head =
        reinterpret_cast<const ListHeads*>(arguments_.heads)->of[blockIdx.x][slice % kStageLists];
    fetch(&memory_.list, reinterpret_cast<std::uint64_t>(&head), sizeof head);
    const auto count = static_cast<unsigned>(memory_.list.header.copies);
    for (unsigned index = 0; index < count; ++index) {
      if (index != 0 && index % kHeadCopies == 0) {
        __syncthreads();
        fetch(memory_.list.copies, list + sizeof(StageHeader) + index * sizeof(RelayCopy),
              sizeof memory_.list.copies);
      }
      run(memory_.list.copies[index % kHeadCopies]);
    }
    return true;
  }

  __device__ void publish(std::uint32_t slices) const {
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence_system();
    (comes_in() ? flags_.copied_in : flags_.copied_out)[block()] = slices;
  }

 private:
  // The bound is for a CPU side that has stopped, and ends in a fault, never in a wrong result.
  template <typename Ready>
  __device__ void spin(const Ready& ready) const {
    const std::uint64_t start = now_ns();
    while (!ready()) {
      if (now_ns() > start + arguments_.timeout_ns) __trap();
    }
    __threadfence_system();
  }

  static __device__ void fetch(void* target, std::uint64_t source, unsigned bytes) {
    for (unsigned i = threadIdx.x; i < bytes / sizeof(std::uint64_t); i += blockDim.x) {
      static_cast<std::uint64_t*>(target)[i] =
          __ldcv(reinterpret_cast<const std::uint64_t*>(source) + i);
    }
    __syncthreads();
  }

  // Tiles are dealt to the warps of this direction in turn, and the turn carries over from one copy
  // to the next, so that small ones wait for the bus together.
  __device__ void run(const RelayCopy& copy) {
    constexpr unsigned kTile = kLoadsInFlight * kWarp * sizeof(uint4);
    const unsigned warps = blocks() * (kStageThreads / kWarp);
    const unsigned warp = threadIdx.x / kWarp * blocks() + block();
    const auto bytes = static_cast<unsigned>(copy.bytes);
    for (unsigned at = (warp + warps - turn_) % warps * kTile; at < bytes; at += warps * kTile) {
      copy_or_fold({copy.target + at, copy.source + at, min(kTile, bytes - at)}, arguments_.addend,
                   comes_in(), threadIdx.x % kWarp, kWarp);
    }
    turn_ = (turn_ + (bytes + kTile - 1) / kTile) % warps;
  }

  const StageArguments& arguments_;
  StageMemory& memory_;
  volatile SyncFlags& flags_;
  std::uint32_t allowed_ = 0;  // The first thread's.
  unsigned turn_ = 0;
};

extern "C" __global__ void __launch_bounds__(kStageThreads, 2)
    accl_stage(const __grid_constant__ StageArguments arguments) {
  __shared__ StageMemory memory;
  Stage stage(arguments, memory);
  for (std::uint32_t slice = 0; slice < arguments.slices && stage.copy(slice); ++slice)
    stage.publish(slice + 1);
}

// To the peers' blocks, each slice is a call of its own.
extern "C" __global__ void __launch_bounds__(kStageThreads, 1)
    accl_stage_plan(const __grid_constant__ StagePlanArguments arguments) {
  static_assert(kStageThreads == kPlanThreads);
  __shared__ StageMemory memory;
  __shared__ BlockMemory plan_memory;
  Stage stage(arguments.stage, memory);
  const unsigned bank = Stage::comes_in() ? 1 : 0;
  Pass pass = bank == 0 ? arguments.plan.pass : arguments.plan.registered;
  for (std::uint32_t slice = 0; slice < arguments.stage.slices && stage.copy(slice); ++slice) {
    Handshake handshake(arguments.plan, bank, Stage::block());
    if (pass.end != 0 && !handshake.has_given_up()) {
      pass.offset = memory.list.header.offset;
      pass.last_chunk_bytes = memory.list.header.chunk_bytes;
      // This places the blocks' slots, which must not move while other blocks are a slice behind.
      if (slice == 0) pass.chunk_bytes = pass.last_chunk_bytes;
      const Column column{Stage::block(), Stage::blocks(), memory.list.header.slot_offset,
                          bank * arguments.bank_bytes};
      handshake.greet(false);
      handshake.end(Interpreter(arguments.plan, pass, column, plan_memory).run(handshake));
    }
    stage.publish(slice + 1);
  }
}

}  // namespace accl::cuda
