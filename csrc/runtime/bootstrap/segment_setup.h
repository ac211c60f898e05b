#pragma once

#include <optional>

#include "runtime/core/control_plane.h"
#include "runtime/core/shm_segment.h"
#include "transport/network/network.h"
#include "transport/shm/shm_transport.h"

namespace accl::runtime {

// The last step of start-up. It connects a rank to the others on its host, whose first rank makes
// the group's segment and passes it to the rest.
class SegmentSetup {
 public:
  SegmentSetup(ShmSegment& segment, const ControlPlane& control, transport::ShmTransport& shm,
               const transport::Network& network, Clock::duration timeout);

  // Returns whether it is done. Throws the error that is to fail the group, which is `reported`
  // if another rank has sent one and a rank is missing: the first to fall has said why.
  bool advance(const std::optional<Error>& reported);
  Clock::duration age() const { return Clock::now() - started_; }

 private:
  // Each returns the rank that it waits for, if there is one.
  std::optional<int> connect();
  std::optional<int> map_segment();
  std::optional<int> pass_segment_on();
  [[noreturn]] void blame(ErrorCode code, int rank, const std::string& what) const;
  [[noreturn]] void blame_self(const Error& error) const;

  const Membership& members_;
  ShmSegment& segment_;
  const ControlPlane& control_;
  transport::ShmTransport& shm_;
  bool requires_rdma_;
  Clock::duration timeout_;
  Clock::time_point started_ = Clock::now();
  std::optional<Error> reported_;
  Fd memory_;
  std::size_t given_ = 1;
};

}  // namespace accl::runtime
