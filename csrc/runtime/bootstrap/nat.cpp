#include "runtime/bootstrap/nat.h"

namespace accl::runtime {

void cross_nat(const Membership& group, transport::Spares& spares) {
  // A proxy before the rendezvous looks like NAT too, and spares cost two descriptors a peer.
  constexpr int kMostRanksToGuessFor = 128;
  bool spans_nat = false;
  for (int rank = 0; rank < group.size() && group.size() <= kMostRanksToGuessFor; ++rank) {
    const transport::Contact& contact = group.info(rank).contact;
    spans_nat |= contact.has_seen_nat || contact.advertised;
  }
  const auto may_be_hidden = [&](const PeerInfo& info) {
    return info.contact.takes_no_calls || (spans_nat && !info.contact.advertised);
  };
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.is_local(rank)) continue;
    const PeerInfo& peer = group.info(rank);
    if (may_be_hidden(group.own_info())) spares.offer(peer.worker, peer.contact);
    if (may_be_hidden(peer)) spares.expect(peer.worker, peer.contact);
  }
}

}  // namespace accl::runtime
