#include "runtime/exec/footprint.h"

#include <algorithm>
#include <map>

#include "runtime/core/peer_info.h"
#include "runtime/exec/agreement.h"
#include "runtime/exec/layout.h"
#include "transport/shm/shm_link.h"
#include "transport/tcp/tcp_link.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::runtime {
namespace {

struct PeerBytes {
  std::size_t sent = 0;
  std::size_t received = 0;
};

std::size_t table_bytes_for_each_rank() {
  // A PeerInfo's address, its host's and CPU's names, and why it has no RDMA.
  constexpr std::size_t kInfoHeap = 200;
  constexpr std::size_t kHashEntry = 40;
  constexpr std::size_t kTopologyEntry = 3 * sizeof(int);
  // The group and the monitor find ranks by their ids. The group and its two selectors each have a
  // topology, and the flight recorder has two waits and a number in the job.
  return sizeof(PeerInfo) + kInfoHeap + (2 * kHashEntry) + (3 * kTopologyEntry) +
         (2 * sizeof(std::int64_t)) + sizeof(int);
}

void count_links(const plan::Topology& topology, int rank, const std::map<int, PeerBytes>& peers,
                 Footprint& footprint) {
  const auto stripes = [](std::size_t bytes) {
    return bytes >= transport::Stripes::kFromBytes ? transport::Growth::kFirst : 0;
  };
  std::size_t outgoing = 0;
  std::size_t incoming = 0;
  for (const auto& [peer, bytes] : peers) {
    if (topology.host_of(peer) == topology.host_of(rank)) {
      if (bytes.sent != 0) footprint.link_bytes += transport::ShmLink::kMostRingBytes;
      continue;
    }
    ++footprint.peers;
    outgoing += stripes(bytes.sent);
    incoming += stripes(bytes.received);
  }
  constexpr std::size_t kMost = transport::TcpTransport::kMostDataConnections;
  footprint.connections = (2 * footprint.peers) +
                          static_cast<int>(std::min(outgoing, kMost) + std::min(incoming, kMost));
  footprint.link_bytes +=
      (footprint.peers * sizeof(transport::TcpLink)) +
      (footprint.connections * (sizeof(transport::TcpConnection) + transport::kMostNoteBytes));
}

}  // namespace

Footprint count_footprint(const plan::Topology& topology, int rank, const Call& call) {
  const plan::Plan& plan = *call.plan;
  Footprint footprint{.staging_bytes = ShmSegment::bytes_for(1),
                      .plan_bytes = (plan.steps.size() * sizeof(plan::Step)) +
                                    (plan.sources.size() * sizeof(plan::Ref)),
                      .table_bytes = topology.size() * table_bytes_for_each_rank()};
  if (plan.in_kernel) return footprint;

  const Staging staging = preferred_staging(topology, call);
  const plan::Slicing slicing = slicing_of(topology, call, staging);
  if (staging == Staging::kPool) footprint.staging_bytes += transport::Arena::kPoolBytes;
  if (staging == Staging::kDeviceRing) footprint.staging_bytes += call.ring_bytes;

  std::map<int, PeerBytes> peers;
  const std::size_t earlier = slicing.slices - 1;
  for (const plan::Step& step : plan.steps) {
    if (step.engine != plan::Engine::kNetwork) continue;
    const std::size_t in_last = slicing.slice(earlier).length(step.extent, call.block_bytes);
    const std::size_t messages = earlier + (in_last != 0 ? 1 : 0);
    if (messages == 0) continue;
    const bool sends = step.action == plan::Action::kSend;
    (sends ? peers[step.peer].sent : peers[step.peer].received) +=
        (earlier * step.extent.cells() * slicing.chunk_bytes) + in_last;
    if (sends) footprint.messages += messages;
    footprint.plan_bytes +=
        std::min<std::size_t>(messages, slicing.depth) * sizeof(transport::Request);
  }
  if (passes_tally(topology, call) && topology.local_index(rank) == 0) {
    for (const int host : tally_hosts(topology, topology.host_of(rank))) {
      peers.try_emplace(topology.ranks_on(host).front());
      ++footprint.messages;
    }
  }
  count_links(topology, rank, peers, footprint);
  return footprint;
}

}  // namespace accl::runtime
