#pragma once

#include "lone_kernel.cuh"
#include "packet_kernel.h"
#include "tiles.cuh"

// See packet_kernel.h.
namespace accl::cuda {

// One thread's part in one tile of a call: 16 bytes of each block, and for the first tile's first
// threads, the header that goes to one peer.
class PacketTile {
 public:
  // `lists` is null unless the launch is listed.
  __device__ PacketTile(const PacketLaunch& launch, const PacketCall& call,
                        const PacketLists* lists, RingPosition start, unsigned tile)
      : launch_(launch),
        call_(call),
        lists_(lists),
        offset_(tile * kTileBytes + lane() * kWord),
        header_(launch.line_at(start, call.first_line)),
        low_(launch.line_at(start, call.first_line + data_line(tile, lane(), false))),
        high_(launch.line_at(start, call.first_line + data_line(tile, lane(), true))),
        has_header_(tile == 0 && lane() < launch.ranks && lane() != launch.place) {}

  __device__ void send() const {
    if (has_header_) {
      const std::uint64_t header = header_for(input(lane()));
      write(lane(), header_, header, header >> 32);
    }
    const bool is_one_for_all = !call_.hop.has_input_for_each;
    uint4 word{};
    if (is_one_for_all && call_.hop.to != 0) word = load(input(launch_.place));
    for (unsigned step = 1; step < launch_.ranks; ++step) {
      const unsigned peer = launch_.wrapped(launch_.place + step);
      if ((call_.hop.to >> peer & 1) == 0 || !is_inside(input(peer))) continue;
      if (!is_one_for_all) word = load(input(peer));
      write(peer, low_, word.x, word.y);
      write(peer, high_, word.z, word.w);
    }
  }

  // Returns false after an abort.
  template <bool kMayReduce>
  __device__ bool receive() const {
    // Asked for now, so that it arrives beside the data.
    uint4 header = has_header_ ? load_fresh(launch_.inbox(lane()) + header_.offset) : uint4{};
    bool sound = true;
    if (!kMayReduce || !call_.hop.reduces) {
      sound = for_each_word([&](unsigned peer, uint4 word) { store(output(peer), word); });
    } else if (call_.hop.from != 0 && is_inside(output(0))) {
      with_format(call_.element, [&](auto format) { sound = reduce<decltype(format)>(); });
    }
    if (!has_header_ || !sound) return sound;
    // A peer in another call never sends what is expected. The CPU finds out why, and aborts.
    const std::uint64_t expected = header_for(output(lane()));
    return poll([&] {
      if (has_come(header, header_) && (header.x | std::uint64_t{header.z} << 32) == expected)
        return true;
      header = load_fresh(launch_.inbox(lane()) + header_.offset);
      return false;
    });
  }

 private:
  static __device__ unsigned lane() { return threadIdx.x % kWarp; }
  static __device__ bool has_come(uint4 found, PacketLine line) {
    return found.y == line.flag && found.w == line.flag;
  }

  __device__ void write(unsigned peer, PacketLine line, unsigned first, unsigned second) const {
    store_line(launch_.outboxes[peer] + line.offset, {first, line.flag, second, line.flag});
  }

  __device__ ListedBlock input(unsigned peer) const {
    if (lists_ != nullptr) return lists_->inputs[peer];
    return {call_.input + (call_.hop.has_input_for_each ? peer * call_.block_bytes : 0),
            call_.block_bytes};
  }
  __device__ ListedBlock output(unsigned peer) const {
    if (lists_ != nullptr) return lists_->outputs[peer];
    return {call_.output + (call_.hop.has_output_for_each ? peer * call_.block_bytes : 0),
            call_.block_bytes};
  }
  __device__ std::uint64_t header_for(ListedBlock block) const {
    return packet_header(call_.signature, block.bytes);
  }

  __device__ bool is_inside(ListedBlock block) const {
    return offset_ < block.bytes && block.bytes <= launch_.most_bytes;
  }
  __device__ uint4 load(ListedBlock block) const {
    if (!is_inside(block)) return {};
    return load_up_to(block.address + offset_, static_cast<unsigned>(block.bytes) - offset_);
  }
  __device__ void store(ListedBlock block, uint4 word) const {
    store_up_to(block.address + offset_, static_cast<unsigned>(block.bytes) - offset_, word);
  }

  // Thousands of threads may be waiting for a late peer, and must then leave the bus to others.
  template <typename Ready>
  __device__ bool poll(const Ready& ready) const {
    constexpr unsigned kEagerPolls = 64;
    unsigned polls = 0;
    return spin_until(launch_, true, [&] {
      if (ready()) return true;
      back_off(++polls > kEagerPolls ? 1000 : 0);
      return false;
    });
  }

  // Calls `take` with the word of each rank that has one for this thread, in their order. Several
  // are polled at once.
  template <typename Take>
  __device__ bool for_each_word(const Take& take) const {
    const uint4 own =
        (call_.hop.from >> launch_.place & 1) != 0 ? load(input(launch_.place)) : uint4{};
    for (unsigned first = 0; first < launch_.ranks; first += kSourcesAtOnce) {
      unsigned due = 0;
#pragma unroll
      for (unsigned i = 0; i < kSourcesAtOnce; ++i) {
        if ((call_.hop.from >> (first + i) & 1) != 0 && is_inside(output(first + i)))
          due |= 1U << i;
      }
      uint4 low[kSourcesAtOnce] = {};
      uint4 high[kSourcesAtOnce] = {};
      unsigned missing = due & ~((1U << launch_.place) >> first);
      const bool sound = poll([&] {
#pragma unroll
        for (unsigned i = 0; i < kSourcesAtOnce; ++i) {
          if ((missing >> i & 1) == 0) continue;
          low[i] = load_fresh(launch_.inbox(first + i) + low_.offset);
          high[i] = load_fresh(launch_.inbox(first + i) + high_.offset);
        }
#pragma unroll
        for (unsigned i = 0; i < kSourcesAtOnce; ++i) {
          if (has_come(low[i], low_) && has_come(high[i], high_)) missing &= ~(1U << i);
        }
        return missing == 0;
      });
      if (!sound) return false;
#pragma unroll
      for (unsigned i = 0; i < kSourcesAtOnce; ++i) {
        if ((due >> i & 1) == 0) continue;
        take(first + i,
             first + i == launch_.place ? own : uint4{low[i].x, low[i].z, high[i].x, high[i].z});
      }
    }
    return true;
  }

  template <typename Format>
  __device__ bool reduce() const {
    const Fold fold = call_.fold;
    Lanes<Format> total{};
    const bool sound = for_each_word([&](unsigned peer, uint4 word) {
      if (peer == 0) {
        total.start(word);
      } else {
        total.fold_in(fold, word);
      }
    });
    if (sound) store(output(0), total.divided_by(call_.divisor));
    return sound;
  }

  const PacketLaunch& launch_;
  const PacketCall& call_;
  const PacketLists* lists_;
  std::uint32_t offset_;
  PacketLine header_;
  PacketLine low_;
  PacketLine high_;
  bool has_header_;
};

// The first `warps` of the first `blocks` take the tiles in turn. All is sent before anything is
// awaited. All of a block's threads call it, and it returns false after an abort.
template <bool kMayReduce>
__device__ __forceinline__ bool exchange_packets(const PacketLaunch& launch,
                                                 const PacketCall* calls, const PacketLists* lists,
                                                 const Start& start, unsigned blocks,
                                                 unsigned warps) {
  const auto for_each_tile = [&](const auto& visit) {
    unsigned call = 0;
    for (unsigned tile = threadIdx.x / kWarp * blocks + blockIdx.x; tile < launch.tiles;
         tile += warps * blocks) {
      while (call + 1 < launch.calls && tile >= calls[call + 1].first_tile) ++call;
      visit(PacketTile(launch, calls[call], lists, {start.line, start.lap},
                       tile - calls[call].first_tile));
    }
  };
  bool sound = true;
  if (threadIdx.x / kWarp < warps) {
    for_each_tile([](const PacketTile& tile) { tile.send(); });
    for_each_tile([&](const PacketTile& tile) { sound = sound && tile.receive<kMayReduce>(); });
  }
  return __syncthreads_and(sound) != 0;
}

// For one thread of the last block.
inline __device__ void move_along_rings(const PacketLaunch& launch, const Start& start) {
  const RingPosition next = launch.after({start.line, start.lap}, launch.lines);
  state_of(launch).line = next.line;
  if (next.lap != start.lap) state_of(launch).lap = next.lap;
}

// A block's last warp keeps the log.
__device__ __forceinline__ void run_packets(const PacketLaunch& launch, const PacketCall* calls,
                                            const PacketLists* lists, Start& shared) {
  const Start start = read_start(launch, shared);
  const bool logs = threadIdx.x == blockDim.x - 1;
  if (logs && blockIdx.x == 0) log_start(launch, start.logged);
  const bool sound =
      !start.has_lost_a_call &&
      exchange_packets<true>(launch, calls, lists, start, gridDim.x, blockDim.x / kWarp - 1);
  if (!logs) return;
  if (!sound) state_of(launch).has_given_up = 1;
  if (!is_last_block(launch)) return;
  move_along_rings(launch, start);
  log_end(launch, start.logged);
}

extern "C" __global__ void __launch_bounds__(kPacketThreads, 1)
    accl_packets(const __grid_constant__ ShortPacketArguments arguments) {
  __shared__ Start shared;
  run_packets(arguments.launch, &arguments.call, nullptr, shared);
}

extern "C" __global__ void __launch_bounds__(kPacketThreads, 1)
    accl_long_packets(const __grid_constant__ PacketArguments arguments) {
  __shared__ Start shared;
  run_packets(arguments.launch, arguments.calls,
              arguments.launch.is_listed ? &arguments.lists : nullptr, shared);
}

}  // namespace accl::cuda
