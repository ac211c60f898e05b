#include "runtime/bootstrap/segment_setup.h"

#include <cerrno>
#include <utility>

#include "runtime/core/progress_engine.h"

namespace accl::runtime {

SegmentSetup::SegmentSetup(ShmSegment& segment, const ControlPlane& control,
                           transport::ShmTransport& shm, const transport::Network& network,
                           Clock::duration timeout)
    : members_(segment.members()),
      segment_(segment),
      control_(control),
      shm_(shm),
      requires_rdma_(network.requires_rdma() && members_.topology().host_count() > 1),
      timeout_(timeout) {
  segment.neighbours().resize(members_.local_ranks().size());
}

void SegmentSetup::blame(ErrorCode code, int rank, const std::string& what) const {
  if (reported_) throw *reported_;
  fail_for({rank}, code, members_.place("start-up"), ": ", members_.describe(rank), " ", what);
}

void SegmentSetup::blame_self(const Error& error) const {
  release_reserved_descriptors();
  throw members_.own_failure("start-up", error);
}

std::optional<int> SegmentSetup::connect() {
  std::optional<int> awaited;
  for (std::size_t local = 0; const int rank : members_.local_ranks()) {
    std::shared_ptr<transport::Neighbour>& neighbour = segment_.neighbours()[local++];
    if (rank == members_.rank() || neighbour) continue;
    const PeerInfo& info = members_.info(rank);
    if (members_.has_departed(rank) ? members_.departures().at(rank).loss.empty()
                                    : control_.is_connected(rank)) {
      neighbour = shm_.parted(info.worker);
    }
    try {
      if (!neighbour)
        neighbour = shm_.connect(info.worker, info.secret, members_.local_ranks().size());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kPeerLost) blame_self(error);
      blame(ErrorCode::kPeerLost, rank, error.what());
    }
    if (!neighbour) awaited = rank;
  }
  return awaited;
}

std::optional<int> SegmentSetup::map_segment() {
  if (segment_.is_mapped()) return {};
  try {
    const std::size_t bytes = ShmSegment::bytes_for(members_.local_ranks().size());
    std::optional<Fd> memory = members_.local_index() == 0
                                   ? create_shared_memory("accl-segment", bytes)
                                   : shm_.take(members_.id());
    if (!memory) return members_.local_ranks().front();
    if (!*memory) fail_errno("receive the group's shared memory", EMFILE);
    memory_ = std::move(*memory);
    segment_.map(memory_);
  } catch (const Error& error) {
    blame_self(error);
  }
  return {};
}

std::optional<int> SegmentSetup::pass_segment_on() {
  for (; members_.local_index() == 0 && given_ < segment_.neighbours().size(); ++given_) {
    if (!transport::ShmTransport::give(*segment_.neighbours()[given_], members_.id(), memory_)) {
      return members_.local_ranks()[given_];
    }
  }
  return {};
}

bool SegmentSetup::advance(const std::optional<Error>& reported) {
  reported_ = reported;
  for (int rank = 0; requires_rdma_ && rank < members_.size(); ++rank) {
    const std::string& reason = members_.info(rank).contact.no_rdma;
    if (!reason.empty())
      blame(ErrorCode::kSystem, rank, reason + "; ACCL_TRANSPORT=rdma forbids TCP");
  }
  std::optional<int> awaited = connect();
  if (!awaited) awaited = map_segment();
  if (!awaited) awaited = pass_segment_on();
  if (!awaited) return true;

  // The segment may still be in the socket of a rank that has closed the group in good order.
  if (const auto gone = members_.departures().find(*awaited);
      gone != members_.departures().end() &&
      Clock::now() - gone->second.time > 2 * ProgressEngine::kTick) {
    blame(ErrorCode::kPeerLost, *awaited, gone->second.what());
  }
  if (age() > timeout_) {
    blame(ErrorCode::kTimeout, *awaited, "did not share its memory in time");
  }
  return false;
}

}  // namespace accl::runtime
