#include "runtime/device/packet_calls.h"

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/lowering.h"
#include "plan/packets.h"

namespace accl::runtime {
namespace {

static_assert(plan::kPacketHeaderBytes == std::size_t{cuda::kHeaderLines} * cuda::kLineBytes &&
              plan::kPacketTileBytes == cuda::kTileBytes);

cuda::ListedBlock listed(std::span<std::byte> block) {
  return {reinterpret_cast<std::uint64_t>(block.data()), block.size()};
}

bool has_lists(const Call& call) {
  return !call.input.listed().empty() || !call.output.listed().empty();
}

// Even an empty call has a tile, whose warp sends its header.
std::size_t tiles_for(std::size_t bytes) {
  return std::max<std::size_t>(1, divide_up(bytes, cuda::kTileBytes));
}

std::size_t lines_for(std::size_t bytes) {
  return cuda::kHeaderLines + (tiles_for(bytes) * cuda::kTileLines);
}

}  // namespace

PacketCalls::PacketCalls(const Membership& members, const plan::Topology& topology,
                         const GroupChannel& group, const PeerAccess* access)
    : members_(members),
      channel_(*group.channel),
      ring_bytes_(plan::packet_ring_bytes(topology, group.is_large)),
      room_(topology.packet_room()),
      most_pair_bytes_(plan::packet_room_for_pairs(topology)) {
  arguments_.launch = {.state = channel_.flags_address() + offsetof(cuda::SyncFlags, kernel_state),
                       .first_flag = static_cast<std::uint32_t>(hash_of(members.id())),
                       .ring_lines = static_cast<std::uint32_t>(ring_bytes_ / cuda::kLineBytes),
                       .place = static_cast<std::uint8_t>(members.rank()),
                       .ranks = static_cast<std::uint8_t>(members.size())};
  if (topology.fabrics().empty()) {
    cuda::PacketLaunch launch = arguments_.launch;
    launch.state = reinterpret_cast<std::uint64_t>(&channel_.flags().kernel_state);
    launch.lines = lines_for(most_pair_bytes_);
    launch.most_bytes = most_pair_bytes_;
    place_host_rings(launch, listed(channel_.packet_rings()).address);
    cpu_end_ = std::make_shared<HostPackets>(launch, members.id());
  }
  if (access == nullptr) return;  // One block needs no atomics, which host memory may lack.
  arguments_.launch.state = access->arguments.state;
  most_blocks_ = access->most_blocks;
  if (plan::are_packets_on_gpus(topology)) {
    place_rings(arguments_.launch,
                [&](int place) { return *access->bases[place] + access->layout.packets(); });
  }
}

void PacketCalls::place_rings(cuda::PacketLaunch& launch,
                              const std::function<std::uint64_t(int)>& inboxes_of) const {
  const int ranks = members_.size();
  const int own = members_.rank();
  launch.inboxes = inboxes_of(own);
  for (int place = 0; place < ranks; ++place)
    launch.outboxes[place] = inboxes_of(place) + ((own + ranks - place - 1) % ranks * ring_bytes_);
}

void PacketCalls::place_host_rings(cuda::PacketLaunch& launch, std::uint64_t start) const {
  place_rings(launch,
              [&](int place) { return start + (ring_bytes_ * place * (members_.size() - 1)); });
}

const cuda::Hop& PacketCalls::hop_of(const plan::Plan& plan) {
  const auto [entry, is_new] = hops_.try_emplace(&plan);
  if (is_new) entry->second = cuda::lower_to_hop(plan, members_.rank());
  return entry->second;
}

PacketCalls::Footprint PacketCalls::footprint_of(const Call& call, const cuda::Hop& hop) const {
  const auto range = [&](const BlockList& blocks, bool has_one_each) {
    const auto [address, bytes] = listed(blocks[0]);
    return Range(address, address + (bytes * (has_one_each ? members_.size() : 1)));
  };
  return {range(call.input, hop.has_input_for_each), range(call.output, hop.has_output_for_each)};
}

// The same on all ranks, which in an all_to_all do not know each other's sizes.
std::size_t PacketCalls::lines_of(const Call& call) const {
  return lines_for(call.uneven() ? most_pair_bytes_ : call.block_bytes);
}

bool PacketCalls::has_room_for(const Call& call, const plan::Plan& plan) {
  if (footprints_.empty()) return true;
  const cuda::PacketLaunch& launch = arguments_.launch;
  if (launch.is_listed || has_lists(call) || footprints_.size() == cuda::kMostFusedCalls ||
      launch.lines + lines_of(call) > launch.ring_lines / 2) {
    return false;
  }
  const auto meet = [](Range one, Range other) {
    return one.first < other.second && other.first < one.second;
  };
  const Footprint own = footprint_of(call, hop_of(plan));
  return std::ranges::none_of(footprints_, [&](const Footprint& earlier) {
    return meet(own.read, earlier.written) || meet(own.written, earlier.written) ||
           meet(own.written, earlier.read);
  });
}

void PacketCalls::add(const Call& call, const plan::Plan& plan) {
  cuda::PacketLaunch& launch = arguments_.launch;
  if (footprints_.empty()) launch.lines = launch.tiles = 0;
  const cuda::Hop& hop = hop_of(plan);
  const Signature& signature = call.signature;
  const cuda::Arithmetic arithmetic = cuda::arithmetic_of(signature.type, signature.op);
  const bool averages = hop.reduces && signature.op == ReduceOp::kAverage;
  arguments_.calls[footprints_.size()] = {
      .input = listed(call.input[0]).address,
      .output = listed(call.output[0]).address,
      .block_bytes = call.block_bytes,
      .signature = hash_of(signature.hash(), members_.id()),
      .first_line = launch.lines,
      .first_tile = launch.tiles,
      .hop = hop,
      .element = arithmetic.element,
      .fold = arithmetic.fold,
      .divisor = static_cast<std::uint8_t>(averages ? members_.size() : 1)};
  launch.most_bytes = call.uneven() ? most_pair_bytes() : room_;
  launch.is_listed = has_lists(call);
  std::size_t longest = call.block_bytes <= launch.most_bytes ? call.block_bytes : 0;
  for (int peer = 0; launch.is_listed && peer < members_.size(); ++peer) {
    arguments_.lists.inputs[peer] = listed(call.input[hop.has_input_for_each ? peer : 0]);
    arguments_.lists.outputs[peer] = listed(call.output[hop.has_output_for_each ? peer : 0]);
    for (cuda::ListedBlock* block :
         {&arguments_.lists.inputs[peer], &arguments_.lists.outputs[peer]}) {
      if (!call.uneven()) block->bytes = call.block_bytes;  // Also where this rank has no buffer.
      if (block->bytes <= launch.most_bytes) longest = std::max<std::size_t>(longest, block->bytes);
    }
  }
  launch.lines += lines_of(call);
  launch.tiles += tiles_for(longest);
  footprints_.push_back(footprint_of(call, hop));
  launch.calls = footprints_.size();
}

void PacketCalls::finish(cuda::StreamLauncher& launcher, cuda::Program& program) {
  // Tiles for a peer that make another block worth the wait for it at the kernel's end.
  constexpr std::size_t kTilesPerBlock = 30;
  footprints_.clear();
  if (arguments_.launch.inboxes == 0)
    place_host_rings(arguments_.launch, channel_.pin_packets(launcher));
  const std::size_t tiles = arguments_.launch.tiles;
  const std::size_t wanted = divide_up(tiles * std::max(2, members_.size() - 1), kTilesPerBlock);
  program.packets = &arguments_;
  program.packet_blocks = std::min<std::size_t>({wanted, tiles, most_blocks_});
}

}  // namespace accl::runtime
