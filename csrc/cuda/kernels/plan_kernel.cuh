#pragma once

#include "cut_kernel.h"
#include "handshake.cuh"
#include "packet_kernel.cuh"
#include "tiles.cuh"

// The device executor: an interpreter for a plan's kernel steps. See plan_kernel.h.
namespace accl::cuda {

struct BlockMemory {
  // A wait empties the L1 cache, so a script that fits is read from here.
  alignas(Instruction) std::uint64_t script[1024];
  std::uint64_t addresses[kPlanThreads / kWarp][2 * kMostPeers];  // Of each warp's operands.
  std::uint64_t offers[2][kMostPeers];
};

inline __device__ std::uint64_t least(std::uint64_t a, std::uint64_t b) { return a < b ? a : b; }

// A block's share of a pass, and how far the pass's slots lie past those in the arguments.
struct Column {
  unsigned block;
  unsigned blocks;
  std::uint64_t host_offset;
  std::uint64_t gpu_offset;
};

class Interpreter {
 public:
  __device__ Interpreter(const PlanArguments& arguments, const Pass& pass, Column column,
                         BlockMemory& memory)
      : arguments_(arguments),
        pass_(pass),
        column_(column),
        memory_(memory),
        cell_bytes_(column_width(pass.chunk_bytes)) {}

  __device__ bool run(Handshake& handshake) {
    const Instruction* instructions = load_script();
    operands_ = reinterpret_cast<const Operand*>(instructions + pass_.instructions);
    // A peer that has not greeted may have left, and put its slots to another use.
    if (arguments_.pushes && !handshake.wait(0, 0)) return false;
    for (slice_ = 0; slice_ < pass_.slices; ++slice_) {
      const std::uint32_t start = slice_ * Handshake::kChannels;
      if (slice_ >= 1) handshake.retire(start);
      // Slices take two slots in turn.
      if (slice_ >= 2 && !handshake.wait(arguments_.peers, start - Handshake::kChannels))
        return false;
      offset_ = pass_.offset + slice_ * pass_.slice_bytes;
      chunk_bytes_ = slice_ + 1 == pass_.slices ? pass_.last_chunk_bytes : pass_.chunk_bytes;
      width_ = column_width(chunk_bytes_);
      for (std::uint32_t next = pass_.begin; next < pass_.end; ++next) {
        const Instruction instruction = instructions[next];
        const std::uint32_t progress = start + instruction.channel + 1;
        if (instruction.code == Code::kSignal) {
          if (!handshake.signal(progress)) return false;
        } else if (instruction.code == Code::kWait) {
          if (!handshake.wait(instruction.peers, progress)) return false;
        } else if (instruction.code == Code::kBarrier) {
          __syncthreads();
        } else {
          move(instruction);
        }
      }
    }
    return true;
  }

 private:
  __device__ std::uint64_t column_width(std::uint64_t chunk_bytes) const {
    const std::uint64_t units = (chunk_bytes + kColumnUnit - 1) / kColumnUnit;
    return std::uint64_t{(static_cast<unsigned>(units) + column_.blocks - 1) / column_.blocks} *
           kColumnUnit;
  }

  __device__ const Instruction* load_script() {
    const auto* script = reinterpret_cast<const std::uint64_t*>(pass_.script);
    if (pass_.words * sizeof(std::uint64_t) <= sizeof memory_.script) {
      for (unsigned i = threadIdx.x; i < pass_.words; i += blockDim.x)
        memory_.script[i] = script[i];
      __syncthreads();
      script = memory_.script;
    }
    return reinterpret_cast<const Instruction*>(script);
  }

  static __device__ std::uint64_t start_of(const Side& side, unsigned block) {
    if (side.list == 0) return side.address + block * side.stride;
    return reinterpret_cast<const ListedBlock*>(side.list)[block].address;
  }

  __device__ std::uint64_t address(Operand operand, std::uint32_t step,
                                   std::uint64_t column) const {
    const std::uint64_t chunk = operand.chunk + step;
    const std::uint64_t within = chunk * chunk_bytes_ + column;
    switch (operand.where) {
      case Where::kInput:
        return start_of(arguments_.input, operand.block) + offset_ + within;
      case Where::kOutput:
        return start_of(arguments_.output, operand.block) + offset_ + within;
      case Where::kPeerInput:
      case Where::kPeerOutput:
        return memory_.offers[operand.where == Where::kPeerOutput][operand.place] +
               operand.block * arguments_.block_bytes + offset_ + within;
      case Where::kHostSlot:
        return arguments_.host_slots[operand.place] + column_.host_offset + within;
      case Where::kGpuSlot:
        break;
    }
    const std::uint64_t slot = 2 * column_.block + slice_ % 2;
    return arguments_.gpu_slots[operand.place] + column_.gpu_offset +
           (slot * pass_.cells + chunk) * cell_bytes_;
  }

  // Tiles are dealt to the warps in turn, and the turn carries over from one instruction to the
  // next, so that small ones run side by side.
  __device__ void move(const Instruction& instruction) {
    const Operand* operands = operands_ + instruction.first_operand;
    const Operand extent = operands[0];
    const std::uint32_t tile_bytes =
        (instruction.code == Code::kCopy ? kCopyWords : kReduceWords) * kWarp * kWord;
    std::uint64_t block_bytes = arguments_.block_bytes;
    std::uint64_t width = width_;
    if (arguments_.uneven) {
      block_bytes = bytes_of(extent.where == Where::kInput ? arguments_.input : arguments_.output,
                             extent.block);
      if (block_bytes <= offset_ || block_bytes <= arguments_.packet_bytes) return;
      width = column_width(least(chunk_bytes_, block_bytes - offset_));
      if (width < kLeastColumnBytes) width = least(kLeastColumnBytes, cell_bytes_);
    }
    const std::uint64_t column = column_.block * width;
    if (column >= chunk_bytes_) return;

    const unsigned warps = blockDim.x / kWarp;
    for (std::uint32_t step = 0; step < instruction.chunks; ++step) {
      const std::uint64_t begin = offset_ + (extent.chunk + step) * chunk_bytes_ + column;
      if (begin >= block_bytes) return;
      const auto bytes = static_cast<std::uint32_t>(
          least(least(width, chunk_bytes_ - column), block_bytes - begin));
      const unsigned first_tile = (threadIdx.x / kWarp - turn_) & (warps - 1);
      turn_ += (bytes + tile_bytes - 1) / tile_bytes;
      if (first_tile * tile_bytes >= bytes) continue;

      std::uint64_t* addresses = memory_.addresses[threadIdx.x / kWarp];
      bool aligned = true;
      __syncwarp();
      for (unsigned i = threadIdx.x % kWarp; i < instruction.sources + instruction.targets;
           i += kWarp) {
        addresses[i] = address(operands[1 + i], step, column);
        aligned &= addresses[i] % kWord == 0;
      }
      __syncwarp();
      const std::uint32_t whole = __all_sync(~0U, aligned) ? bytes / kWord * kWord : 0;
      for (std::uint32_t at = first_tile * tile_bytes; at < bytes; at += warps * tile_bytes) {
        const std::uint32_t end = min(at + tile_bytes, bytes);
        if (at < whole)
          run_tile<true>({addresses, instruction, at, min(end, whole)}, arguments_.arithmetic);
        if (end > whole)
          run_tile<false>({addresses, instruction, max(at, whole), end}, arguments_.arithmetic);
      }
    }
  }

  const PlanArguments& arguments_;
  const Pass& pass_;
  const Column column_;
  BlockMemory& memory_;
  const Operand* operands_ = nullptr;
  std::uint64_t cell_bytes_;
  std::uint32_t slice_ = 0;
  std::uint64_t offset_ = 0;
  std::uint64_t chunk_bytes_ = 0;
  std::uint64_t width_ = 0;
  unsigned turn_ = 0;
};

// All of a block's threads call it. It returns false only after an abort.
inline __device__ bool are_counts_accepted(const PlanArguments& arguments) {
  const volatile Refusal& refusal = *reinterpret_cast<const Refusal*>(arguments.refusal);
  const auto is_accepted = [&] { return refusal.reason == BadCounts::kNone; };
  return __syncthreads_and(threadIdx.x != 0 || spin_until(arguments, true, is_accepted)) != 0;
}

extern "C" __global__ void __launch_bounds__(kPlanThreads, 1)
    accl_plan(const __grid_constant__ LoneArguments all) {
  __shared__ BlockMemory memory;
  __shared__ Start shared;
  const PlanArguments& arguments = all.plan;
  const bool logs = arguments.call != 0 && threadIdx.x == blockDim.x - 1;
  const bool has_packets = arguments.packet_bytes != 0;
  Handshake handshake(arguments, 0, blockIdx.x);
  const Start start = read_start(arguments, shared);
  if (logs && blockIdx.x == 0) log_start(arguments, start.logged);
  bool sound = !start.has_lost_a_call && !handshake.has_given_up();
  if (arguments.refusal != 0 && !are_counts_accepted(arguments)) sound = false;
  const bool offers = arguments.registered.slices != 0;
  if (sound) handshake.greet(offers);
  if (sound && has_packets && blockIdx.x == 0) {
    sound =
        exchange_packets<false>(all.launch, &all.call, all.launch.is_listed ? &all.lists : nullptr,
                                start, 1, blockDim.x / kWarp);
  }
  bool registered = false;
  sound = sound && (!offers || handshake.hear_offers(memory.offers, registered));
  const Pass& pass = registered ? arguments.registered : arguments.pass;
  const Column column{blockIdx.x, arguments.columns != 0 ? arguments.columns : gridDim.x, 0, 0};
  sound = handshake.end(sound && Interpreter(arguments, pass, column, memory).run(handshake));
  __syncthreads();
  if (!logs) return;
  if (!sound) state_of(arguments).has_given_up = 1;
  if (!is_last_block(arguments)) return;
  if (has_packets) move_along_rings(all.launch, start);
  log_end(arguments, start.logged);
}

extern "C" __global__ void accl_store(const __grid_constant__ StoreArguments arguments) {
  const auto* source = reinterpret_cast<const volatile std::uint64_t*>(arguments.source);
  for (unsigned i = threadIdx.x; i < arguments.count; i += blockDim.x) {
    // Not one conditional expression: that makes the read of an argument volatile, which faults.
    std::uint64_t word = arguments.words[i];
    if (source != nullptr) word = source[i];
    reinterpret_cast<std::uint64_t*>(arguments.target)[i] = word;
  }
}

}  // namespace accl::cuda
